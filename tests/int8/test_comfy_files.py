"""ComfyUI's int8 files, with comfy-kitchen as the oracle."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import precision_kit as pk
from tests.helpers import relative_error

kitchen = pytest.importorskip("comfy_kitchen.tensor")


def as_tensor(marker):
    return torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)


def quantized(weight, group):
    """A group of 0 means no rotation, and None also one scale for all rows."""
    options = {"convrot": True, "convrot_groupsize": group} if group else {}
    tensor = kitchen.QuantizedTensor.from_float(
        weight.detach(), "TensorWiseINT8Layout", per_channel=group is not None, **options
    )
    return tensor, {"format": "int8_tensorwise", **options}


def their_state(model, groups):
    state = dict(model.state_dict())
    for name, group in groups.items():
        tensor, marker = quantized(state[f"{name}.weight"], group)
        state |= tensor.state_dict(f"{name}.weight") | {f"{name}.comfy_quant": as_tensor(marker)}
    return state


def build(width=256):
    return nn.Sequential(nn.Linear(width, 48), nn.LayerNorm(48), nn.Linear(48, 24), nn.Linear(24, 8))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("place", ["tensors", "header", "checkpoint"])
@pytest.mark.parametrize(("group", "width"), [(256, 512), (64, 512), (16, 80), (0, 100), (None, 100)])
def test_their_codes_load_as_they_are_and_are_written_back(group, width, place, path):
    original, x = build(width), torch.randn(9, width, requires_grad=True)
    state = their_state(original, {"0": group, "2": 16})
    stored, metadata = dict(state), None
    if place == "header":
        layers = {name: json.loads(bytes(stored.pop(f"{name}.comfy_quant").tolist())) for name in "02"}
        layers["0"] = {"format": "int8_tensorwise", "params": layers["0"], "orig_dtype": "", "per_row": True}
        metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
    elif place == "checkpoint":
        stored = {f"model.diffusion_model.{key}": value for key, value in state.items()}
    save_file(stored, path, metadata)
    with torch.device("meta"):
        model = build(width)
    pk.load_int8(model, path)

    theirs = quantized(original[0].weight, group)[0]
    assert torch.equal(model[0].weight_int8[:, :width], state["0.weight"]) and type(model[3]) is nn.Linear
    assert relative_error(model[0].weight, theirs.dequantize()) < 1e-6
    assert relative_error(model[0](x), nn.functional.linear(x.detach(), theirs, original[0].bias)) < 1e-3
    assert relative_error(*(torch.autograd.grad(m(x)[:, 0].sum(), x)[0] for m in (model, original))) < 0.03

    pk.save_int8(model, path, format="comfy")
    written = load_file(path)
    assert written.keys() == state.keys()
    assert all(written[k].dtype == t.dtype and (written[k] == t).all() for k, t in state.items())


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_code_of_minus_128_and_a_scale_for_the_inputs(backend, path):
    codes, factors, x = torch.full((8, 64), -128, dtype=torch.int8), torch.rand(64) + 0.5, torch.rand(40, 64)
    state = {"weight": codes, "weight_scale": torch.tensor([0.5]), "pre_quant_scale": factors}
    marker = {"format": "int8_tensorwise", "full_precision_matrix_mult": False}
    save_file(state | {"comfy_quant": as_tensor(marker), "input_scale": torch.tensor(3.0)}, path)
    with pk.int8_backend(backend):
        actual = pk.load_int8(nn.Linear(64, 8, bias=False), path)(x)
    assert relative_error(actual, (x * factors).double() @ codes.double().T / 2) < 2e-3


def marked(**options):
    return {"2.comfy_quant": as_tensor({"format": "int8_tensorwise", "convrot": True} | options)}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (marked(format="float8_e4m3fn"), "'2' has the format 'float8_e4m3fn'"),
        (marked(format="convrot_w4a4"), "'2' has the format 'convrot_w4a4'"),
        (marked(full_precision_matrix_mult=True), "'2' has the option full_precision_matrix_mult"),
        (marked(params={"zero_point": 3}), "'2' has the option zero_point"),
        (marked(convrot_groupsize=4), "'2' has convrot_groupsize=4"),
        (marked(convrot_groupsize=16.0), "'2' has convrot_groupsize=16.0"),
        (marked(convrot_groupsize=64), r"2.weight .* \(24, 48\).* convrot_groupsize of 64 divides"),
        (marked(), "convrot_groupsize of 256 divides"),
        (marked(convrot="no"), "neither true nor false"),
        ({"2.comfy_quant": as_tensor([1])}, "marker of '2' is .1., not an object"),
        ({"2.comfy_quant": marked()["2.comfy_quant"][:-3]}, "2.comfy_quant is not the JSON"),
        ({"2.comfy_quant": torch.ones(3)}, "2.comfy_quant is not the JSON"),
        ({"2.comfy_quant": None}, "2.weight is torch.int8, and has no comfy_quant"),
        ({"3.weight": torch.ones(8, 24).to(torch.float8_e4m3fn)}, "3.weight is torch.float8_e4m3fn"),
        ({"2.weight": None}, "2.weight is missing"),
        ({"2.weight": torch.ones(24, 48)}, "2.weight is torch.float32 .* an int8 matrix"),
        ({"2.weight": torch.ones(24, 64, dtype=torch.int8)}, r"\(24, 64\), and the layer needs \(24, 48\)"),
        ({"2.weight_scale": None}, "2.weight_scale is missing"),
        ({"2.weight_scale": torch.ones(())}, "scale for each row"),
        ({"2.weight_scale": torch.ones(23, 1)}, "scale for each row"),
        ({"2.weight_scale": torch.ones(24, 1).half()}, "float32 scale"),
        ({"2.weight_scale": torch.zeros(24, 1)}, "finite and positive"),
        ({"2.weight_scale": torch.full((24,), torch.nan)}, "finite and positive"),
        ({"2.pre_quant_scale": torch.ones(24)}, "each of 48 inputs"),
        ({"2.weight_zero": torch.ones(24)}, "holds 2.weight_zero"),
        ({"3.bias": None}, "lacks 3.bias"),
    ],
)
def test_a_file_that_we_cannot_run_changes_nothing(edit, message, path):
    state, model = their_state(build(), {"0": 256, "2": 16}) | edit, build()
    before = copy.deepcopy(model.state_dict())
    save_file({key: value for key, value in state.items() if value is not None}, path)
    with pytest.raises(ValueError, match=f"Cannot load .*{message}"):
        pk.load_int8(model, path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert type(model[0]) is nn.Linear


def test_truncated_files_damaged_headers_and_other_models(path):
    state = their_state(build(), {"0": 256})
    for header in ("{", "[]", "{}", '{"layers": 3}'):
        save_file(state, path, {"_quantization_metadata": header})
        with pytest.raises(ValueError, match="_quantization_metadata is not the JSON"):
            pk.load_int8(build(), path)
    save_file(state, path)
    with pytest.raises(ValueError, match=r"layers 0, which the model lacks.*from_single_file"):
        pk.load_int8(nn.ModuleDict({"renamed": build()}), path)
    with pytest.raises(ValueError, match="'0' as int8, which is a Embedding"):
        pk.load_int8(nn.Sequential(nn.Embedding(48, 256)), path)
    data = path.read_bytes()
    for size in (40, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match="truncated"):
            pk.load_int8(build(), path)


def test_training_layers_are_written_with_the_largest_groups_and_tied_ones_twice(path):
    def stack():
        tied = nn.Linear(16, 16)
        return nn.Sequential(nn.Linear(512, 192), nn.Linear(192, 80), nn.Linear(80, 16), tied, tied)

    model, x = stack(), torch.randn(5, 512)
    pk.convert_to_int8(model, config=pk.Int8Config(rotate="convrot"))
    pk.save_int8(model, path, format="comfy")
    markers = [json.loads(bytes(load_file(path)[f"{i}.comfy_quant"].tolist())) for i in range(5)]
    assert [marker["convrot_groupsize"] for marker in markers] == [256, 64, 16, 16, 16]
    assert not model[0].is_inference and torch.equal(pk.load_int8(stack(), path)(x), model(x))


@pytest.mark.parametrize(
    ("layer", "rotate", "step", "message"),
    [
        (nn.Linear(64, 8), True, None, "rotate=True.*rotate='convrot'"),
        (nn.Linear(100, 8), "convrot", None, "group of 64 to divide the 100 inputs.*excluded"),
        (nn.Linear(80, 8), "convrot64", None, "group of 64 to divide the 80 inputs.*rotate='convrot'"),
        (nn.Linear(64, 8), "convrot", "calibrate", "without calibrate"),
        (nn.Linear(64, 8), False, "spoil", "an inf or a NaN"),
        (nn.Conv2d(64, 8, 1), False, None, "only nn.Linear"),
        (nn.MultiheadAttention(64, 2), False, None, "only nn.Linear"),
    ],
)
def test_what_the_format_cannot_hold_leaves_the_old_file(layer, rotate, step, message, path):
    model = nn.Sequential(copy.deepcopy(layer))
    pk.convert_to_int8(model, config=pk.Int8Config(rotate=rotate), convolutions=True)
    if step == "calibrate":
        pk.convert_int8_model_to_inference_mode(model, calibrate=lambda model: model(torch.randn(9, 64)))
    elif step == "spoil":
        model[0].weight.data[3, 3] = torch.nan
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match=f"cannot hold '0': .*{message}"):
        pk.save_int8(model, path, format="comfy")
    with pytest.raises(ValueError, match="format is 'comfyui'"):
        pk.save_int8(model, path, format="comfyui")
    assert path.read_bytes() == b"old"
