"""A small training run that uses every generator, in any precision."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import precision_kit as pk

# The weights' dtype and autocast's.
PRECISIONS = {
    "fp32": (torch.float32, torch.float32),
    "fp16 autocast": (torch.float32, torch.float16),
    "fp16 weights": (torch.float16, torch.float16),
    "bf16 weights": (torch.bfloat16, torch.bfloat16),
}
OVERFLOWS = (2, 7)


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 4))


def build(precision="fp16 weights", device="cpu", seed=0, model=None, **adam):
    """The keyword arguments of a save or a load."""
    pk.seed_everything(seed)
    weights, autocast = PRECISIONS[precision]
    model = network().to(device, weights) if model is None else model
    scale = pk.LossScaler(1024, growth_interval=3) if autocast == torch.float16 else "auto"
    inner = torch.optim.AdamW(model.parameters(), lr=0.01, **adam)
    optimizer = pk.AmpOptimizer(inner, model, dtype=autocast, loss_scale=scale, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 10))
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(run, steps):
    model, optimizer = run["model"], run["optimizer"]
    weight = next(model.parameters())
    for step in steps:
        x = torch.randn(16, 8, device=weight.device) * random.uniform(1, 2) + np.random.normal()
        with optimizer.autocast():
            loss = (model(x.to(weight.dtype)).float() - 1).pow(2).mean()
        optimizer.backward(loss * (torch.inf if step in OVERFLOWS else 1))
        optimizer.step()
        optimizer.zero_grad()
        run["scheduler"].step()
    return run


def trained(*args, **kwargs):
    return train(build(*args, **kwargs), range(5))


def state_of(run):
    return copy.deepcopy({name: part.state_dict() for name, part in run.items()})


def assert_same(actual, expected, where="state"):
    """Bit for bit, and of the same types."""
    assert type(actual) is type(expected), where
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(
            actual.cpu(), expected.cpu(), rtol=0, atol=0, msg=lambda m: f"{where}: {m}"
        )
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert actual == expected, where


def refused(path, run, match, error=pk.CheckpointError, **options):
    """The load raises an error that names the file, and changes nothing."""
    before, rng = state_of(run), pk.get_rng_state()
    with pytest.raises(error, match=match) as caught:
        pk.load_checkpoint(path, **run, **options)
    assert str(path) in str(caught.value)
    assert_same(state_of(run), before)
    assert_same(pk.get_rng_state(), rng)
