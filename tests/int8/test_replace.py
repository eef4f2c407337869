import copy

import pytest
import torch
from torch import nn

import precision_kit as pk
from tests.helpers import llm_int8, relative_error


def block(**kwargs):
    layers = {"c_fc": (16, 32, True), "c_fc2": (32, 32, True), "c_proj": (32, 16, False)}
    model = nn.Sequential()
    for name, sizes in layers.items():
        model.add_module(name, nn.Linear(*sizes, **kwargs))
    return model


def test_it_keeps_parameters_mode_hooks_sharing_and_random_numbers(device):
    model, calls = block(device=device, dtype=torch.bfloat16).eval(), []
    model.c_proj.requires_grad_(False)
    handle = model.c_fc.register_forward_hook(lambda *args: calls.append(len(args)), with_kwargs=True)
    root = nn.ModuleDict({"block": model, "alias": model.c_fc})
    parameters, rng = list(root.parameters()), torch.get_rng_state()

    assert pk.replace_linear(root, pk.Int8Linear) is root
    assert [type(layer) for layer in model] == [pk.Int8Linear, nn.Linear, pk.Int8Linear]
    assert root.alias is model.c_fc and list(map(id, root.parameters())) == list(map(id, parameters))
    assert torch.equal(torch.get_rng_state(), rng)
    assert not model.c_fc.training and not model.c_proj.weight.requires_grad
    x = torch.randn(2, 16, device=device, dtype=torch.bfloat16)
    model(x)
    handle.remove()
    model(x)
    assert calls == [4]


def test_without_copying_the_weights_are_new_but_placed_like_the_old(device):
    model = block(device=device, dtype=torch.float16).requires_grad_(False)
    old = model.c_fc.weight
    pk.replace_linear(model, lambda i, o, b: nn.Linear(i, o, b), "c_fc", copy_weights=False)
    new = model.c_fc.weight
    assert (new.device, new.dtype, new.requires_grad) == (device, torch.float16, False)
    assert not torch.equal(new, old)


def test_one_of_the_default_names_is_enough():
    model = nn.ModuleDict({"c_fc": nn.Linear(8, 8)})
    assert type(pk.replace_linear(model, pk.Int8Linear).c_fc) is pk.Int8Linear
    with pytest.raises(ValueError, match="'c_fc', which is the last name of no"):
        pk.replace_linear(nn.Sequential(nn.Linear(8, 8)), pk.Int8Linear)


def test_a_bare_string_is_one_name():
    model = pk.replace_linear(block(), pk.Int8Linear, "c_fc2")
    assert [type(layer) for layer in model] == [nn.Linear, pk.Int8Linear, nn.Linear]


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear8bitlt(dtype, device):
    model, x = block(device=device, dtype=dtype).eval(), torch.randn(4, 16, device=device, dtype=dtype)
    expected = model(x)
    pk.replace_linear(model, llm_int8).to(device)
    assert model.c_fc.weight.dtype == torch.int8 and 0 < relative_error(model(x), expected) < 0.03
    pk.convert_int8_model_to_inference_mode(model, dtype)
    assert model.c_fc.int8_original_dtype == model.c_proj.int8_original_dtype == dtype


def test_linear8bitlt_remembers_its_dtype_without_being_told():
    model = pk.replace_linear(block(dtype=torch.bfloat16), llm_int8).to("cpu")
    pk.convert_int8_model_to_inference_mode(model)
    assert model.c_fc.int8_original_dtype == model.c_proj.int8_original_dtype == torch.bfloat16


def test_the_inference_conversion_prepares_any_module_that_can_be():
    class Foreign(nn.Linear):
        def prepare_for_eval(self):
            self.codes = self.weight.to(torch.int8)
            del self.weight

    model = pk.replace_linear(block(dtype=torch.float16), Foreign)
    for _ in range(2):
        pk.convert_int8_model_to_inference_mode(model)
    assert model.c_fc.codes.dtype == torch.int8 and model.c_proj.int8_original_dtype == torch.float16
    assert not hasattr(model.c_fc2, "int8_original_dtype")
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        pk.convert_int8_model_to_inference_mode(model, torch.int8)


def test_replacements_run_inside_an_encoder_layer_and_out_proj_is_left():
    class Negated(nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 3, 16)
    with pytest.warns(UserWarning, match=r"self_attn\.out_proj \(its attention never calls it"):
        pk.replace_linear(layer, Negated, ["linear2", "out_proj"])
    with torch.no_grad():
        out = layer(x)
    torch.testing.assert_close(out, layer(x))
    with pytest.raises(ValueError, match="Negated has its own forward"):
        pk.replace_linear(layer, pk.Int8Linear, "linear2")


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((pk.Int8Linear, ["c_fc", "c_prj"]), ValueError, "Did you mean 'c_proj'"),
        ((pk.Int8Linear, []), ValueError, "empty"),
        ((pk.Int8Linear, None), TypeError, "list of names"),
        (("Int8Linear",), TypeError, "pass a class"),
        ((nn.Linear(2, 2),), TypeError, "pass a class"),
        ((lambda i, o, b: None,), TypeError, "got NoneType"),
        ((lambda i, o, b: nn.Linear(i, o),), ValueError, "bias of the new Linear"),
        ((lambda i, o, b: llm_int8(i, o, b).to("cpu"),), TypeError, "quantized already"),
    ],
)
def test_bad_arguments_change_nothing(args, error, message):
    model = block()
    layers, state = list(model), copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        pk.replace_linear(model, *args)
    assert list(model) == layers
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
