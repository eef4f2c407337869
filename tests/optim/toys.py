"""Small models, and losses whose gradients are known exactly."""

import copy

import torch
from torch import nn

import precision_kit as pk


def mlp(device, dtype=torch.float32):
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(device, dtype)


def ones(device, dtype=torch.float32, size=1, **options):
    """A model whose only weights are ones, under SGD at rate 1."""
    model = nn.ParameterDict({"w": torch.ones(size, device=device, dtype=dtype)})
    inner = torch.optim.SGD(model.parameters(), lr=options.pop("lr", 1.0), fused=options.pop("fused", None))
    options.setdefault("loss_scale", pk.LossScaler(1024))
    return model, pk.AmpOptimizer(inner, model, **options)


def backward(model, optimizer, gradient):
    """Run a backward pass whose true gradient is `gradient`."""
    optimizer.backward((model.w.float() * torch.tensor(gradient, device=model.w.device)).sum())


def batch(model, seed):
    weight = next(model.parameters())
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(seed))
    return x.to(weight.device, weight.dtype)


def train(model, optimizer, seeds, overflow_at=()):
    for seed in seeds:
        with optimizer.autocast():
            loss = (model(batch(model, seed)).float() - 1).pow(2).mean()
        optimizer.backward(loss * (torch.inf if seed in overflow_at else 1))
        optimizer.step()
        optimizer.zero_grad()


def snapshot(model, optimizer):
    state = optimizer.state_dict()
    return copy.deepcopy([model.state_dict(), state["state"], state["amp"]["master_weights"]])


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
