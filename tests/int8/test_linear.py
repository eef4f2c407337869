import copy
import gc
import io
import itertools
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import precision_kit as pk
from tests.helpers import count_host_reads, relative_error

CONFIGS = [
    pk.Int8Config(rotate, grad_input, grad_weight, scale, save)
    for rotate, grad_input, grad_weight, save in itertools.product([True, False], repeat=4)
    for scale in ("row", "tensor")
]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def exact(layer, x):
    return F.linear(x.double(), layer.weight.double(), None if layer.bias is None else layer.bias.double())


def frozen(*args, **kwargs):
    layer = pk.Int8Linear(*args, **kwargs)
    layer.prepare_for_eval()
    return layer


@pytest.mark.parametrize("config", CONFIGS, ids=lambda c: "-".join(map(str, vars(c).values())))
def test_every_recipe_is_close_to_float64_and_freezes_exactly(config, device):
    layer = pk.Int8Linear(70, 33, device=device, config=config)
    x = torch.randn(3, 9, 70, device=device, requires_grad=True)
    grad, inputs = torch.randn(3, 9, 33, device=device), (x, layer.weight, layer.bias)
    out, expected = layer(x), exact(layer, x)
    assert 1e-4 < relative_error(out, expected) < 0.02
    pairs = zip(
        torch.autograd.grad(out, inputs, grad), torch.autograd.grad(expected, inputs, grad), strict=True
    )
    assert all(relative_error(*pair) < 0.02 for pair in pairs)
    layer.prepare_for_eval()
    assert torch.equal(layer(x), out)


def test_it_starts_as_nn_linear_does_and_shares_its_checkpoints():
    ours = pk.Int8Linear(8, 4)
    torch.manual_seed(0)
    theirs = nn.Linear(8, 4)
    assert isinstance(ours, nn.Linear) and torch.equal(ours.weight, theirs.weight)
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(nn.Linear(8, 4).state_dict())
    assert not torch.equal(ours.weight, theirs.weight)


def test_repr_gives_the_recipe():
    layer = frozen(8, 4, config=pk.Int8Config(grad_weight=True))
    assert (
        repr(layer)
        == "Int8Linear(in_features=8, out_features=4, bias=True, grad_weight=True, inference=True)"
    )


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"config is .*Int8Config"):
        pk.Int8Linear(8, 4, config={"rotate": False})
    with pytest.raises(TypeError, match="float64"):
        pk.Int8Linear(8, 4, dtype=torch.float64)
    with pytest.raises(TypeError, match="float64"):
        pk.Int8Linear(8, 4).double().prepare_for_eval()
    with pytest.raises(ValueError, match="rotate=True"):
        frozen(8, 4).config = pk.Int8Config(rotate=False)


@pytest.mark.parametrize("make", [pk.Int8Linear, frozen])
@pytest.mark.parametrize(("width", "outputs"), [(7, 3), (3, 7), (64, 64)])
def test_odd_inputs(make, width, outputs, device):
    layer = make(width, outputs, device=device)
    inputs = [
        torch.randn(width, 17, device=device).t(),
        torch.randn(2, width, 5, device=device).transpose(1, 2),
        torch.randn(34, 2 * width, device=device)[::2, 1::2],
        torch.randn(1, width, device=device),
        torch.randn(width, device=device),
    ]
    for x in inputs:
        assert torch.equal(layer(x), layer(x.contiguous()))
        assert relative_error(layer(x), exact(layer, x)) < 0.02
    assert torch.equal(layer(torch.zeros(2, width, device=device)), layer.bias.expand(2, -1))
    empty = torch.zeros(0, width, device=device, requires_grad=True)
    layer(empty).sum().backward()
    assert layer(empty).shape == (0, outputs) and empty.grad.shape == empty.shape
    assert all(not p.grad.any() for p in layer.parameters())


@pytest.mark.parametrize("make", [pk.Int8Linear, frozen])
@pytest.mark.parametrize("shape", [(5, 16), (2, 5, 16)])
def test_in_place_relu_after(make, shape, device):
    layer, x = make(16, 8, device=device), torch.randn(shape, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x).relu().sum(), x)
    assert torch.equal(torch.autograd.grad(layer(x).relu_().sum(), x)[0], expected)


@pytest.mark.parametrize(("rotate", "tolerance"), [(True, 0.02), (False, 0.001)])
def test_fp16_sum_does_not_overflow(rotate, tolerance, device):
    layer = pk.Int8Linear(1024, 4, False, device, torch.float16, config=pk.Int8Config(rotate=rotate))
    nn.init.ones_(layer.weight)
    out = layer(torch.full((2, 1024), 0.01, dtype=torch.float16, device=device))
    assert out.flatten().tolist() == pytest.approx([10.24] * 8, rel=tolerance)


@pytest.mark.parametrize("config", [pk.Int8Config(), pk.Int8Config(grad_weight=True, save_int8_input=True)])
def test_bf16_keeps_tiny_gradients_and_huge_inputs(config, device):
    layer = pk.Int8Linear(64, 32, device=device, dtype=torch.bfloat16, config=config)
    x = (torch.randn(16, 64, device=device) * 1e5).bfloat16().requires_grad_()
    grad = (torch.randn(16, 32, device=device) * 1e-9).bfloat16()
    out = layer(x)
    out.backward(grad)
    assert relative_error(out, exact(layer, x)) < 0.02
    assert relative_error(x.grad, grad.double() @ layer.weight.double()) < 0.02
    assert relative_error(layer.weight.grad, grad.double().t() @ x.double()) < 0.02


@pytest.mark.parametrize("bad", [float("inf"), float("-inf"), float("nan")])
@pytest.mark.parametrize("config", [pk.Int8Config(), pk.Int8Config(False, True, True, "tensor", True)])
def test_non_finite_values_come_through(bad, config, device):
    layer = pk.Int8Linear(70, 9, device=device, config=config)
    x, grad = torch.randn(4, 70, device=device, requires_grad=True), torch.randn(4, 9, device=device)
    grad[1, 2] = bad
    layer(x).backward(grad)
    assert not x.grad[1].isfinite().any() and not layer.weight.grad.isfinite().all()
    x = x.detach()
    x[2, 69] = bad
    for out in (layer(x), pk.convert_int8_model_to_inference_mode(layer)(x)):
        assert out.isfinite().any(1).tolist() == [True, True, False, True]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("autocast", [None, torch.float16, torch.bfloat16])
def test_inference_equals_training_in_every_precision(dtype, autocast, device):
    layer = pk.Int8Linear(70, 9, device=device, dtype=dtype)
    x = torch.randn(5, 70, device=device, dtype=dtype)
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        before = layer(x)
        layer.prepare_for_eval()
        assert before.dtype == (autocast or dtype) and torch.equal(layer(x), before)
    assert layer.int8_original_dtype == layer.weight.dtype == dtype


@pytest.mark.parametrize("strict", [False, True])
def test_a_float_layer_refuses_the_state_of_an_inference_layer(strict):
    state = frozen(64, 64).state_dict()
    assert {key: (value.dtype, value.numel()) for key, value in state.items()} == {
        "weight": (torch.float32, 1),
        "bias": (torch.float32, 64),
        "weight_int8": (torch.int8, 64 * 64),
        "weight_scale": (torch.float32, 64),
        "weight_rotation": (torch.int32, 1),
    }
    target = nn.Linear(64, 64)
    before = target.weight.clone()
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        target.load_state_dict(state, strict=strict)
    assert torch.equal(target.weight, before) and not state["weight"].isfinite()


def test_an_inference_layer_takes_back_its_own_state_and_weight():
    layer, x = frozen(8, 4), torch.randn(3, 8)
    for tensors in (layer.state_dict(), {"weight": layer.weight}):
        assert torch.equal(torch.func.functional_call(layer, tensors, (x,)), layer(x))
    assert layer.load_state_dict({"weight": layer.state_dict()["weight"]}, strict=False).unexpected_keys == []
    for write in (lambda: setattr(layer, "weight", frozen(8, 4).weight), lambda: delattr(layer, "weight")):
        with pytest.raises(RuntimeError, match="convert_to_float"):
            write()


@pytest.mark.parametrize("action", ["convert", "move", "load"])
def test_what_was_done_in_inference_mode_does_not_stop_a_later_load(action):
    layer, source = pk.Int8Linear(8, 8) if action != "move" else frozen(8, 8), pk.Int8Linear(8, 8)
    state, x = frozen(8, 8).state_dict(), torch.randn(3, 8)
    with torch.inference_mode():
        {"convert": layer.prepare_for_eval, "move": layer.cpu, "load": lambda: layer.load_state_dict(state)}[
            action
        ]()
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer(x), source(x))


def test_inference_layer_survives_a_second_conversion_copies_and_casts(device):
    layer, x = pk.Int8Linear(70, 9, False, device), torch.randn(5, 70, device=device).half().float()
    layer.weight.data *= 1e-4  # Its scales would be zero in fp16.
    expected = layer(x)
    for _ in range(2):
        pk.convert_int8_model_to_inference_mode(layer)
        layer.prepare_for_eval()
    scale = layer.weight_scale.clone()
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer.cpu().to(device)):
        assert torch.equal(other(x), expected)
    for cast, dtype in [
        (nn.Module.half, torch.float16),
        (lambda m: m.to(device, torch.bfloat16), torch.bfloat16),
        (lambda m: m.type(torch.float16), torch.float16),
        (nn.Module.float, torch.float32),
    ]:
        cast(layer)
        assert layer.weight.dtype == layer.int8_original_dtype == dtype
        assert layer.weight_scale.dtype == torch.float32 and torch.equal(layer.weight_scale, scale)
        assert layer.weight_int8.dtype == torch.int8
    assert torch.equal(layer(x), expected)
    assert layer.to("meta").weight.is_meta and layer.to_empty(device=device).weight_rotation == 64


def test_weight_of_an_inference_layer_gives_values_and_costs_nothing_to_describe(device, monkeypatch):
    layer = pk.Int8Linear(70, 9, device=device)
    original, x = layer.weight.detach(), torch.randn(5, 70, device=device)
    layer.prepare_for_eval()
    weight = layer.weight
    saved = io.BytesIO()
    torch.save(weight, saved)
    for values in (
        weight * 1,
        weight.data.t().t(),
        torch.cat([weight[:4], weight[4:]]),
        torch.tensor(weight.tolist()),
        torch.tensor(weight.detach().cpu().numpy()),
        copy.deepcopy(weight),
        torch.load(io.BytesIO(saved.getvalue()), weights_only=True),
        torch.empty_like(original).copy_(weight),
    ):
        assert relative_error(values, original) < 0.01
    assert relative_error(F.linear(x, weight), x @ original.t()) < 0.01
    weight.clone().zero_()
    with pytest.raises(RuntimeError, match="no address"):
        weight.data_ptr()

    monkeypatch.setattr("precision_kit.kernels.dequantize", None)
    weight = layer.weight
    assert isinstance(weight, torch.Tensor) and not weight.requires_grad
    assert (weight.dtype, weight.device, weight.shape, weight.size(1)) == (torch.float32, device, (9, 70), 70)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda m: m.weight.zero_(),
        lambda m: m.weight.data.add_(1),
        lambda m: m.weight.detach().t()[0].mul_(2),
        lambda m: m.weight.__setitem__(0, 1),
        lambda m: m.weight.requires_grad_(),
        lambda m: torch.ones(4, 8, out=m.weight),
        lambda m: setattr(m.weight, "data", torch.ones(4, 8)),
        lambda m: setattr(m, "weight", nn.Parameter(torch.ones(4, 8))),
        lambda m: m.reset_parameters(),
    ],
)
def test_writing_to_the_weight_of_an_inference_layer_raises(write, mode):
    layer = frozen(8, 4)
    with mode(), pytest.raises(RuntimeError, match="convert_to_float"):
        write(layer)


def test_an_array_of_an_inference_weight_is_read_only():
    with pytest.raises(ValueError, match="read-only"):
        frozen(8, 4).weight.detach().numpy()[0] = 0


@pytest.mark.parametrize(("own", "given"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_an_inference_layer_answers_in_the_dtype_of_its_input(own, given):
    layer, x = pk.Int8Linear(64, 64, dtype=own), torch.randn(8, 64, dtype=given)
    exact = F.linear(x.double(), layer.weight.double(), layer.bias.double())
    with pytest.raises(TypeError, match="cast one of them"):
        layer(x)
    out = pk.convert_int8_model_to_inference_mode(layer)(x)
    assert out.dtype == given and relative_error(out, exact) < 0.02


def test_gradients_flow_through_a_layer_frozen_under_inference_mode(device):
    layer, x = pk.Int8Linear(70, 9, device=device), torch.randn(5, 70, device=device, requires_grad=True)
    expected = layer.weight.sum(0).expand(5, -1)
    with torch.inference_mode():
        layer.prepare_for_eval()
    layer(x).sum().backward()
    assert relative_error(x.grad, expected) < 0.03 and layer.bias.grad.tolist() == [5] * 9


@pytest.mark.parametrize("make", [pk.Int8Linear, frozen])
def test_no_host_reads(make, device):
    layer, x = make(70, 9, device=device), torch.randn(5, 70, device=device, requires_grad=True)
    layer(x).sum().backward()  # A GPU checks each kernel once.
    with count_host_reads() as reads:
        layer(x).sum().backward()
    assert reads.count == 0


@pytest.mark.slow
@pytest.mark.parametrize("save_int8_input", [False, True])
def test_activation_checkpointing_frees_the_activations(save_int8_input, device):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)).to(device)
    pk.convert_to_int8(model, config=pk.Int8Config(save_int8_input=save_int8_input))
    x = torch.randn(37, 64, device=device, requires_grad=True)

    def run(forward):
        out = forward(x)
        gc.collect()
        alive = {ref().data_ptr() for ref in storages if ref() is not None} - {x.data_ptr()}
        return len(alive), torch.autograd.grad(out.sum(), [x, *model.parameters()])

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            for tensor in result if isinstance(result, tuple) else [result]:
                if isinstance(tensor, torch.Tensor) and tensor.shape == x.shape:
                    storages.append(weakref.ref(tensor.untyped_storage()))
            return result

    def recorded(x):
        with Recorder():
            return model(x)

    storages = []
    kept, expected = run(recorded)
    storages = []
    kept_with_checkpoint, grads = run(lambda x: checkpoint(recorded, x, use_reentrant=False))
    assert kept_with_checkpoint == 1 and kept >= 3  # The output is always alive.
    assert all(map(torch.equal, grads, expected))


@pytest.mark.parametrize("inference", [False, True])
def test_transforms_never_lose_a_derivative_silently(inference, device):
    layer = pk.Int8Linear(8, 8, device=device).requires_grad_(False)
    x = torch.randn(2, 3, 8, device=device)
    if inference:
        layer.prepare_for_eval()
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), pytest.raises(RuntimeError, match="convert_to_float"):
            torch.func.jvp(layer, (x,), (x,))
        with mode(), forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
            layer(forward_ad.make_dual(x, x))
    with pytest.raises(RuntimeError, match="no_grad"):
        torch.vmap(layer)(x.requires_grad_())
    with torch.no_grad():
        assert relative_error(torch.vmap(layer)(x), layer(x)) < 0.01
