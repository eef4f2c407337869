import copy
import random

import pytest
import torch
from torch import nn

import precision_kit as pk
from tests.helpers import relative_error

FORMATS = {2: torch.channels_last, 3: torch.channels_last_3d}


@pytest.mark.parametrize("seed", range(18))
def test_any_convolution_without_overlap_matches_float64(seed, device):
    draw, dims = random.Random(seed), seed % 3 + 1
    size = [1] * dims if seed % 2 else [draw.choice([1, 2, 3]) for _ in range(dims)]
    stride = [k + draw.choice([0, 0, 1]) for k in size]
    layer = getattr(nn, f"Conv{dims}d")(draw.choice([3, 70]), 20, size, stride, bias=seed % 4 > 0).to(device)
    x = torch.randn(2, layer.in_channels, *(draw.choice([6, 7]) for _ in size), device=device)
    if dims > 1 and draw.random() < 0.5:
        layer, x = layer.to(memory_format=FORMATS[dims]), x.contiguous(memory_format=FORMATS[dims])
    exact, strides = copy.deepcopy(layer).double(), layer(x).stride()
    config = pk.Int8Config(grad_weight=seed % 5 == 0)
    assert pk.convert_to_int8(layer, config=config, convolutions=True).share == 1

    out, expected = layer(x.requires_grad_()), exact(x.double())
    assert out.stride() == strides and 1e-4 < relative_error(out, expected) < 0.015
    grads = (
        torch.autograd.grad(y.square().sum(), [x, *m.parameters()])
        for y, m in ((out, layer), (expected, exact))
    )
    assert all(relative_error(*pair) < 0.03 for pair in zip(*grads, strict=True))

    pk.convert_int8_model_to_inference_mode(layer)
    assert torch.equal(layer(x), out) and torch.equal(layer(x[0]), out[0]) and len(layer(x[:0])) == 0
    assert relative_error(pk.convert_to_float(layer).weight, exact.weight) < 0.01


def test_the_report_says_why_other_convolutions_stay_in_float():
    class Standardized(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, weight - weight.mean(), bias)

    others = {
        "convolution whose windows overlap": nn.Conv2d(4, 4, 3),
        "grouped convolution": nn.Conv2d(4, 4, 1, groups=2),
        "padded convolution": nn.Conv2d(4, 4, 2, 2, padding=1),
        "dilated convolution": nn.Conv2d(4, 4, 2, 2, dilation=2),
        "transposed convolution": nn.ConvTranspose2d(4, 4, 1),
        "Standardized has its own forward": Standardized(4, 4, 1),
    }
    model = nn.ModuleDict({"same": nn.Conv2d(4, 4, 1, padding="same"), "fc": nn.Linear(4, 4), **others})
    assert pk.convert_to_int8(copy.deepcopy(model)).skipped["same"] == "convolution"
    with pytest.raises(ValueError, match="pass convolutions=True"):
        pk.convert_to_int8(model, include="same")
    with pytest.raises(TypeError, match="convolutions is 'yes'"):
        pk.convert_to_int8(model, convolutions="yes")
    report = pk.convert_to_int8(model, convolutions=True)
    assert report.converted == ["same", "fc"] and report.skipped == {reason: reason for reason in others}
    with pytest.raises(ValueError, match=r"\(1, 5, 2, 2\).*4 channels"):
        model.same(torch.ones(1, 5, 2, 2))


@pytest.mark.parametrize("argument", ["include", "exclude"])
def test_a_selector_that_reads_in_features_leaves_other_kinds_in_float(argument):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Linear(8, 8), nn.Linear(4, 4))
    report = pk.convert_to_int8(model, convolutions=True, **{argument: lambda m, _: m.in_features > 4})
    assert report.converted == ["1" if argument == "include" else "2"]
    assert report.skipped["0"].startswith(f"the {argument} function does not apply")
    with pytest.raises(AttributeError, match="in_feature"):
        pk.convert_to_int8(model, **{argument: lambda m, _: m.in_feature > 4})


@pytest.mark.parametrize("inference", [False, True])
def test_a_patchs_mean_colour_does_not_drown_its_texture(device, inference):
    exact = nn.Conv2d(3, 32, 8, 8, bias=False, device=device)
    model = nn.Sequential(copy.deepcopy(exact))
    pk.convert_to_int8(model, convolutions=True)
    if inference:
        pk.convert_int8_model_to_inference_mode(model)
    flat = torch.tensor([2.0, -1.0, 0.5], device=device).view(1, 3, 1, 1).expand(4, 3, 32, 32)
    texture = 0.01 * torch.randn(flat.shape, device=device)
    assert relative_error(model(flat), exact(flat)) < 0.02
    assert relative_error(model(flat + texture) - model(flat), exact(texture)) < 0.02
