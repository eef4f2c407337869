"""Files of format version 1 must load for good. Never write these fixtures again: add others beside them.

They hold `run` after one step of SGD at rate 0.5 with momentum, in which every gradient was 2**-12.
"""

import argparse
import pickle
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import precision_kit as pk
from precision_kit.checkpoint.formats.opening import stored_as_finite
from tests.checkpoint.runs import assert_same
from tests.checkpoint.test_ranks import whole
from tests.helpers import ROOT
from tests.ranks import run_ranks

DATA = ROOT / "tests" / "data" / "checkpoints-v1"
WEIGHT = torch.arange(1.0, 7.0).view(3, 2)


def run(layout, device="cpu"):
    model = nn.Sequential(*(nn.Linear(2, 3, bias=False, device=device) for _ in range(2))).half()
    model.register_buffer("seen", torch.zeros(1, device=device))
    if layout in ("fsdp", "experts"):
        fully_shard(model[0], mesh=init_device_mesh(torch.device(device).type, (dist.get_world_size(),)))
    if layout == "experts":
        pk.mark_experts(model[1])
    optimizer = pk.AmpOptimizer(torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9), model)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
    }


def extra(rank):
    return {"best": np.float32(0.25), "args": argparse.Namespace(sizes=np.int64(3)), "rank": rank}


def check(name, layout, device="cpu"):
    loaded, rank = run(layout, device), pk.get_rank()
    result = pk.load_checkpoint(DATA / f"{name}.pt", **loaded)
    assert_same((result.step, result.epoch, result.extra), (1, 0, extra(rank)))
    state, own = whole(loaded), 10 * rank if name == "experts" else 0
    masters = [WEIGHT - 2**-13, WEIGHT + own - 2**-13]
    assert_same(list(state["model"].values()), [torch.tensor([float(rank)]), *(m.half() for m in masters)])
    assert_same(state["optimizer"]["amp"]["master_weights"], dict(enumerate(masters)))
    momentum = {"momentum_buffer": torch.full((3, 2), 2.0**-12)}
    assert_same(state["optimizer"]["state"], {0: momentum, 1: momentum})
    scaler = state["optimizer"]["amp"]["scaler"]
    assert (scaler["scale"], scaler["_growth_tracker"]) == (2**16, 1)
    assert (loaded["optimizer"].param_groups[0]["lr"], loaded["scheduler"].last_epoch) == (0.25, 1)
    drawn = random.random(), np.random.rand(), torch.rand(1).item()
    pk.seed_everything(7 + rank)
    assert drawn == (random.random(), np.random.rand(), torch.rand(1).item())


@pytest.mark.parametrize("name", ["single", "ddp", "fsdp"])
def test_in_one_process(name):
    check(name, "single")


def test_the_optional_entries():
    """A file of two ranks, each with its own loss scale and its own buffer in the EMA."""
    ema, scaler = nn.BatchNorm1d(2), torch.amp.GradScaler("cpu")
    path, model = DATA / "stateful.pt", nn.Linear(1, 1)
    pk.load_checkpoint(path, model=model, stateful={"ema": ema, "scaler": scaler}, strict=False)
    assert ema.weight.tolist() == [3, 3] and ema.running_mean.tolist() == [5 + pk.get_rank()] * 2
    assert scaler.get_scale() == (8 + 8 * pk.get_rank() if pk.get_world_size() == 2 else 2**16)
    assert stored_as_finite(path)


@pytest.mark.filterwarnings("ignore:'set_vital'")
def test_a_managers_directory_whose_second_optimizer_has_no_names(monkeypatch, caplog):
    """Step 2 holds NaN. Step 1 is one batch into a loader's epoch, and lacks the value of `outside`."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    monkeypatch.chdir(DATA)
    manager = pickle.loads((DATA / "manager.pickle").read_bytes())
    model = nn.Sequential(*(nn.Linear(2, 3, bias=False) for _ in range(2))).half()
    outside = nn.Parameter(torch.tensor(5.0))
    first, second = (
        pk.AmpOptimizer(torch.optim.SGD(params, lr=0.1, momentum=0.9), module)
        for params, module in (([model[0].weight, outside], model), ([model[1].weight], model[1]))
    )
    loader = StatefulDataLoader(range(8), 2, shuffle=True, generator=torch.Generator())
    with pytest.warns(pk.PrecisionKitWarning, match="Step 2 is not finite"):
        manager.load(model=model, optimizer=first, stateful={"second": second, "loader": loader})
    for optimizer, layer in zip((first, second), model, strict=True):
        assert torch.equal(optimizer.master(layer.weight), WEIGHT - 2**-13)
        assert optimizer.state_dict()["state"][0]["momentum_buffer"].eq(2**-12).all()
    assert outside == 5 and "no values for 1 of the optimizer's parameters" in caplog.text
    assert [torch.cat(list(loader)).tolist() for _ in "ab"] == [[2, 6, 7, 3, 1, 0], [0, 5, 1, 4, 7, 6, 2, 3]]


def check_all(device):
    for name in ("ddp", "fsdp", "experts"):
        check(name, name, device)
    test_the_optional_entries()


@pytest.mark.slow
def test_on_two_ranks():
    run_ranks(2, check_all)
