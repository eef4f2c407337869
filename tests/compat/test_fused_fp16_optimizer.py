"""The fp16 branch of the BERT scripts of 2019."""

import copy
import math

import pytest
import torch
from torch import nn

from precision_kit.compat.fused_fp16_optimizer import FP16_Optimizer
from precision_kit.compat.optimizers import FusedAdam
from tests.amp.toys import masters

pytestmark = pytest.mark.filterwarnings("error")

# Two groups, of 4 and 2 elements. In each step, one of them has a norm above 1 and the other below.
GRADIENTS = torch.tensor(
    [[3, -2, 1, 2, 0.25, 0.125], [0.25, 0.125, -0.5, 0.25, -4, 1], [1, 1, -3, 0.5, 0.5, -0.25]]
).double()
GROUPS = [(slice(0, 4), 0.01), (slice(4, 6), 0.0)]


def build(device="cpu", dtype=torch.float16):
    params = nn.ParameterList([torch.ones(shape) for shape in [(1, 3), (1,), (2,)]]).to(device, dtype)
    groups = [{"params": list(params)[:2], "weight_decay": 0.01}, {"params": [params[2]]}]
    return params, FusedAdam(groups, lr=1e-2, bias_correction=False, max_grad_norm=1.0)


def loss_of(params, gradient):
    flat = torch.cat([param.flatten() for param in params]).float()
    return flat @ gradient.to(flat)


def train(params, optimizer, gradients):
    for gradient in gradients:
        for _ in range(2):
            optimizer.backward(loss_of(params, gradient / 2))
        optimizer.step()
        optimizer.zero_grad()


def by_hand(gradients):
    p, m, v = torch.ones(6).double(), torch.zeros(6).double(), torch.zeros(6).double()
    for gradient in gradients:
        for part, decay in GROUPS:
            g = gradient[part] / max(1, gradient[part].norm() + 1e-6)
            m[part], v[part] = 0.9 * m[part] + 0.1 * g, 0.999 * v[part] + 0.001 * g * g
            p[part] -= 1e-2 * (m[part] / (v[part].sqrt() + 1e-8) + decay * p[part])
    return p, m, v


def assert_trained(optimizer):
    torch.testing.assert_close(masters(optimizer), by_hand(GRADIENTS)[0], atol=1e-6, rtol=0)


def test_each_group_is_clipped_by_its_own_norm(device):
    params, inner = build(device)
    optimizer = FP16_Optimizer(inner, static_loss_scale=128.0)
    train(params, optimizer, GRADIENTS)
    assert_trained(optimizer)
    assert params[2].grad is None and torch.equal(params[2].cpu(), masters(optimizer)[4:].half())


def test_max_grad_norm_applies_to_the_true_gradients_under_grad_scaler(device):
    (params, optimizer), scaler = build(device, torch.float32), torch.amp.GradScaler(device.type)
    for gradient in GRADIENTS:
        optimizer.zero_grad()
        scaler.scale(loss_of(params, gradient)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_trained(optimizer)


def test_the_scale_changes_once_for_each_step():
    params, inner = build()
    optimizer = FP16_Optimizer(inner, dynamic_loss_scale=True)
    assert optimizer.cur_scale == 2**16
    optimizer.cur_scale = 4
    for expected in (2, 1, 1):
        train(params, optimizer, GRADIENTS[:1] * math.inf)
        assert optimizer.overflow and optimizer.cur_scale == expected
    train(params, optimizer, GRADIENTS)
    assert_trained(optimizer)


def test_the_gradients_can_be_edited_on_the_model_before_the_step():
    params, inner = build()
    optimizer = FP16_Optimizer(inner, static_loss_scale=128.0)
    for gradient in GRADIENTS:
        optimizer.backward(loss_of(params, gradient * 4))
        for param in params:
            param.grad /= 4
        optimizer.step()
        params.zero_grad()
    assert_trained(optimizer)


def test_resumes_bit_for_bit(device):
    (params, inner), (fresh, other) = build(device), build(device)
    first, second = (FP16_Optimizer(each, dynamic_loss_scale=True) for each in (inner, other))
    first.cur_scale = 512
    train(params, first, GRADIENTS[:1])
    fresh.load_state_dict(params.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    train(params, first, GRADIENTS[1:])
    train(fresh, second, GRADIENTS[1:])
    assert torch.equal(masters(first), masters(second)) and second.cur_scale == 512


def test_loads_the_flat_state_of_apex(device):
    p, m, v = (value.float() for value in by_hand(GRADIENTS[:2]))
    settings = {"lr": 1e-2, "bias_correction": False, "betas": (0.9, 0.999), "eps": 1e-8, "max_grad_norm": 1}
    inner_state = {"state": {}, "param_groups": []}
    for key, (part, decay) in zip((1407, 1402), GROUPS, strict=True):  # torch then used addresses as keys.
        inner_state["state"][key] = {"step": 2, "exp_avg": m[part], "exp_avg_sq": v[part]}
        inner_state["param_groups"].append({**settings, "weight_decay": decay, "params": [key]})
    state = {
        "dynamic_loss_scale": True,
        "cur_scale": 512.0,
        "cur_iter": 2010,
        "last_overflow_iter": 10,
        "scale_factor": 2,
        "scale_window": 1000,
        "optimizer_state_dict": inner_state,
        "fp32_groups_flat": [p[part] for part, _ in GROUPS],
    }
    params, inner = build(device)
    optimizer = FP16_Optimizer(inner, dynamic_loss_scale=True)
    with pytest.raises(ValueError, match=r"\[2, 4\] elements.*\[4, 2\]"):
        optimizer.load_state_dict({**state, "fp32_groups_flat": state["fp32_groups_flat"][::-1]})
    params.load_state_dict({"0": p[None, :3], "1": p[3:4], "2": p[4:]})
    optimizer.load_state_dict(state)
    train(params, optimizer, GRADIENTS[2:])
    assert_trained(optimizer)
    assert optimizer.cur_scale == 1024  # That was the 2000th step since the overflow.


def test_refusals():
    params, inner = build()
    with pytest.raises(ValueError, match="no closure"):
        FP16_Optimizer(inner).step(lambda: None)
    with pytest.raises(ValueError, match=r"eps=0\.0001"):
        FusedAdam(params, eps_inside_sqrt=True)
    with pytest.raises(ValueError, match="max_grad_norm"):
        FusedAdam(params, max_grad_norm=math.nan)
