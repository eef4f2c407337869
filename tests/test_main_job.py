"""AMP, clipping and int8 together."""

import copy

import pytest
import torch
from torch import nn

import precision_kit as pk
from tests.helpers import count_host_reads
from tests.optim.toys import assert_identical, batch, mlp, snapshot, train

pytestmark = pytest.mark.smoke

CONFIGS = [
    pk.Int8Config(),
    pk.Int8Config(grad_weight=True),
    pk.Int8Config(rotate=False, save_int8_input=True),
]


@pytest.mark.parametrize("backend", ["auto", "cublas"])
@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["input", "output gradient"])
def test_one_non_finite_element_in_an_int8_layer_skips_the_step(device, where, bad, config, backend):
    """Only the first layer's weight trains, so the overflow has to survive the second layer's codes."""
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8).requires_grad_(False)).to(device)
    optimizer = pk.AmpOptimizer(torch.optim.AdamW(model.parameters(), fused=True), model, loss_scale=8)
    pk.convert_to_int8(model, config=config)
    train(model, optimizer, [0])
    before, x, gradient = snapshot(model, optimizer), batch(model, 1), batch(model, 2)
    (x if where == "input" else gradient)[3, 5] = bad
    with pk.int8_backend(backend), optimizer.autocast():
        loss = (model(x) * gradient).sum()
    optimizer.backward(loss)
    optimizer.step()
    assert optimizer.step_was_skipped
    assert optimizer.overflow_report().parameters == ["0.weight"]
    assert_identical(snapshot(model, optimizer), before)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
@pytest.mark.parametrize("config", CONFIGS)
def test_int8_training_tracks_float_and_converts_exactly(device, config, weights):
    reference = mlp(device, weights)
    model, losses = copy.deepcopy(reference), []
    pk.convert_to_int8(model, config=config)
    for net in (reference, model):
        inner = torch.optim.AdamW(net.parameters(), lr=3e-3, fused=True)
        optimizer = pk.AmpOptimizer(inner, net, loss_scale=pk.LossScaler(1024), max_grad_norm=1.0)
        train(net, optimizer, [0])
        with count_host_reads() as reads:
            train(net, optimizer, range(1, 60))
        assert reads.count == 1
        losses.append((net(batch(net, 99)).float() - 1).pow(2).mean().item())
    assert losses[0] < 0.2
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    expected = model(batch(model, 99))
    assert_identical(pk.convert_int8_model_to_inference_mode(model)(batch(model, 99)), expected)
