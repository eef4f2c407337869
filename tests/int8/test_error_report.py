import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import precision_kit as pk
from tests.helpers import relative_error


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.outliers, self.unused = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)
        self.norm, self.dropout = nn.BatchNorm1d(64), nn.Dropout()
        self.outliers.weight.data[:, 0] = 0

    def forward(self, x, *, model):
        self.twice(x[:2])
        self.twice.forward(x[2:])
        return self.dropout(self.norm(self.outliers(model)))


def example(device="cpu"):
    model, x = Model().to(device), torch.randn(8, 64, device=device)
    pk.convert_to_int8(model, config=pk.Int8Config(rotate=False))
    return model, x, x.index_fill(1, torch.tensor(0, device=device), 100)


def test_errors_are_those_against_float64_worst_first(device):
    model, x, spiky = example(device)
    report = pk.int8_error_report(model, x, model=spiky)
    assert [(row.name, row.calls, row.ran) for row in report] == [
        ("outliers", 1, True),
        ("twice", 2, True),
        ("unused", 0, False),
    ]
    for row, layer, inputs in zip(report, (model.outliers, model.twice), (spiky, x), strict=False):
        exact = F.linear(inputs.double(), layer.weight.double(), layer.bias.double())
        assert row.error == pytest.approx(relative_error(layer(inputs), exact), rel=1e-3)
    assert report.never_called == ["unused"] and len(report) == 3
    assert str(report).splitlines()[3].split() == ["unused", "0", "never", "called"]


def test_the_model_is_left_as_it_was_even_by_a_failure():
    model, x, spiky = example()
    model.twice.eval()
    state, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    attributes = [dict(vars(module)) for module in model.modules()]
    pk.int8_error_report(model, x, model=spiky)
    with pytest.raises(ValueError, match="last size"):
        pk.int8_error_report(model, x, model=spiky[:, :3])
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), rng)
    assert [vars(module) for module in model.modules()] == attributes


def test_a_non_finite_layer_comes_first():
    model, x, spiky = example()
    x[0, 0] = math.inf
    worst = pk.int8_error_report(model, x, model=spiky).layers[0]
    assert worst.name == "twice" and math.isnan(worst.error)


def test_inference_layers_say_what_their_error_leaves_out():
    model, x, spiky = example()
    before = pk.int8_error_report(model, x, model=spiky).layers[1]
    report = pk.int8_error_report(pk.convert_int8_model_to_inference_mode(model), x, model=spiky)
    assert report.layers[1].inference and 0 < report.layers[1].error < before.error
    assert "inputs alone" in str(report)


def test_attention_under_autocast_and_compile():
    layer = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)
    converted = pk.convert_to_int8(layer).converted
    with torch.autocast("cpu", torch.bfloat16):
        report = pk.int8_error_report(
            torch.compile(layer, backend="eager", fullgraph=True), torch.randn(2, 5, 64)
        )
    assert len(report) == len(converted) == 4 and all(0.003 < row.error < 0.02 for row in report)


def test_models_with_nothing_to_measure():
    with pytest.raises(ValueError, match="convert_to_int8"):
        pk.int8_error_report(nn.Linear(4, 4), torch.zeros(4))
    with pytest.raises(ValueError, match="meta"):
        pk.int8_error_report(pk.Int8Linear(4, 4, device="meta"), torch.zeros(4, device="meta"))
