from concurrent.futures import ThreadPoolExecutor

import pytest
from torch import nn

import precision_kit as pk
from tests.helpers import run_python
from tests.ranks import run_ranks


def test_int8_layers_train_under_ddp_and_fsdp2(tmp_path):
    def run(rank):
        return run_python("-m", "tests.int8.two_ranks", rank, tmp_path, env={"OMP_NUM_THREADS": "1"})

    with ThreadPoolExecutor(2) as pool:
        assert [result.returncode for result in pool.map(run, (0, 1))] == [0, 0]


def save_experts(device, folder):
    model = nn.Sequential(nn.Linear(64, 64)).to(device)
    pk.mark_experts(model[0])
    pk.convert_to_int8(model)
    for _ in ("training", "inference"):
        with pytest.warns(pk.PrecisionKitWarning, match=f"only those of rank {pk.get_rank()}"):
            pk.save_int8(model, folder / f"{pk.get_rank()}.safetensors")
        pk.convert_int8_model_to_inference_mode(model)
    return "warned"


@pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")
def test_saving_a_part_of_the_experts_warns(tmp_path):
    assert run_ranks(2, save_experts, tmp_path) == ["warned"] * 2
    pk.mark_experts(whole := nn.Sequential(pk.Int8Linear(64, 64)))
    pk.save_int8(whole, tmp_path / "whole.safetensors")
