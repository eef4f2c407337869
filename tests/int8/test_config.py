import dataclasses
import pickle

import pytest

from precision_kit.int8.config import Int8Config


def test_the_defaults_and_their_order():
    assert dataclasses.astuple(Int8Config()) == (True, True, False, "row", False)


def test_it_is_a_frozen_value():
    config = Int8Config(weight_scale="tensor")
    assert {pickle.loads(pickle.dumps(config)), config} == {config}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.rotate = False


@pytest.mark.parametrize("name", ["rotate", "grad_input", "grad_weight", "save_int8_input"])
@pytest.mark.parametrize("value", ["False", 1, None])
def test_switches_must_be_bools(name, value):
    with pytest.raises(TypeError, match=f"{name} is {value!r}"):
        Int8Config(**{name: value})


@pytest.mark.parametrize("value", ["column", None, ["row"]])
def test_unknown_weight_scales(value):
    with pytest.raises(ValueError, match="'row' or 'tensor'"):
        Int8Config(weight_scale=value)
