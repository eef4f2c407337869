import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

import precision_kit as pk
from tests.optim.toys import assert_identical, backward, mlp, ones, snapshot, train


def step(model, optimizer, gradient):
    backward(model, optimizer, gradient)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("weights", [torch.float16, torch.bfloat16])
def test_updates_below_half_precision_add_up(device, weights, fused):
    model, optimizer = ones(device, weights, lr=1e-4, fused=fused)
    for _ in range(40):
        step(model, optimizer, 1.0)
    assert optimizer.param_groups[0]["params"][0].item() == pytest.approx(0.996, abs=1e-6)
    assert model.w.dtype == weights
    assert model.w.item() == torch.tensor(0.996, dtype=weights).item()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("weights", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 100])
def test_without_masters_the_half_weights_are_updated(device, weights, fused, size):
    probe = nn.Parameter(torch.ones(size, device=device, dtype=weights))
    probe.sum().backward()
    SGD([probe], lr=1.0, fused=fused).step()
    if probe.any():
        pytest.skip("this torch's own fused SGD does not update half-precision weights on a CPU")
    model, optimizer = ones(device, weights, size, fused=fused, master_weights=False)
    step(model, optimizer, 0.5)
    assert optimizer.param_groups[0]["params"][0] is model.w
    assert model.w.tolist() == [0.5] * size


@pytest.mark.parametrize("weights", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"eps": 1e-7}, {"fused": True}])
@pytest.mark.parametrize("masters", [False, True])
def test_a_zero_gradient_leaves_a_weight_alone_whatever_eps_rounds_to(weights, options, masters):
    weight = nn.Parameter(torch.ones(1, dtype=weights))
    optimizer = pk.AmpOptimizer(Adam([weight], **options), master_weights=masters, loss_scale=1)
    optimizer.backward((weight * 0).sum())
    optimizer.step()
    assert weight.item() == 1


@pytest.mark.parametrize("how", ["load_state_dict", "through .data"])
def test_weights_changed_outside_the_optimizer_stand(device, how):
    model, optimizer = ones(device, torch.float16, size=2, lr=1e-4)
    step(model, optimizer, 1.0)
    new = torch.tensor([1.0, 5.0], device=device)
    model.load_state_dict({"w": new}) if how == "load_state_dict" else model.w.data.copy_(new)
    step(model, optimizer, 1.0)
    # The unchanged element keeps its low bits.
    assert optimizer.param_groups[0]["params"][0].tolist() == pytest.approx([0.9998, 4.9999], abs=1e-6)


@pytest.mark.parametrize("change", ["unfreeze", "cast", "add", "add to the inner optimizer"])
def test_a_parameter_that_comes_to_need_a_master_gets_one(device, change):
    weight = nn.Parameter(
        torch.ones(1, device=device, dtype=torch.float32 if change == "cast" else torch.half)
    )
    weight.requires_grad_(change != "unfreeze")
    first = nn.Parameter(torch.ones(1, device=device)) if change.startswith("add") else weight
    optimizer = pk.AmpOptimizer(SGD([first], lr=1e-4), loss_scale=128)
    assert optimizer.param_groups[0]["params"][0] is first
    if change.startswith("add"):
        (optimizer if change == "add" else optimizer.optimizer).add_param_group({"params": weight})
    weight.data = weight.data.half()
    optimizer.backward(weight.requires_grad_().sum())
    optimizer.step()
    assert optimizer.param_groups[-1]["params"][0].item() == pytest.approx(0.9999, abs=1e-7)


def test_a_weight_cannot_be_added_beside_its_master():
    model, optimizer = ones("cpu", torch.float16)
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [model.w]})
    assert len(optimizer.param_groups) == 1


def test_state_made_before_wrapping_moves_to_the_master(device):
    weight = nn.Parameter(torch.ones(1, device=device, dtype=torch.float16))
    inner = SGD([weight], lr=1.0, momentum=0.5)
    weight.sum().backward()
    inner.step()
    inner.zero_grad()
    optimizer = pk.AmpOptimizer(inner, loss_scale=8)
    optimizer.backward(weight.sum())
    optimizer.step()
    assert weight.item() == 1 - 1 - 1.5
    assert [state["momentum_buffer"].dtype for state in optimizer.state.values()] == [torch.float32]


def test_wrapping_an_optimizer_a_second_time_keeps_its_masters(device):
    model, first = ones(device, torch.float16)
    step(model, pk.AmpOptimizer(first.optimizer, loss_scale=8), 1.0)
    assert model.w.item() == 0


def test_an_optimizer_that_would_ignore_masters_is_refused():
    class Delegating(SGD):
        def __init__(self, params):
            super().__init__(params)
            self.local = SGD(params)

    with pytest.raises(ValueError, match="Delegating updates its parameters through another"):
        pk.AmpOptimizer(Delegating([nn.Parameter(torch.ones(1).half())]))


def build(device, weights, fused=False):
    model = mlp(device, weights)
    scaler = pk.LossScaler(256, growth_interval=3)
    return model, pk.AmpOptimizer(Adam(model.parameters(), lr=1e-4, fused=fused), model, loss_scale=scaler)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["model first", "optimizer first"])
def test_a_resumed_run_is_identical(device, weights, order, fused):
    unbroken = build(device, weights, fused)
    train(*unbroken, range(5), overflow_at=[2])
    file = io.BytesIO()
    torch.save([part.state_dict() for part in unbroken], file)
    file.seek(0)
    states, resumed = torch.load(file, weights_only=True, map_location="cpu"), build(device, weights, fused)
    for index in order:
        resumed[index].load_state_dict(states[index])
    for run in (unbroken, resumed):
        train(*run, range(5, 10))
    assert_identical(snapshot(*resumed), snapshot(*unbroken))
    assert resumed[1].scaler.state_dict() == unbroken[1].scaler.state_dict()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_trains_its_own_model(device, clone):
    original = build(device, torch.float16)
    torch.optim.lr_scheduler.StepLR(original[1], 10)
    train(*original, range(3))
    copied = clone(original)
    for run in (original, copied):
        train(*run, range(3, 6))
    assert_identical(snapshot(*copied), snapshot(*original))


def test_states_go_to_and_from_a_plain_optimizer(device, caplog):
    model, optimizer = build(device, torch.float16)
    train(model, optimizer, range(2))
    plain = Adam(mlp(device).parameters())
    plain.load_state_dict(optimizer.state_dict())
    _, other = build(device, torch.float16)
    other.load_state_dict(plain.state_dict())
    assert_identical(other.state_dict()["state"], optimizer.state_dict()["state"])
    assert "no dynamic loss scale, so the scale starts from 256" in caplog.text


@pytest.mark.parametrize(("saved", "loading", "expected"), [(8, "auto", 65536), ("auto", 8, 8), (4, 8, 8)])
def test_a_static_scale_is_a_setting_and_not_state(saved, loading, expected):
    _, optimizer = ones("cpu", loss_scale=loading)
    optimizer.load_state_dict(ones("cpu", loss_scale=saved)[1].state_dict())
    assert optimizer.loss_scale == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state["amp"].update(version=2), "version 2"),
        (lambda state: state["amp"]["master_weights"].update({1: torch.ones(3)}), r"shape \(3,\)"),
        (lambda state: state["amp"]["scaler"].update(growth_factor=0), "growth_factor"),
        (lambda state: state.pop("param_groups"), "not an optimizer's state"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(damage, message):
    source, target = build("cpu", torch.float16), build("cpu", torch.float16)
    train(*source, range(2))
    state, before = source[1].state_dict(), snapshot(*target)
    damage(state)
    with pytest.raises(ValueError, match=message):
        target[1].load_state_dict(state)
    assert_identical(snapshot(*target), before)


def test_a_fresh_state_dict_that_was_filled_in_place_is_refused():
    model = torch.nn.Linear(2, 2).bfloat16()
    optimizer = pk.AmpOptimizer(torch.optim.AdamW(model.parameters()))
    optimizer.load_state_dict(optimizer.state_dict())
    state = optimizer.state_dict()
    state["amp"]["master_weights"][0].fill_(1)
    with pytest.raises(ValueError, match="filled in place"):
        optimizer.load_state_dict(state)


@pytest.mark.parametrize("where", ["optimizer", "model", "later", "nowhere"])
def test_the_default_dtype_is_bf16_if_any_weight_is(where):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    model[where == "model"].to(torch.bfloat16 if where in ("optimizer", "model") else torch.float16)
    optimizer = pk.AmpOptimizer(torch.optim.SGD(model[0].parameters()), model if where == "model" else None)
    if where == "later":
        model.bfloat16()
    with optimizer.autocast():
        assert model(torch.ones(1)).dtype == (torch.float16 if where == "nowhere" else torch.bfloat16)
    assert (optimizer.scaler is None) == (where in ("optimizer", "model"))
