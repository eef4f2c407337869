import copy

import pytest
import torch

from precision_kit.compat.optimizers import FusedAdam, FusedSGD

GRADIENTS = torch.randn(6, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def take_steps(optimizer, gradients):
    (param,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        param.grad = gradient.to(param)
        optimizer.step()
    return param.detach().cpu().double()


def start(device="cpu"):
    return [torch.ones(5, device=device, requires_grad=True)]


def adam_by_hand(gradients, bias_correction=True, adam_w_mode=True, weight_decay=0.0):
    p, m, v = torch.ones(5, dtype=torch.float64), 0, 0
    for step, g in enumerate(gradients, 1):
        g = g if adam_w_mode else g + weight_decay * p
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        c1, c2 = (1 - 0.9**step, 1 - 0.999**step) if bias_correction else (1, 1)
        p = p - 1e-3 * (m / c1 / ((v / c2).sqrt() + 1e-8) + (weight_decay * p if adam_w_mode else 0))
    return p, m, v


@pytest.mark.parametrize(
    "options",
    [{}, {"weight_decay": 0.5}, {"weight_decay": 0.5, "adam_w_mode": False}, {"bias_correction": False}],
)
def test_fused_adam(device, options):
    optimizer = FusedAdam(start(device), **options)
    take_steps(optimizer, GRADIENTS[:3])
    result = take_steps(copy.deepcopy(optimizer), GRADIENTS[3:])
    torch.testing.assert_close(result, adam_by_hand(GRADIENTS, **options)[0], atol=1e-6, rtol=0)


@pytest.mark.parametrize("bias_correction", [True, False])
def test_fused_adam_loads_apex_state(device, bias_correction):
    options = {"weight_decay": 0.5, "bias_correction": bias_correction}
    p, m, v = adam_by_hand(GRADIENTS[:3], **options)
    group = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "step": 3, "params": [0], **options}
    optimizer = FusedAdam([p.float().to(device).requires_grad_()])
    optimizer.load_state_dict({"state": {0: {"exp_avg": m, "exp_avg_sq": v}}, "param_groups": [group]})
    result = take_steps(optimizer, GRADIENTS[3:])
    torch.testing.assert_close(result, adam_by_hand(GRADIENTS, **options)[0], atol=1e-6, rtol=0)


@pytest.mark.parametrize("after", [False, True])
def test_fused_sgd(device, after):
    p, velocity = torch.ones(5, dtype=torch.float64), 0
    for g in GRADIENTS:
        velocity = 0.9 * velocity + g + (0 if after else 0.5 * p)
        p = p - 0.1 * (velocity + (0.5 * p if after else 0))
    optimizer = FusedSGD(start(device), 0.1, 0.9, weight_decay=0.5, wd_after_momentum=after)
    torch.testing.assert_close(take_steps(optimizer, GRADIENTS), p, atol=1e-6, rtol=0)


def test_zero_grad_follows_apex_defaults():
    adam, sgd = FusedAdam(start()), FusedSGD([{"params": start(), "lr": 0.1}])
    for optimizer in (adam, sgd):
        take_steps(optimizer, GRADIENTS[:1])
        optimizer.zero_grad()
    assert adam.param_groups[0]["params"][0].grad is None
    assert sgd.param_groups[0]["params"][0].grad.tolist() == [0] * 5


def test_refusals():
    with pytest.raises(ValueError, match="pass lr="):
        FusedSGD(start())
    with pytest.raises(ValueError, match="O2"):
        FusedAdam(start(), master_weights=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fused_adam_keeps_fp32_moments_for_half_parameters(device, dtype):
    gradients = torch.tensor([[2.0**-10] * 5, [0] * 5, [0] * 5], dtype=torch.float64)
    param = torch.zeros(5, device=device, dtype=dtype, requires_grad=True)
    first, second = FusedAdam([param]), FusedAdam([param])
    take_steps(first, gradients[:1])
    second.load_state_dict(first.state_dict())
    p, _, v = adam_by_hand(gradients)
    torch.testing.assert_close(take_steps(second, gradients[1:]), p - 1, atol=0, rtol=1e-2)
    torch.testing.assert_close(second.state[param]["exp_avg_sq"].cpu().double(), v, atol=0, rtol=1e-4)


@pytest.mark.parametrize(("kind", "base"), [(FusedAdam, torch.optim.Adam), (FusedSGD, torch.optim.SGD)])
def test_step_hooks_run_once(kind, base):
    base(start(), 0.1)  # This makes torch wrap the base class's step too.
    optimizer, calls = kind(start(), 0.1), []
    optimizer.register_step_post_hook(lambda *args: calls.append(1))
    take_steps(optimizer, GRADIENTS[:1])
    assert calls == [1]
