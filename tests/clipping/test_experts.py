import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from torch import nn

import precision_kit as pk
from tests.clipping.test_clip import with_grad


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("expert", True, True),
        ("expert", False, False),
        ("base_expert", True, True),
        ("_tutel_expert", True, True),
        ("skip_allreduce", True, True),
        ("dp_comm", "none", True),
        ("dp_comm", "dp", False),
        ("allreduce", False, True),
        ("allreduce", True, False),
    ],
)
def test_other_libraries_markers(name, value, expected):
    param = with_grad([4.0])
    setattr(param, name, value)
    assert pk.is_expert(param) is expected
    assert pk.clip_grad_norm_(param, None, experts="exclude").item() == (0 if expected else 4)


@pytest.mark.parametrize(("experts", "norm"), [("include", 5), ("exclude", 3)])
def test_experts_are_scaled_whether_or_not_they_count(device, experts, norm):
    dense, expert = with_grad([3.0], device), with_grad([4.0], device)
    pk.mark_experts(expert)
    assert pk.clip_grad_norm_([dense, expert], 1.0, experts=experts).item() == norm
    assert expert.grad.item() == pytest.approx(4 / norm)
    assert pk.clip_grad_norm_([expert], 1.0).item() == pytest.approx(4 / norm)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_an_excluded_experts_overflow_is_seen(device, bad):
    dense, expert = with_grad([3.0], device), with_grad([bad], device)
    pk.mark_experts([expert])
    assert pk.clip_grad_norm_([dense, expert], 1.0, experts="exclude").item() == pytest.approx(
        bad, nan_ok=True
    )
    assert dense.grad.item() == 3


def assigned(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return model


@pytest.mark.parametrize(
    "remake",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.to("meta").to_empty(device="cpu"),
        assigned,
        lambda model: pk.convert_to_int8(model) and copy.deepcopy(model),
    ],
)
def test_a_marked_module_stays_marked(remake):
    model = nn.Sequential(nn.Linear(2, 2), nn.ModuleList([nn.Linear(2, 2)]))
    pk.mark_experts(model[1])
    old = model[1][0].weight
    model = remake(model)
    assert model[1][0].weight is not old
    assert [pk.is_expert(param) for param in model.parameters()] == [False, False, True, True]


def test_a_mark_does_not_keep_its_module_alive():
    model = nn.Linear(2, 2)
    pk.mark_experts(model)
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("when", ["before", "after"])
def test_marks_reach_the_masters(when):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)).half()
    if when == "before":
        pk.mark_experts(model[1])
    optimizer = pk.AmpOptimizer(torch.optim.SGD(model.parameters()))
    if when == "after":
        pk.mark_experts(model[1])
    assert [pk.is_expert(master) for master in optimizer.param_groups[0]["params"]] == [False, True]


def test_bad_arguments():
    with pytest.raises(ValueError, match="no parameters in the ReLU"):
        pk.mark_experts(nn.ReLU())
    with pytest.raises(TypeError, match="ProcessGroup"):
        pk.mark_experts(nn.Linear(1, 1), [0, 1])
    with pytest.raises(TypeError, match="got Linear"):
        pk.is_expert(nn.Linear(1, 1))
