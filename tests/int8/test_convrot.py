"""ConvRot in inference layers, state dicts, files and folders."""

import copy

import pytest
import torch
from torch import nn

import precision_kit as pk


def rotation(group):
    """ConvRot's matrix, from its definition."""
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < group:
        matrix = torch.kron(matrix, (1 - 2 * torch.eye(4, dtype=torch.float64).flip(0)) / 2)
    return matrix


def distance(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def stack(*widths):
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


@pytest.mark.parametrize(
    ("rotate", "groups"),
    [("convrot", [256, 64, 16, 64]), ("convrot16", [16] * 4), ("convrot64", [64] * 4)],
)
def test_codes_keep_their_rotation_wherever_they_go(rotate, groups, tmp_path):
    torch.manual_seed(0)
    widths = 512, 192, 80, 100, 8
    original, x = stack(*widths), torch.randn(9, 512)
    model = copy.deepcopy(original)
    pk.convert_to_int8(model, config=pk.Int8Config(rotate=rotate))
    expected = model(x)
    pk.save_int8(model, tmp_path / "model.safetensors")
    pk.convert_int8_model_to_inference_mode(model)
    for layer, plain, group in zip(model, original, groups, strict=True):
        assert layer.weight_rotation == 1000 + group
        values = layer.weight_int8.double() * layer.weight_scale[:, None]
        values = (values.view(-1, group) @ rotation(group)).view_as(values)[:, : layer.in_features]
        assert distance(values, plain.weight) < 0.01
        assert distance(layer.weight, values) < 1e-6

    training, inference = stack(*widths), stack(*widths)
    for other in (training, inference):
        pk.convert_to_int8(other)
        if other is inference:
            pk.convert_int8_model_to_inference_mode(other)
        other.load_state_dict(model.state_dict())
    for other in (model, training, inference, pk.load_int8(stack(*widths), tmp_path / "model.safetensors")):
        assert torch.equal(other(x), expected)
    assert distance(pk.convert_to_float(model)(x), original(x)) < 0.02


def test_calibration_and_the_input_gradient():
    torch.manual_seed(0)
    original, x = stack(256, 80, 64), (torch.randn(32, 256) * torch.rand(256)).requires_grad_()
    model = copy.deepcopy(original)
    pk.convert_to_int8(model, config=pk.Int8Config(rotate="convrot"))
    pk.convert_int8_model_to_inference_mode(model, calibrate=lambda model: model(x))
    assert [int(layer.weight_rotation) for layer in model] == [1257, 1017]
    assert distance(model(x), original(x)) < 0.02
    assert distance(*(torch.autograd.grad(m(x).square().sum(), x)[0] for m in (model, original))) < 0.03


def test_each_matrix_of_an_attention_takes_its_own_group():
    torch.manual_seed(0)
    model, other = (nn.MultiheadAttention(256, 2, kdim=64, vdim=48) for _ in range(2))
    inputs = [torch.randn(5, width) for width in (256, 64, 48)]
    expected = model(*inputs)[0]
    pk.convert_to_int8(model, config=pk.Int8Config(rotate="convrot"))
    pk.convert_to_int8(other)
    other.load_state_dict(pk.convert_int8_model_to_inference_mode(model).state_dict())
    assert torch.equal(other(*inputs)[0], model(*inputs)[0])
    assert distance(other(*inputs)[0], expected) < 0.03


def test_a_fixed_group_that_does_not_fit_changes_nothing():
    model, config = stack(256, 64, 8), pk.Int8Config(rotate="convrot256")
    with pytest.raises(ValueError, match=r"'1'.*64 inputs: pass 'convrot'"):
        pk.convert_to_int8(model, config=config)
    assert {type(layer) for layer in model} == {nn.Linear}
    with pytest.raises(ValueError, match="64 inputs"):
        pk.Int8Linear(64, 8, config=config)
    layer = pk.Int8Linear(64, 8)
    with pytest.raises(ValueError, match="64 inputs"):
        layer.config = config
    state = pk.convert_int8_model_to_inference_mode(copy.deepcopy(layer)).state_dict()
    with pytest.raises(RuntimeError, match="does not fit their width"):
        layer.load_state_dict(state | {"weight_rotation": torch.tensor(1256, dtype=torch.int32)})
    assert layer.config == pk.Int8Config() and not layer.is_inference


def test_a_folder_with_experts_which_keep_our_rotation(tmp_path):
    transformers = pytest.importorskip("transformers")
    import precision_kit.integrations.transformers  # noqa: F401

    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=50, hidden_size=64, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2,
        num_key_value_heads=2, num_local_experts=2,
    )  # fmt: skip
    model, ids = transformers.MixtralForCausalLM(config).eval(), torch.randint(50, (2, 7))
    exact = model(ids).logits
    pk.convert_to_int8(model, config=pk.Int8Config(rotate="convrot"))
    expected = model(ids).logits
    block = pk.convert_int8_model_to_inference_mode(model).model.layers[0]
    assert (block.self_attn.q_proj.weight_rotation, block.mlp.experts.down_proj_rotation) == (1064, 64)
    model.save_pretrained(tmp_path)
    assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, expected)
    assert distance(pk.convert_to_float(model)(ids).logits, exact) < 0.02
