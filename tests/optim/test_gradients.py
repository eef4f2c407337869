import random
import warnings

import pytest
import torch
from torch import nn

import precision_kit as pk
from tests.optim.toys import backward, ones

pytestmark = pytest.mark.filterwarnings("error:Gradients were changed")


@pytest.fixture(params=[torch.float32, torch.float16], ids=["fp32", "fp16"])
def weights(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["plain", "fused"])
def toy(request, device, weights):
    return ones(device, weights, fused=request.param)


def held(optimizer):
    return optimizer.param_groups[0]["params"][0]


def test_a_backward_after_unscale_still_sums(toy):
    model, optimizer = toy
    backward(model, optimizer, 1.0)
    optimizer.unscale_()
    optimizer.unscale_()
    assert held(optimizer).grad.item() == 1
    backward(model, optimizer, 1.0)
    optimizer.step()
    assert model.w.item() == -1


def test_half_gradients_stay_on_the_model_until_the_step(device):
    model, optimizer = ones(device, torch.float16)
    for _ in range(3):
        backward(model, optimizer, 1.0)
    assert model.w.grad.item() == 3 * 1024
    with pytest.warns(pk.PrecisionKitWarning, match="unscale_"):
        assert held(optimizer).grad is None


def test_the_optimizers_clip_gives_an_update_of_that_length(device, weights):
    model, optimizer = ones(device, weights, size=2)
    backward(model, optimizer, [3.0, 4.0])
    assert optimizer.clip_grad_norm_(1.0).item() == 5
    optimizer.step()
    assert (1 - held(optimizer)).tolist() == pytest.approx([0.6, 0.8])
    assert optimizer.grad_norm.item() == 5


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, pk.clip_grad_norm_])
def test_editing_scaled_gradients_warns_once(toy, clip):
    model, optimizer = toy
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            backward(model, optimizer, 1.0)
            clip(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    (warning,) = caught
    assert "optimizer.clip_grad_norm_()" in str(warning.message)
    assert warning.filename == __file__


def test_editing_half_gradients_after_unscale_warns(device):
    model, optimizer = ones(device, torch.float16)
    backward(model, optimizer, 1.0)
    optimizer.unscale_()
    model.w.grad.mul_(0.5)
    with pytest.warns(UserWarning, match="optimizer.param_groups"):
        optimizer.step()
    assert model.w.item() == 0.5


def test_dropping_a_gradient_is_not_an_edit(device):
    kept, dropped = (nn.Parameter(torch.ones(1, device=device)) for _ in range(2))
    optimizer = pk.AmpOptimizer(torch.optim.SGD([kept, dropped], lr=1.0))
    optimizer.backward(kept + dropped)
    dropped.grad = None
    optimizer.step()
    assert (kept.item(), dropped.item()) == (0, 1)


@pytest.mark.parametrize("call", ["step", "unscale_"])
def test_a_plain_backward_is_an_error_under_loss_scaling(toy, call):
    model, optimizer = toy
    for _ in ("at the start", "after a good step"):
        before = model.w.item()
        model.w.sum().backward()
        with pytest.raises(RuntimeError, match=r"optimizer.backward\(loss\) in place of loss.backward"):
            getattr(optimizer, call)()
        assert model.w.item() == before
        model.zero_grad()
        backward(model, optimizer, 1.0)
        optimizer.step()
        model.zero_grad()


def test_a_plain_backward_works_without_loss_scaling(device):
    model, optimizer = ones(device, torch.bfloat16, loss_scale=1)
    model.w.sum().backward()
    optimizer.step()
    assert model.w.item() == 0


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owner", ["model", "optimizer"])
def test_zero_grad_cancels_a_pending_clip_and_unscale(toy, owner, set_to_none):
    model, optimizer = toy
    backward(model, optimizer, 7.0)
    optimizer.unscale_()
    optimizer.clip_grad_norm_(0.01)
    (model if owner == "model" else optimizer).zero_grad(set_to_none=set_to_none)
    backward(model, optimizer, 2.0)
    optimizer.step()
    assert model.w.item() == -1


@pytest.mark.parametrize("scaling", [True, False])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_any_order_of_calls_matches_plain_arithmetic(device, weights, seed, fused, scaling):
    """The oracle is two Python floats. The scale keeps changing, and small integers keep fp16 exact."""
    rng = random.Random(seed)
    scaler = pk.LossScaler(1, growth_interval=1, max_scale=64) if scaling else 1
    model, optimizer = ones(device, weights, fused=fused, loss_scale=scaler)
    weight, gradient, limit, fresh = 1.0, 0.0, None, False
    for _ in range(150):
        action = rng.choice(["backward", "backward", "unscale", "edit", "clip", "step", "zero"])
        if action == "backward":
            value = float(rng.randint(1, 4))
            backward(model, optimizer, value)
            gradient, fresh = gradient + value, True
        elif action == "zero":
            rng.choice([model, optimizer]).zero_grad(set_to_none=rng.random() < 0.5)
            gradient, limit, fresh = 0.0, None, False
        elif not fresh:
            continue
        elif action in ("unscale", "edit"):
            optimizer.unscale_()
            assert held(optimizer).grad.item() == gradient
            if action == "edit":
                held(optimizer).grad.add_(1)
                gradient += 1
        elif action == "clip":
            limit = 2.0
            assert optimizer.clip_grad_norm_(limit).item() == gradient
        else:
            optimizer.step()
            weight -= min(gradient, limit or gradient)
            assert held(optimizer).item() == pytest.approx(weight, abs=1e-4)
            if limit or rng.random() < 0.5:  # Otherwise the gradient goes on summing, as in torch.
                model.zero_grad(set_to_none=rng.random() < 0.5)
                gradient = 0.0
            elif weights == torch.float16:  # The step uses up a gradient that has a master.
                gradient = 0.0
            limit, fresh = None, False
    assert weight < -10


@pytest.mark.parametrize("edit", [lambda w: w.sum().backward(), lambda w: nn.utils.clip_grad_norm_(w, 5)])
def test_a_change_between_micro_batches_warns(toy, edit):
    model, optimizer = toy
    backward(model, optimizer, 1.0)
    edit(model.w)
    with pytest.warns(UserWarning, match="still multiplied by the loss scale"):
        backward(model, optimizer, 1.0)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_another_optimizers_scaled_gradients_are_refused_until_cleared(device, weights, set_to_none):
    (a, first), (b, second) = ones(device, weights), ones(device, weights)
    for expected in (0, -1):  # As in a GAN, where the generator's loss reaches the discriminator.
        first.backward(a.w + b.w)
        first.step()
        first.zero_grad()
        for call in (second.step, lambda: backward(b, second, 1.0)):
            with pytest.raises(RuntimeError, match="another AmpOptimizer"):
                call()
        b.zero_grad(set_to_none)
        backward(b, second, 1.0)
        second.step()
        second.zero_grad(set_to_none)
        assert (a.w.item(), b.w.item()) == (expected, expected)


def test_second_derivatives_are_refused_under_loss_scaling():
    model, optimizer = ones("cpu")
    with pytest.raises(ValueError, match="create_graph=True"):
        optimizer.backward(model.w.pow(2), create_graph=True)
    assert model.w.grad is None


def test_the_wrapped_optimizers_zero_grad_is_enough_after_a_step(toy):
    model, optimizer = toy
    for _ in range(4):
        backward(model, optimizer, 1.0)
        optimizer.step()
        optimizer.optimizer.zero_grad()
    assert model.w.item() == -3


def test_masters_are_clipped_only_once_they_have_gradients(device):
    model, optimizer = ones(device, torch.float16)
    backward(model, optimizer, 4.0)
    with pytest.warns(UserWarning, match="master"), pytest.raises(RuntimeError, match="unscale_"):
        pk.clip_grad_norm_(held(optimizer), 1.0)
    optimizer.unscale_()
    assert pk.clip_grad_norm_(held(optimizer), 1.0).item() == 4
    optimizer.step()
    assert held(optimizer).item() == pytest.approx(0, abs=1e-6)


def test_freezing_through_param_groups(device, weights):
    frozen, free = (nn.Parameter(torch.ones(1, device=device, dtype=weights)) for _ in range(2))
    optimizer = pk.AmpOptimizer(torch.optim.SGD([frozen, free], lr=1.0), loss_scale=8)
    held(optimizer).requires_grad_(False)
    optimizer.backward(frozen + free)
    optimizer.step()
    assert (frozen.item(), free.item(), optimizer.grad_norm.item()) == (1, 0, 1)
