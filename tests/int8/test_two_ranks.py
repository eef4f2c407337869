import datetime
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import precision_kit as pk
from precision_kit.int8.files import ranks
from tests.helpers import run_python
from tests.ranks import run_ranks


@pytest.mark.slow
def test_int8_layers_train_under_ddp_and_fsdp2(tmp_path):
    def run(rank):
        return run_python("-m", "tests.int8.two_ranks", rank, tmp_path, env={"OMP_NUM_THREADS": "1"})

    with ThreadPoolExecutor(2) as pool:
        assert [result.returncode for result in pool.map(run, (0, 1))] == [0, 0]


def save_experts(device, folder):
    ranks._WAIT, rank = datetime.timedelta(seconds=2), pk.get_rank()
    for experts in (lambda layer: layer, lambda layer: layer.weight):
        torch.manual_seed(rank)
        model, x = nn.Sequential(nn.Linear(64, 64, bias=False)).to(device), torch.ones(64, device=device)
        pk.mark_experts(experts(model[0]))
        pk.convert_to_int8(model)
        for _ in ("training", "inference"):
            torch.distributed.barrier()
            with pytest.raises(ValueError, match="the same path"):
                pk.save_int8(model, folder / ("all.safetensors", "./all.safetensors")[rank])
            pk.save_int8(model, path := folder / f"{rank}.safetensors")
            assert torch.equal(
                pk.load_int8(nn.Sequential(nn.Linear(64, 64, False, device)), path)(x), model(x)
            )
            pk.convert_int8_model_to_inference_mode(model)
    if rank == 0:
        with pytest.raises(ValueError, match="on every rank"):
            pk.save_int8(model, folder / "all.safetensors")
    torch.distributed.barrier()
    pk.save_int8(model, path)
    return (folder / "all.safetensors").exists()


@pytest.mark.slow
def test_a_save_never_loses_a_ranks_experts(tmp_path):
    assert run_ranks(2, save_experts, tmp_path) == [False] * 2
    pk.mark_experts(whole := nn.Sequential(pk.Int8Linear(64, 64)))
    pk.save_int8(whole, tmp_path / "whole.safetensors")
