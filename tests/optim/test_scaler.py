import random

import pytest
import torch

import precision_kit as pk
from tests.optim.toys import backward, ones


def test_the_scale_has_a_ceiling(device):
    model, optimizer = ones(device, loss_scale=pk.LossScaler(growth_interval=1))
    for _ in range(150):
        backward(model, optimizer, 0.0)
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.loss_scale == 2**24


@pytest.mark.parametrize("seed", range(3))
def test_the_rule_against_plain_arithmetic(device, seed):
    rng = random.Random(seed)
    scaler = pk.LossScaler(
        8, growth_interval=2, growth_factor=4, backoff_factor=0.25, min_scale=1, max_scale=64
    )
    scale, clean = 8, 0
    for _ in range(200):
        overflowed = rng.random() < 0.3
        scaler.update(rng.choice([overflowed, torch.tensor(2.0 * overflowed, device=device)]))
        clean = 0 if overflowed else clean + 1
        if overflowed:
            scale = max(scale / 4, 1)
        elif clean == 2:
            scale, clean = min(scale * 4, 64), 0
        assert scaler.get_scale() == scale


def test_states_go_to_and_from_grad_scaler():
    ours, theirs = pk.LossScaler(32, growth_interval=7), torch.amp.GradScaler("cpu")
    ours.update(False)
    theirs.load_state_dict(ours.state_dict())
    back = pk.LossScaler()
    back.load_state_dict(theirs.state_dict())
    assert back.state_dict() == ours.state_dict()
    assert (theirs.get_scale(), theirs.state_dict()["_growth_tracker"]) == (32, 1)


def test_a_loaded_state_outside_the_limits_recovers():
    scaler = pk.LossScaler(growth_interval=10)
    scaler.load_state_dict({"scale": 0.0, "_growth_tracker": 5000})
    scaler.update(False)
    assert scaler.get_scale() == 2**-13
    with pytest.raises(ValueError, match="enabled GradScaler"):
        scaler.load_state_dict({})


@pytest.mark.parametrize(
    "options",
    [
        {"init_scale": 2.0**30},
        {"init_scale": -1},
        {"growth_interval": 0},
        {"growth_interval": 1.5},
        {"growth_factor": 1},
        {"backoff_factor": 2},
        {"min_scale": 0},
        {"max_scale": float("inf")},
    ],
)
def test_bad_settings(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        pk.LossScaler(**options)
