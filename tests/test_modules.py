import pytest
from torch import nn

from precision_kit._modules import check_module, names_by_module, replace_modules, suggest_names


def test_a_shared_module_is_listed_once_and_replaced_under_every_name():
    shared, new = nn.ReLU(), nn.Tanh()
    model = nn.Sequential(shared, nn.Sequential(shared))
    assert names_by_module(model)[shared] == ["0", "1.0"]
    assert replace_modules(model, {shared: new}) is model
    assert model[0] is new and model[1][0] is new


def test_the_roots_replacement_is_returned():
    old, new = nn.ReLU(), nn.Tanh()
    assert replace_modules(old, {old: new}) is new


def test_suggestions():
    names = ["", "encoder.fc1", "head"]
    assert suggest_names("fc1", names) == "Did you mean 'encoder.fc1'?"
    assert suggest_names("haed", names) == "Did you mean 'head'?"
    assert suggest_names("zzz", names) == "The names begin 'encoder.fc1', 'head'."


def test_a_state_dict_is_not_a_model():
    with pytest.raises(TypeError, match="got dict"):
        check_module({})
