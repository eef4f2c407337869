import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import precision_kit as pk
from tests.helpers import relative_error

VARIANTS = [
    {},
    {"batch_first": True},
    {"bias": False},
    {"kdim": 24, "vdim": 40},
    {"kdim": 24, "bias": False, "batch_first": True},
    {"add_bias_kv": True, "add_zero_attn": True},
]


class Products(TorchDispatchMode):
    """Counts int8 matrix products. It adds no hook, which would itself close torch's fused paths."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.precision_kit.matmul.default
        return func(*args, **(kwargs or {}))


def attention_pair(device, config=None, **kwargs):
    original = nn.MultiheadAttention(32, 4, device=device, **kwargs)
    for name, parameter in original.named_parameters():
        if "bias" in name:
            nn.init.normal_(parameter, std=0.3)
    converted = copy.deepcopy(original)
    assert pk.convert_to_int8(converted, config=config).converted == ["", "out_proj"]
    return original, converted


def calls(module, device):
    """Arguments that cover each way of sharing inputs, each kind of mask and each output."""
    for batch in (3, None):

        def sequence(length, width, batch=batch):
            shape = (length,) if batch is None else (batch, length) if module.batch_first else (length, batch)
            return torch.randn(*shape, width, device=device)

        q, k, v = sequence(5, 32), sequence(5, module.kdim), sequence(5, module.vdim)
        inputs = [(q, k, v), (sequence(2, 32), k, v)]
        if module.kdim == module.vdim == 32:
            inputs += [(q, q, q), (q, k, k), (q, q, v), (q, k, q)]
        padding = (torch.arange(5, device=device) > torch.tensor([[4], [2], [3]], device=device))[
            slice(None) if batch else 1
        ]
        for args in inputs:
            queries = args[0].shape[1 if batch and module.batch_first else 0]
            causal = torch.ones(queries, 5, dtype=torch.bool, device=device).triu(1)
            per_head = torch.randn(4 * (batch or 1), queries, 5, device=device)
            for masks in (
                {},
                {"attn_mask": causal, "is_causal": True},
                {"attn_mask": causal, "key_padding_mask": padding, "is_causal": True},
                {"key_padding_mask": padding},
                {"attn_mask": per_head, "key_padding_mask": padding * -3.0},
            ):
                for output in ({}, {"need_weights": False}, {"average_attn_weights": False}):
                    yield args, masks | output


@pytest.mark.parametrize("kwargs", VARIANTS, ids=str)
def test_attention_matches_torch(kwargs, device):
    original, converted = attention_pair(device, **kwargs)
    assert list(converted.state_dict()) == list(original.state_dict())
    for args, options in calls(original, device):
        for ours, theirs in zip(converted(*args, **options), original(*args, **options), strict=True):
            assert (ours is None) == (theirs is None)
            if ours is not None:
                assert ours.shape == theirs.shape and 0 < relative_error(ours, theirs) < 0.025, options


@pytest.mark.parametrize("kwargs", VARIANTS, ids=str)
@pytest.mark.parametrize("weight_scale", ["row", "tensor"])
def test_gradients_and_inference(kwargs, weight_scale, device):
    original, converted = attention_pair(device, pk.Int8Config(weight_scale=weight_scale), **kwargs)
    cases = list(calls(original, device))[::7]
    for module in (original, converted):
        sum(module(*args, **options)[0].square().sum() for args, options in cases).backward()
    for ours, theirs in zip(converted.parameters(), original.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 0.04

    frozen = pickle.loads(pickle.dumps(pk.convert_int8_model_to_inference_mode(copy.deepcopy(converted))))
    assert not any(name.endswith("weight") for name, _ in frozen.named_parameters())
    for args, options in cases:
        assert torch.equal(frozen(*args, **options)[0], converted(*args, **options)[0])
    pk.convert_to_float(frozen)
    assert [type(m) for m in frozen.modules()] == [type(m) for m in original.modules()]
    assert list(frozen.state_dict()) == list(original.state_dict())


@pytest.mark.parametrize("need_weights", [False, True])
def test_dropout_acts_only_in_training(need_weights):
    _, attention = attention_pair("cpu", dropout=0.5)
    x = torch.randn(5, 2, 32)
    for training in (True, False):
        first, second = (attention.train(training)(x, x, x, need_weights=need_weights)[0] for _ in range(2))
        assert torch.equal(first, second) != training


@pytest.mark.parametrize("kwargs", [{}, {"add_bias_kv": True}])
def test_autocast(kwargs, device):
    original, converted = attention_pair(device, **kwargs)
    for args, options in list(calls(original, device))[::11]:
        with torch.autocast(device.type, torch.bfloat16):
            out = converted(*args, **options)[0]
        assert out.dtype == torch.bfloat16 and relative_error(out, original(*args, **options)[0]) < 0.03


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"attn_mask": torch.zeros(1, 5)}, ValueError, r"attn_mask has shape \(1, 5\)"),
        ({"key_padding_mask": torch.zeros(5, 2)}, ValueError, r"must be \(2, 5\)"),
        ({"attn_mask": torch.zeros(5, 5, dtype=torch.int64)}, TypeError, "int64"),
        ({"is_causal": True}, ValueError, "only a hint"),
        ({"query": torch.zeros(5, 1, 32)}, ValueError, "one batch size"),
    ],
)
def test_bad_inputs(kwargs, error, message):
    x = torch.zeros(5, 2, 32)
    with pytest.raises(error, match=message):
        attention_pair("cpu")[1](**{"query": x, "key": x, "value": x} | kwargs)


def encoder_layer(device="cpu"):
    return nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True, device=device).eval()


def products(module, *args, **kwargs):
    with torch.no_grad(), Products() as counter:
        module(*args, **kwargs)
    return counter.count


@pytest.mark.parametrize(
    ("include", "count"), [(None, 4), ("linear2", 1), ("self_attn", 2), (["self_attn", "linear1"], 3)]
)
def test_int8_runs_where_the_encoder_layer_would_take_its_fused_path(include, count, device):
    layer, x = encoder_layer(device), torch.randn(2, 5, 32, device=device)
    assert len(pk.convert_to_int8(layer, include=include).converted) == count
    assert products(layer, x) == products(copy.deepcopy(layer), x) == count
    assert products(pk.convert_int8_model_to_inference_mode(layer), x) == count
    assert torch.backends.mha.get_fastpath_enabled()


def test_int8_runs_when_the_encoder_layer_was_never_shown_to_the_converter():
    by_hand, alone, x = encoder_layer(), encoder_layer(), torch.randn(2, 5, 32)
    by_hand.linear1 = pk.Int8Linear(32, 64)
    pk.convert_to_int8(alone.linear1)
    assert products(by_hand, x) == products(alone, x) == 1


def test_encoder_with_a_padding_mask(device):
    encoder, x = nn.TransformerEncoder(encoder_layer(device), 2).eval(), torch.randn(2, 5, 32, device=device)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2], device=device)
    expected = encoder(x, src_key_padding_mask=padding)
    pk.convert_to_int8(encoder)
    assert products(encoder, x, src_key_padding_mask=padding) == 8
    with torch.no_grad():
        out = encoder(x, src_key_padding_mask=padding)
        assert relative_error(out, expected) < 0.02
        pk.convert_int8_model_to_inference_mode(encoder)
        assert torch.equal(encoder(x, src_key_padding_mask=padding), out)
    pk.convert_to_float(encoder)
    assert encoder.use_nested_tensor and not any(m._forward_pre_hooks for m in encoder.modules())


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("include", [None, "*.linear1", "1.self_attn"])
def test_an_encoder_whose_layers_alone_were_converted_takes_a_padding_mask(include):
    encoder = nn.TransformerEncoder(encoder_layer(), 2).eval()
    x, padding = torch.randn(2, 3, 32), torch.tensor([[False, True, True], [False] * 3])
    with torch.no_grad():
        exact = encoder(x, src_key_padding_mask=padding)
        pk.convert_to_int8(encoder.layers, include=include)
        assert 1e-4 < relative_error(encoder(x, src_key_padding_mask=padding), exact) < 0.02
        pk.convert_to_int8(encoder.layers[0].self_attn) if include else None
        with pytest.raises(TypeError, match="nested"):
            encoder.layers[0].self_attn(*[torch.nested.nested_tensor(list(x), layout=torch.jagged)] * 3)


def test_a_whole_transformer(device):
    model = nn.Transformer(32, 4, 1, 1, 64, dropout=0, batch_first=True, device=device).eval()
    args = torch.randn(2, 5, 32, device=device), torch.randn(2, 3, 32, device=device)
    mask = model.generate_square_subsequent_mask(3, device)
    expected = model(*args, tgt_mask=mask)
    assert pk.convert_to_int8(model).share == 1
    assert relative_error(model(*args, tgt_mask=mask), expected) < 0.02
    assert products(model, *args, tgt_mask=mask) == 4 + 7


def test_out_proj_is_reported_as_int8_only_if_it_runs_so():
    x = torch.randn(2, 5, 32)
    layer = encoder_layer()
    report = pk.convert_to_int8(layer, include=["*.out_proj", "linear1"])
    assert "never calls it" in report.skipped["self_attn.out_proj"]
    assert len(report.converted) == products(layer, x) == 1
    layer = encoder_layer()
    assert len(pk.convert_to_int8(layer, exclude="*.out_proj").converted) == products(layer, x) == 3
    layer = encoder_layer()
    assert len(pk.convert_to_int8(layer, exclude="self_attn").converted) == products(layer, x) == 2
    with pytest.warns(UserWarning, match="never calls it"):
        pk.convert_to_int8(layer.self_attn.out_proj)
