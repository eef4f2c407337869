"""torch's fused optimizers take their state to be laid out like their parameters."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

import precision_kit as pk
from precision_kit import amp

FORMATS = [torch.contiguous_format, torch.channels_last]


@pytest.fixture(autouse=True)
def _fresh_amp():
    yield
    amp._amp_state.__init__()


def build(kind, params, **options):
    return (
        AdamW(params, 0.1, amsgrad=True, **options) if kind == "adamw" else SGD(params, 0.1, 0.5, **options)
    )


def start(device, dtype, layout, kind):
    model = nn.Conv2d(3, 4, 2, bias=False).to(device, dtype, memory_format=layout)
    nn.init.zeros_(model.weight)
    return model, build(kind, model.parameters(), fused=True)


@pytest.mark.parametrize("route", ["wrapper", "wrapped", "before wrapping", "apex", "model.to"])
@pytest.mark.parametrize(("saved", "live"), [FORMATS, FORMATS[::-1]], ids=["to_nhwc", "to_nchw"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_a_run_goes_on_in_another_memory_format(device, kind, dtype, saved, live, route):
    gradients = torch.randint(-8, 9, (3, 4, 3, 2, 2), device=device) / 8
    exact = nn.Parameter(torch.zeros_like(gradients[0], dtype=torch.float64))
    reference = build(kind, [exact])
    for gradient in gradients:
        exact.grad = gradient.double()
        reference.step()

    model, inner = start(device, dtype, saved, kind)
    optimizer = pk.AmpOptimizer(inner, loss_scale=1)
    optimizer.backward((model.weight * gradients[0]).sum())
    optimizer.step()
    optimizer.zero_grad()
    if route == "model.to":
        model.to(memory_format=live)
    else:
        weights, state = model.state_dict(), copy.deepcopy(optimizer.state_dict())
        model, inner = start(device, torch.float32 if route == "apex" else dtype, live, kind)
        if route == "before wrapping":
            inner.load_state_dict(state)
        if route == "apex":
            cast = {"opt_level": "O2", "cast_model_type": dtype} if dtype != torch.float32 else {}
            optimizer = amp.initialize(model, inner, loss_scale=1, **cast)[1]
        else:
            optimizer = pk.AmpOptimizer(inner, loss_scale=1)
        model.load_state_dict(weights)
        if route != "before wrapping":
            (inner if route == "wrapped" else optimizer).load_state_dict(state)

    for gradient in gradients[1:]:
        loss = (model.weight * gradient).sum()
        if route == "apex":
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
        else:
            optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    # By these two routes the masters are not loaded, and start from the rounded weights.
    rounded = dtype != torch.float32 and route in ("wrapped", "before wrapping")
    ours = inner.param_groups[0]["params"][0]
    torch.testing.assert_close(ours.double(), exact, rtol=0, atol=2e-3 if rounded else 1e-6)
