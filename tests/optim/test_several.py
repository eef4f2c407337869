"""Several optimizers in one AmpOptimizer, `scale`, and a scaler that is shared."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, AdamW, Muon

import precision_kit as pk
from tests.optim.toys import assert_identical, backward, batch, mlp, ones, snapshot, train

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")


def muon_and_adamw(model, fused=False):
    matrices, others = ([p for p in model.parameters() if (p.dim() == 2) == two] for two in (True, False))
    return [Muon(matrices, lr=0.01), AdamW(others, lr=0.01, fused=fused)]


def build(device, weights=torch.float16):
    model = mlp(device, weights)
    scaler = pk.LossScaler(256, growth_interval=3)
    return model, pk.AmpOptimizer(muon_and_adamw(model, True), model, loss_scale=scaler, max_grad_norm=0.3)


def test_follows_grad_scaler_with_one_norm_and_one_skip(device):
    ours = mlp(device)
    theirs = copy.deepcopy(ours)
    scaler, references = torch.amp.GradScaler(device.type, growth_interval=3), muon_and_adamw(theirs)
    options = {"dtype": torch.float32, "loss_scale": pk.LossScaler(growth_interval=3), "max_grad_norm": 0.3}
    optimizer = pk.AmpOptimizer(muon_and_adamw(ours), ours, **options)
    for step in range(8):
        with ours[2].bias.register_hook(lambda grad, step=step: grad * (torch.inf if step == 2 else 1)):
            train(ours, optimizer, [step])  # Only AdamW's gradient overflows, and Muon must skip too.
        scaler.scale(
            (theirs(batch(theirs, step)) - 1).pow(2).mean() * (torch.inf if step == 2 else 1)
        ).backward()
        for reference in references:
            scaler.unscale_(reference)
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.3)
        for reference in references:
            scaler.step(reference)
        scaler.update()
        theirs.zero_grad()
        assert optimizer.loss_scale == scaler.get_scale()
    assert optimizer.overflow_report().parameters == ["2.bias"]
    # Muon rounds its update to bf16, so a last bit of the clip can move it by 2**-8.
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0.01 * 2**-5)


@pytest.mark.parametrize("route", ["state_dict", "checkpoint", "pickle"])
def test_a_resumed_run_is_identical(device, route, tmp_path):
    unbroken, resumed = build(device), build(device)
    train(*unbroken, range(4), overflow_at=[2])
    if route == "checkpoint":
        pk.save_checkpoint(tmp_path / "run.pt", model=unbroken[0], optimizer=unbroken[1])
        pk.load_checkpoint(tmp_path / "run.pt", model=resumed[0], optimizer=resumed[1])
    elif route == "pickle":
        resumed = pickle.loads(pickle.dumps(unbroken))
    else:
        for old, new in zip(unbroken, resumed, strict=True):
            new.load_state_dict(copy.deepcopy(old.state_dict()))
    for run in (unbroken, resumed):
        train(*run, range(4, 8))
    assert_identical(snapshot(*resumed), snapshot(*unbroken))
    assert resumed[1].scaler.state_dict() == unbroken[1].scaler.state_dict()


@pytest.mark.parametrize("route", ["state_dict", "checkpoint"])
def test_optimizers_in_another_order_are_matched_by_name_or_refused(route, tmp_path):
    model, optimizer = build("cpu")
    train(model, optimizer, range(2))
    other = mlp("cpu", torch.float16)
    swapped = pk.AmpOptimizer(muon_and_adamw(other)[::-1], other)
    before = snapshot(other, swapped)
    if route == "checkpoint":
        pk.save_checkpoint(tmp_path / "run.pt", model=model, optimizer=optimizer)
        pk.load_checkpoint(tmp_path / "run.pt", model=other, optimizer=swapped)  # It matches by name.
        assert_identical(swapped.state[other[0].weight], optimizer.state[model[0].weight])
    else:
        state = optimizer.state_dict()
        state["amp"]["master_weights"] = {}
        with pytest.raises(ValueError, match="same order"):
            swapped.load_state_dict(state)
        assert_identical(snapshot(other, swapped), before)


def test_it_has_the_members_of_one_optimizer():
    model, optimizer = build("cpu")
    muon, adamw = optimizer.optimizers
    assert optimizer.param_groups == [*muon.param_groups, *adamw.param_groups]
    assert "lr" in optimizer.defaults and not {"betas", "momentum"} & optimizer.defaults.keys()
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=10, cycle_momentum=False)
    calls = []
    optimizer.register_state_dict_pre_hook(lambda *_: calls.append("save"))
    optimizer.register_load_state_dict_post_hook(lambda *_: calls.append("load"))
    train(model, optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    scheduler.step()
    assert calls == ["save", "load"]
    assert muon.param_groups[0]["lr"] == adamw.param_groups[0]["lr"] == pytest.approx(0.26)
    assert len(optimizer.state) == 4 and "exp_avg" in optimizer.state[model[0].bias]
    with pytest.raises(AttributeError, match=r"\.optimizers"):
        _ = optimizer.optimizer
    with pytest.raises(ValueError, match=r"optimizers\[i\]"):
        optimizer.add_param_group({"params": nn.Parameter(torch.ones(1))})
    adamw.add_param_group({"params": (late := nn.Parameter(torch.ones(1).half()))})
    assert optimizer.master(late).dtype == torch.float32


def test_wrong_lists_and_calls():
    first, second = (nn.Parameter(torch.ones(1)) for _ in range(2))
    with pytest.raises(ValueError, match="two optimizers"):
        pk.AmpOptimizer([SGD([first]), SGD([first, second])])
    for wrong in ([], [SGD([first]), None]):
        with pytest.raises(TypeError, match="or a list of them"):
            pk.AmpOptimizer(wrong)
    with pytest.raises(ValueError, match="LBFGS"):
        pk.AmpOptimizer([SGD([first]), LBFGS([second])], loss_scale=1).step(lambda: None)
    optimizer = pk.AmpOptimizer([SGD([first], 1.0), SGD([second], 1.0)])
    optimizer.backward(first + second)
    with pytest.raises(RuntimeError, match="steps them together"):
        optimizer.optimizers[0].step()
    optimizer.optimizers[0].zero_grad(set_to_none=False)
    optimizer.backward(first + second)
    optimizer.step()
    assert (first.item(), second.item()) == (0, -1)


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
@pytest.mark.parametrize("scaling", [False, True])
def test_scale_then_backward_is_backward(device, weights, scaling):
    def run(use_scale):
        torch.manual_seed(0)
        model = mlp(device, weights)
        scaler = pk.LossScaler(100, growth_interval=1) if scaling else 1
        optimizer = pk.AmpOptimizer(AdamW(model.parameters()), loss_scale=scaler, max_grad_norm=0.3)
        for step in range(12):
            loss = model(batch(model, step)).float().square().mean() * (torch.nan if step == 4 else 1)
            optimizer.scale(loss)  # A call that no backward follows counts for nothing.
            optimizer.scale(loss).backward() if use_scale else optimizer.backward(loss)
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        assert not optimizer.overflow_report().loss_was_finite
        return snapshot(model, optimizer)

    assert_identical(run(True), run(False))


def test_a_loss_scaled_before_a_step_and_one_added_to_another(device):
    model, optimizer = ones(device, loss_scale=pk.LossScaler(4, growth_interval=1))
    early = optimizer.scale(model.w.sum())
    assert early.item() == 4
    backward(model, optimizer, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    (early + optimizer.scale(2 * model.w.sum())).backward()
    optimizer.step()
    assert model.w.item() == 1 - 1 - 3


def test_a_scaled_pass_that_raises_leaves_the_next_one_whole():
    model, optimizer = ones("cpu", torch.float16)
    backward(model, optimizer, 1.0)
    doomed = model.w.float()
    doomed.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.scale(doomed.sum()).backward()
    model.zero_grad()
    optimizer.scale(model.w.float().sum() * 2).backward()
    optimizer.step()
    assert model.w.item() == -1


def test_a_loss_cannot_be_scaled_twice():
    model, optimizer = ones("cpu")
    with pytest.raises(ValueError, match="scaled twice"):
        optimizer.backward(optimizer.scale(model.w.sum()) / 4)
    with pytest.raises(ValueError, match="scaled twice"):
        optimizer.scale(optimizer.scale(model.w.sum()))
    assert model.w.grad is None


@pytest.mark.filterwarnings("ignore:Using backward")
def test_second_derivatives_through_scale_are_refused():
    model, optimizer = ones("cpu")
    with pytest.raises(ValueError, match="create_graph=True"):
        optimizer.scale(model.w.pow(2)).backward(create_graph=True)


def test_a_shared_scaler_follows_one_grad_scaler(device):
    theirs = torch.amp.GradScaler(device.type, 1024.0, growth_interval=2)
    shared = pk.LossScaler(1024, growth_interval=2)
    runs = [ones(device, loss_scale=shared) for _ in range(2)]
    plain = [SGD([nn.Parameter(torch.ones(1, device=device))], 1.0) for _ in range(2)]
    for factors in [
        (1, 1),
        (1, 1),
        (torch.inf, 1),
        (1, 1),
        (1, torch.inf),
        (torch.inf, torch.inf),
        (1, 1),
        (1, 1),
    ]:
        for (model, optimizer), reference, factor in zip(runs, plain, factors, strict=True):
            backward(model, optimizer, float(factor))
            optimizer.step()
            optimizer.zero_grad()
            (weight,) = reference.param_groups[0]["params"]
            theirs.scale(weight.sum() * factor).backward()
            theirs.step(reference)
            reference.zero_grad()
            assert model.w.item() == weight.item()
        theirs.update()
        assert shared.get_scale() == theirs.get_scale()
