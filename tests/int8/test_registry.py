"""Adding a kind of layer, and opening the pickles of earlier releases."""

import copy
import io

import pytest
import torch
from torch import nn

import precision_kit as pk
from precision_kit.int8.layers import registry
from precision_kit.int8.layers.base import Int8Layer
from tests.helpers import ROOT, relative_error


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = "the model's own"
        self.stack = nn.Parameter(torch.randn(3, 70, 5))  # (experts, in, out)

    def forward(self, x):
        return (x @ self.stack).transpose(0, 1).flatten(1)


class Int8Stack(Int8Layer):
    @classmethod
    def recognises(cls, module):
        return hasattr(module, "stack")

    @staticmethod
    def find_matrices(module):
        return ("stack",)

    @staticmethod
    def to_matrix(module, weight):
        return weight.mT.flatten(0, 1)

    def from_matrix(self, matrix, shape):
        return matrix.view(shape[0], shape[2], shape[1]).mT.contiguous()

    def forward(self, x):
        return self.multiply(x, "stack", None)


def test_a_new_kind_of_transposed_stacks_needs_only_its_own_class(monkeypatch):
    monkeypatch.setattr(registry, "_kinds", [Int8Stack])
    model, x = Stack(), torch.randn(4, 70)
    exact, weight = model(x), model.stack
    assert pk.convert_to_int8(model).share == 1
    out = model(x)
    assert 0 < relative_error(out, exact) < 0.02

    loaded = copy.deepcopy(model)
    pk.convert_int8_model_to_inference_mode(model)
    loaded.load_state_dict(model.state_dict())
    assert model.stack_int8.shape == (15, 128) and model.stack.shape == weight.shape
    assert torch.equal(model(x), out) and torch.equal(loaded(x), out)

    pk.convert_to_float(model)
    assert type(model) is Stack and model.config == "the model's own"
    assert relative_error(model.stack, weight) < 0.01


@pytest.mark.parametrize("form", ["training", "inference"])
def test_models_pickled_by_release_0_1_load(form):
    saved = torch.load(ROOT / f"tests/data/int8-pickles-0.1/{form}.pt", weights_only=False)
    model, x = saved["model"], saved["x"]
    assert model[1].config == pk.Int8Config(grad_weight=True) and not model[3].config.rotate
    assert ("weight_int8" in model[1].state_dict()) == (form == "inference")
    torch.testing.assert_close(model(x), saved["out"])
    if form == "training":
        assert "Converted 6, skipped 1" in repr(saved["report"])

    torch.save(model, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(x), model(x))

    pk.convert_to_float(model)
    assert model[1].weight.shape == (8, 10) and not model[2].weight.requires_grad
    assert not any(m._forward_pre_hooks or isinstance(m, Int8Layer) for m in model.modules())
    assert relative_error(model(x), saved["out"]) < 0.03
