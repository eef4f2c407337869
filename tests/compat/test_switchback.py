import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file

import precision_kit as pk
from precision_kit.compat import switchback
from tests.helpers import ROOT, relative_error

LAYERS = {"global": switchback.SwitchBackLinearGlobal, "vectorwise": switchback.SwitchBackLinearVectorwise}


def recorded(prefix, device):
    tensors = load_file(ROOT / "tests/data/switchback.safetensors")
    return {key[len(prefix) + 1 :]: t.to(device) for key, t in tensors.items() if key.startswith(prefix)}


def run(factory, data):
    layer = factory(64, 32).to(data["input"].device)
    layer.load_state_dict({"weight": data["weight"], "bias": data["bias"]})
    x = data["input"].clone().requires_grad_()
    output = layer(x)
    output.backward(data["grad_output"].float())
    return layer, {"output": output, "grad_input": x.grad, "grad_weight": layer.weight.grad}


@pytest.mark.parametrize("kind", LAYERS)
def test_training_matches_upstream(kind, device):
    data = recorded(kind, device)
    layer, results = run(LAYERS[kind], data)
    assert isinstance(layer, pk.Int8Linear) and layer.vector_wise_quantization == (kind == "vectorwise")
    for name, result in results.items():
        assert relative_error(result, data[name]) < 2e-3, name
    in_float = run(switchback.StandardLinear, data)[1]
    assert all(relative_error(in_float[name], data[name]) > 4e-3 for name in ("output", "grad_input"))


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("prepared_first", [False, True])
def test_upstream_inference_state_loads(kind, prepared_first, device):
    data, layer = recorded(kind, device), LAYERS[kind](64, 32, device=device)
    if prepared_first:
        layer.prepare_for_eval()
    layer.load_state_dict(recorded(f"{kind}.prepared", device))
    assert torch.equal(layer.weight_int8, data["prepared.W_int8"])
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert relative_error(twin(data["input"]), data["output"]) < 2e-3


@pytest.mark.parametrize("kind", LAYERS)
def test_prepare_for_eval_gives_upstream_codes(kind, device):
    data = recorded(kind, device)
    layer, results = run(LAYERS[kind], data)
    layer.prepare_for_eval()
    assert torch.equal(layer.weight_int8, data["prepared.W_int8"])
    assert torch.equal(layer(data["input"]), results["output"])


def test_memory_efficient_layer_quantizes_only_its_saved_input(device):
    data = recorded("global", device)
    results = run(switchback.SwitchBackLinearGlobalMemEfficient, data)[1]
    assert all(relative_error(results[name], data[name]) < 2e-3 for name in ("output", "grad_input"))
    step = data["input"].double().abs().amax(1, keepdim=True) / 127
    expected = data["grad_output"].double().t() @ ((data["input"] / step).round() * step)
    assert relative_error(results["grad_weight"], expected) < 1e-5


def test_bnb_layer_has_a_float_backward_pass(device):
    data = recorded("vectorwise", device)
    results = run(switchback.SwitchBackLinearBnb, data)[1]
    assert relative_error(results["output"], data["output"]) < 2e-3
    assert (
        relative_error(results["grad_input"], data["grad_output"].double() @ data["weight"].double()) < 1e-5
    )
    for options in ({"threshold": 6.0}, {"has_fp16_weights": False}):
        with pytest.raises(ValueError, match="does not provide"):
            switchback.SwitchBackLinearBnb(8, 8, **options)
