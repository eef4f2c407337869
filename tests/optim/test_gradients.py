import contextlib
import random

import pytest
import torch
from torch import nn

import precision_kit as pk
from tests.optim.toys import backward, ones

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")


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
    assert held(optimizer).grad.item() == 3  # Asking a master for it unscales.


def test_the_optimizers_clip_gives_an_update_of_that_length(device, weights):
    model, optimizer = ones(device, weights, size=2)
    backward(model, optimizer, [3.0, 4.0])
    assert optimizer.clip_grad_norm_(1.0).item() == 5
    optimizer.step()
    assert (1 - held(optimizer)).tolist() == pytest.approx([0.6, 0.8])
    assert optimizer.grad_norm.item() == 5


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, pk.clip_grad_norm_])
def test_a_clip_of_scaled_gradients_is_refused_until_they_are_cleared(toy, clip):
    model, optimizer = toy
    for owner, set_to_none, expected in [(model, True, 1), (model, False, 0), (optimizer, False, -1)]:
        backward(model, optimizer, 1.0)
        clip(model.parameters(), 1.0)
        for call in (optimizer.step, optimizer.unscale_, optimizer.optimizer.step, optimizer.step):
            with pytest.raises(RuntimeError, match=r"loss scale.*optimizer\.clip_grad_norm_\(\)"):
                call()
        assert model.w.item() == expected
        owner.zero_grad(set_to_none)
        backward(model, optimizer, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def test_an_edit_that_is_right_at_any_scale_can_be_accepted(device, weights):
    model, optimizer = ones(device, weights, size=2)
    for _ in range(2):
        backward(model, optimizer, [1.0, 1.0])
        model.w.grad.mul_(torch.tensor([0.0, 0.5], device=device))
        optimizer.accept_gradient_edits()
    optimizer.step()
    assert model.w.tolist() == [1, 0.25]
    backward(model, optimizer, [1.0, 1.0])
    model.w.sum().backward()
    with pytest.raises(RuntimeError, match="plain backward pass"):
        optimizer.accept_gradient_edits()


def test_editing_half_gradients_that_unscale_left_scaled_is_refused(device):
    model, optimizer = ones(device, torch.float16)
    backward(model, optimizer, 1.0)
    optimizer.unscale_()
    model.w.grad.mul_(0.5)
    with pytest.raises(RuntimeError, match=r"optimizer\.param_groups"):
        optimizer.step()
    assert model.w.item() == 1


@pytest.mark.parametrize("scale", [1, 1024])
@pytest.mark.parametrize("then", ["step", "unscale_", "clip", "backward"])
@pytest.mark.parametrize("side", ["weight", "master"])
@pytest.mark.parametrize("through_data", [False, True])
def test_an_edit_of_true_gradients_outlasts_what_follows(device, scale, then, side, through_data):
    model, optimizer = ones(device, torch.float16, loss_scale=scale)
    backward(model, optimizer, 4.0)
    optimizer.unscale_(weights=scale > 1)
    grad = (model.w if side == "weight" else held(optimizer)).grad
    (grad.data if through_data else grad).clamp_(max=1.0)
    if then == "backward":
        backward(model, optimizer, 2.0)
    elif then != "step":
        optimizer.unscale_() if then == "unscale_" else optimizer.clip_grad_norm_(100.0)
        model.w.grad.mul_(3)
    optimizer.step()
    assert model.w.item() == (0 if then == "step" else -2)


def test_edits_on_a_master_and_on_its_weight_are_merged_or_refused(device):
    model, optimizer = ones(device, torch.bfloat16, size=2, loss_scale=1)
    for element in (0, 1):
        backward(model, optimizer, [4.0, 4.0])
        optimizer.unscale_(weights=True)
        held(optimizer).grad[0] = 1
        model.w.grad[1 - element] = 2
        with pytest.raises(RuntimeError, match="both") if element else contextlib.nullcontext():
            optimizer.step()
        assert model.w.tolist() == [0, -1]


def test_a_master_is_not_asked_for_its_gradient_while_others_are_scaled(device):
    wide, half = nn.Parameter(torch.ones(1, device=device)), nn.Parameter(torch.ones(1, device=device).half())
    optimizer = pk.AmpOptimizer(torch.optim.SGD([wide, half], 1.0), loss_scale=8)
    optimizer.backward(wide + half)
    with pytest.raises(RuntimeError, match="unscale_"):
        [param.grad.norm() for param in optimizer.param_groups[0]["params"]]
    optimizer.step()
    assert (wide.item(), half.item()) == (0, 0)


@pytest.mark.parametrize("when", ["before", "between", "after"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_plain_pass_among_scaled_ones_is_refused(toy, when, set_to_none):
    model, optimizer = toy
    backward(model, optimizer, 0.0)
    optimizer.step()
    model.zero_grad(set_to_none)
    with pytest.raises(RuntimeError, match="plain backward pass"):
        for place in ("before", "between", "after"):
            if place == when:
                model.w.sum().backward()
            optimizer.step() if place == "after" else backward(model, optimizer, 1.0)
    model.zero_grad(set_to_none)
    torch.autograd.grad(model.w.sum(), model.w)  # This adds to no gradient.
    backward(model, optimizer, 1.0)
    optimizer.step()
    assert model.w.item() == 0


@pytest.mark.parametrize("on", ["param_groups", "model"])
@pytest.mark.parametrize("scale", [1, "auto"])
def test_gradients_that_the_caller_provides_are_true_and_checked(device, weights, on, scale):
    model, optimizer = ones(device, weights, loss_scale=scale, max_grad_norm=0.5)
    for gradient in (torch.inf, 4.0, 0.25):
        holder = held(optimizer) if on == "param_groups" else model.w
        holder.grad = torch.full_like(holder, gradient)
        optimizer.step()
        assert optimizer.step_was_skipped == (gradient == torch.inf)
    assert held(optimizer).item() == pytest.approx(0.25, abs=1e-6)


def test_a_step_on_zeros_makes_the_state_as_in_torchs_state_dict_helpers(weights):
    model = nn.Linear(2, 2).to(weights)
    optimizer = pk.AmpOptimizer(torch.optim.AdamW(model.parameters(), lr=0.0), model)
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.zeros_like(param)
    optimizer.step(closure=None)
    assert optimizer.state[model.weight]["step"] == 1


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scale", [1, 8])
def test_a_gradient_of_zeros_without_memory_is_like_any_other(device, weights, fused, scale):
    flat, steep = (nn.Parameter(torch.ones(4, device=device, dtype=weights)) for _ in range(2))
    sgd = torch.optim.SGD([flat, steep], lr=0.5, fused=fused)
    optimizer = pk.AmpOptimizer(sgd, loss_scale=scale, max_grad_norm=1.0)
    for passes in (1, 2):
        for _ in range(passes):
            optimizer.backward(flat.sgn().sum() + steep.sum())
        optimizer.step()
        optimizer.zero_grad()
    assert flat.tolist() == [1] * 4
    assert steep.tolist() == pytest.approx([0.5] * 4, abs=1e-5)


def test_clipping_passes_over_zeros_without_memory(device, weights):
    flat, steep = (nn.Parameter(torch.ones(4, device=device, dtype=weights)) for _ in range(2))
    (flat.sgn().sum() + steep.sum()).backward()
    assert pk.clip_grad_norm_([flat, steep], 1.0).item() == 2
    assert [*(flat.grad + 0).tolist(), *steep.grad.tolist()] == pytest.approx([0] * 4 + [0.5] * 4, abs=1e-5)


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
def test_a_change_between_micro_batches_is_refused(toy, edit):
    model, optimizer = toy
    backward(model, optimizer, 1.0)
    edit(model.w)
    with pytest.raises(RuntimeError, match="the loss scale"):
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


def test_a_clip_through_the_masters_gets_true_gradients(device):
    model, optimizer = ones(device, torch.float16)
    backward(model, optimizer, 4.0)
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


@pytest.mark.parametrize("edited", [False, True])
def test_gradients_that_were_made_in_inference_mode_are_like_any_other(device, weights, edited):
    param = nn.Parameter(torch.ones(4, device=device, dtype=weights))
    optimizer = pk.AmpOptimizer(torch.optim.SGD([param], lr=0.25, momentum=0.5), loss_scale=1024)
    loss = optimizer.scale(param.float().square().sum())
    with torch.inference_mode():
        loss.backward()
        if edited:
            param.grad.clamp_(-1, 1)
    with pytest.raises(RuntimeError, match="scale") if edited else contextlib.nullcontext():
        optimizer.step()
    assert param.tolist() == [1.0 if edited else 0.5] * 4
