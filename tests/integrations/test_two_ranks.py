"""Each framework with DDP on two gloo ranks. One pair of processes serves all three."""

import pytest
import torch

from tests.integrations import runs, test_accelerate, test_lightning, test_trainer
from tests.ranks import run_ranks


def run_all(device, folder):
    runs.announce_ranks()
    outcomes = {}
    for module in (test_accelerate, test_trainer, test_lightning):
        runs.forget_accelerate()
        outcomes[module.__name__] = module.check_run(folder / module.__name__, "fp16")
    return outcomes


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="the ranks would use NCCL, and these runs the CPU")
def test_runs_and_their_resumptions_end_where_the_plain_ddp_loop_does(tmp_path):
    runs.assert_identical(*run_ranks(2, run_all, tmp_path))
