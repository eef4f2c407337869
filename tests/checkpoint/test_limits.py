"""The limits on `extra`, and data near them."""

import numpy as np
import pytest
import torch
from torch import nn

import precision_kit as pk
from precision_kit._files import archives
from precision_kit.checkpoint.formats import encoding


def doubled(value, times):
    for _ in range(times):
        value = [value, value]
    return value


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


def round_trip(folder, value, background=False):
    manager = pk.CheckpointManager(folder)
    manager.save(0, model=nn.ReLU(), extra={"value": value}, background=background)
    return manager.load(model=nn.ReLU()).extra["value"]


@pytest.mark.parametrize("background", [False, True])
def test_shared_sublists_are_stored_once(tmp_path, background):
    """Walking each of the 2**80 paths would never end."""
    value = round_trip(tmp_path, doubled(7, 80), background)
    for _ in range(80):
        assert value[0] is value[1]
        value = value[0]
    assert value == 7


def test_each_reference_to_a_replaced_type_gets_it_back(tmp_path):
    loaded = round_trip(tmp_path, doubled((np.float32(2),), 3))
    assert {type(c[0]) for a in loaded for b in a for c in b} == {np.float32}


def test_the_deepest_nesting_loads(tmp_path):
    assert round_trip(tmp_path, nested(1, 99), background=True) == nested(1, 99)


@pytest.mark.slow
def test_a_long_list_loads(tmp_path):
    assert round_trip(tmp_path, list(range(200_000))) == list(range(200_000))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nested(1, 100), "more than 100 levels"),
        (lambda: nested(1, 100_000), "more than 100 levels"),
        (lambda: [inner := nested(1, 60), nested(inner, 60)], "more than 100 levels"),
        (lambda: doubled(torch.ones(1), 60), "more than 200,000 values would be repeated"),
        (lambda: [0] * 1_000_001, "more than 1,000,000 values"),
    ],
)
def test_past_a_limit(tmp_path, monkeypatch, make, cause):
    monkeypatch.setattr(encoding, "MAX_VALUES", 1_000_000)
    with pytest.raises(pk.CheckpointError, match=rf"extra\['value'\].*{cause}"):
        round_trip(tmp_path, make())
    assert not list(tmp_path.iterdir())


def test_too_much_data_outside_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_PICKLE_BYTES", 100_000)
    with pytest.raises(pk.CheckpointError, match="limit is 100,000"):
        round_trip(tmp_path, "a" * 100_000)
