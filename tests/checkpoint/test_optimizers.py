"""Every optimizer loads by name, with its masters and its own parameters, whichever argument it came in."""

import pytest
import torch
from torch import nn

import precision_kit as pk
from tests.checkpoint.runs import assert_same, refused, state_of

pytestmark = pytest.mark.parametrize("slot", ["optimizer", "stateful", "stateful with its module"])


def make(slot, dtype=torch.bfloat16, order=(0, 1, 2), kind=torch.optim.AdamW, outside=(4,)):
    """Two layers of one shape and a parameter outside them, each in a group with its own rate."""
    net = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(2))).to(dtype)
    params = [*net.parameters(), nn.Parameter(torch.rand(outside).to(dtype))]
    groups = [{"params": [params[index]], "lr": 0.01 * (1 + index)} for index in order]
    optimizer = pk.AmpOptimizer(kind(groups), net, dtype=torch.bfloat16)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    parts = {"optimizer": optimizer, "scheduler": scheduler}
    arguments = {
        "optimizer": {"model": net, **parts},
        "stateful": {"model": net, "stateful": parts},
        "stateful with its module": {"model": nn.Linear(4, 4), "stateful": {**parts, "net": net}},
    }[slot]
    return params, parts, arguments


def train(params, parts, count):
    for _ in range(count):
        parts["optimizer"].backward(sum((param.float() * torch.randn(4)).pow(2).sum() for param in params))
        parts["optimizer"].step()
        parts["optimizer"].zero_grad()
        parts["scheduler"].step()
    return precise(params, parts)


def precise(params, parts):
    return [parts["optimizer"].master(param).detach().clone() for param in params]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
@pytest.mark.parametrize("background", [False, True])
def test_a_resume_is_exact_in_any_order(tmp_path, slot, order, background, caplog):
    (*first, saving), (*second, loading) = make(slot), make(slot, order=order)
    train(*first, 3)
    pk.CheckpointManager(tmp_path).save(3, **saving, background=background)
    expected = train(*first, 3)
    pk.CheckpointManager(tmp_path).load(**loading)
    assert_same(train(*second, 3), expected)
    assert not caplog.text


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
@pytest.mark.parametrize("mode", ["resume", "eval"])
def test_no_precision_is_lost_between_dtypes(tmp_path, slot, dtypes, mode):
    (*first, saving), (*second, loading) = (make(slot, dtype) for dtype in dtypes)
    expected = train(*first, 2)
    pk.save_checkpoint(tmp_path / "a.pt", **saving)
    pk.load_checkpoint(tmp_path / "a.pt", **loading, mode=mode)
    assert_same(precise(*second), expected)
    assert_same([param.data for param in second[0]], [value.to(dtypes[1]) for value in expected])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kind": torch.optim.Adamax}, "is AdamW, not Adamax"),
        ({"order": (0, 2)}, r"this optimizer lacks \S*1.weight"),
        ({"order": (0, 1)}, "this optimizer lacks a parameter outside"),
        ({"outside": (1, 4)}, r"parameter 2 has shape \(4,\)"),
    ],
)
def test_one_that_does_not_fit_changes_nothing(tmp_path, slot, options, cause):
    pk.save_checkpoint(tmp_path / "a.pt", **make(slot)[2])
    params, parts, loading = make(slot, **options)
    before = state_of(parts), [param.detach().clone() for param in params]
    refused(tmp_path / "a.pt", {"model": loading.pop("model")}, cause, **loading)
    assert_same((state_of(parts), [param.data for param in params]), before)


@pytest.mark.parametrize("broken", [0, 2])
def test_nan_in_any_of_its_parameters_is_noticed(tmp_path, slot, broken):
    (params, _, run), manager = make(slot), pk.CheckpointManager(tmp_path)
    manager.save(1, **run)
    params[broken].data.fill_(torch.nan)
    manager.save(2, **run)
    with pytest.warns(pk.PrecisionKitWarning, match="Step 2 is not finite"):
        assert manager.load(**run).step == 1
    assert params[broken].isfinite().all()
