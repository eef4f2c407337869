import concurrent.futures
import io
import itertools
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from precision_kit import kernels
from precision_kit.int8.config import Int8Config
from precision_kit.int8.ops.linear import int8_linear
from precision_kit.kernels.cublas import CublasBackend
from tests.helpers import relative_error
from tests.kernels import oracle
from tests.kernels.backends import DTYPES, backend_device, every_dtype  # noqa: F401

# ruff: noqa: F811

BOTH = (True, False)
CONFIGS = [Int8Config(*options) for options in itertools.product(BOTH, BOTH, BOTH, ("row", "tensor"), BOTH)]
# Between them these take every option both ways, and every path of the backward pass.
RECIPES = {
    "default": Int8Config(),
    "all-int8": Int8Config(grad_weight=True),
    "switchback": Int8Config(rotate=False, weight_scale="tensor", save_int8_input=True),
    "weight-only": Int8Config(grad_input=False, grad_weight=True, save_int8_input=True),
    "convrot": Int8Config(rotate="convrot", grad_weight=True),
}
every_recipe = pytest.mark.parametrize("config", RECIPES.values(), ids=RECIPES)


def tensors(device, lead=(3, 7), in_features=70, out_features=33, dtype=torch.float32):
    """The input, the weight, the bias, and a gradient for the output."""
    shapes = (*lead, in_features), (out_features, in_features), (out_features,), (*lead, out_features)
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def passes(function, x, weight, bias, grad):
    """The output, and the gradients of the input, the weight and the bias."""
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype), allow_unused=True)


def layer(config):
    return lambda x, weight, bias: int8_linear(x, weight, bias, config)


def frozen(config):
    def run(x, weight, bias):
        rounding = config.rotation(weight.shape[1]), config.weight_scale == "tensor"
        codes, scale = kernels.RegisteredOps(None).quantize(weight, *rounding)
        return int8_linear(x, codes, bias, config, scale=scale, in_features=weight.shape[1])

    return run


def assert_near_float64(function, *arguments, tolerance=0.02):
    expected = passes(linear, *(tensor.cpu().double() for tensor in arguments))
    for actual, exact in zip(passes(function, *arguments), expected, strict=True):
        assert actual is None or (actual.shape == exact.shape and relative_error(actual, exact) < tolerance)


def rounded(x, rotate, per_tensor=False):
    """What `x` becomes in int8, still padded and rotated, simulated in float64."""
    values = oracle.rotated(x, rotate)
    scale = (values.abs().max() if per_tensor else values.abs().amax(1, keepdim=True)) / 127
    return (values / scale).round() * scale


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: "-".join(map(str, vars(config).values())))
def test_each_option_rounds_just_what_it_says(backend_device, config):
    # On this grid the rotation is exact in any order, so no machine rounds a near tie the other way.
    arguments = [(tensor * 4096).round() / 4096 for tensor in tensors(backend_device, lead=(21,))]
    x, weight, bias, grad = (tensor.cpu().double() for tensor in arguments)
    rotate, per_tensor = config.rotate, config.weight_scale == "tensor"
    out = rounded(x, rotate) @ rounded(weight, rotate, per_tensor).T + bias
    grad_input = (
        rounded(grad, rotate) @ rounded(weight.T, rotate, per_tensor).T
        if config.grad_input
        else grad @ weight
    )
    if config.grad_weight:
        grad_weight = rounded(grad.T, rotate) @ rounded(x.T, rotate).T
    elif config.save_int8_input:
        undo = torch.block_diag(*[oracle.rotation().T] * 2) if rotate else torch.eye(128).double()
        grad_weight = grad.T @ rounded(x, rotate) @ undo[:, :70]
    else:
        grad_weight = grad.T @ x
    expected = out, grad_input, grad_weight, grad.sum(0)
    for actual, simulated in zip(passes(layer(config), *arguments), expected, strict=True):
        assert relative_error(actual, simulated) < 1e-5  # Rounding to int8 moves each by about 1e-2.


@pytest.mark.parametrize(
    ("rotate", "in_features", "group"),
    [("convrot", 256, 256), ("convrot", 192, 64), ("convrot", 80, 16), ("convrot16", 256, 16)],
)
@pytest.mark.parametrize("make", [layer, frozen])
def test_convrot_rounds_the_forward_product_alone(backend_device, make, rotate, in_features, group):
    arguments = [(t * 4096).round() / 4096 for t in tensors(backend_device, (21,), in_features)]
    x, weight, bias, grad = (tensor.cpu().double() for tensor in arguments)
    actual = passes(make(Int8Config(rotate=rotate, save_int8_input=True)), *arguments)
    assert relative_error(actual[0], rounded(x, group) @ rounded(weight, group).T + bias) < 1e-5
    restored = [oracle.rotated(rounded(matrix, group), group)[:, :in_features] for matrix in (x, weight)]
    if make is layer:
        assert torch.equal(actual[1], passes(layer(Int8Config()), *arguments)[1])
        assert relative_error(actual[2], grad.T @ restored[0]) < 1e-5
    else:
        assert relative_error(actual[1], rounded(grad, True) @ rounded(restored[1].T, True).T) < 1e-3


@every_recipe
@pytest.mark.parametrize(
    ("lead", "in_features", "out_features", "dtype"),
    [
        ((), 7, 3, DTYPES[0]),
        ((1,), 3, 7, DTYPES[1]),
        ((17,), 1, 1, DTYPES[0]),
        ((2, 1, 9), 70, 33, DTYPES[2]),
    ],
)
def test_odd_shapes(backend_device, config, lead, in_features, out_features, dtype):
    arguments = tensors(backend_device, lead, in_features, out_features, dtype)
    assert_near_float64(layer(config), *arguments)


@every_recipe
def test_strided_tensors_a_zero_row_and_an_in_place_relu(backend_device, config):
    x, weight, bias, grad = tensors(backend_device, lead=(7, 3), in_features=40, out_features=40)
    x[0, 0], weight[1], grad[2, 0] = 0, 0, 0
    x, grad = x.repeat_interleave(2, -1).transpose(0, 1)[..., ::2], grad.transpose(0, 1)
    assert_near_float64(layer(config), x, weight.t(), bias, grad)
    in_place = passes(lambda *leaves: layer(config)(*leaves).relu_(), x[0], weight.t(), bias, grad[0])
    assert all(
        map(
            torch.equal,
            in_place,
            passes(lambda *a: layer(config)(*a).relu(), x[0], weight.t(), bias, grad[0]),
        )
    )


@pytest.mark.parametrize("function", [layer, frozen])
def test_an_output_with_leading_sizes_can_be_changed_in_place(device, function):
    arguments, run = tensors(device), function(Int8Config())
    in_place, apart = (
        passes(lambda *a: run(*a).relu_(), *arguments),
        passes(lambda *a: run(*a).relu(), *arguments),
    )
    assert torch.equal(in_place[1], apart[1])


@every_recipe
@pytest.mark.parametrize("lead", [(0,), (2, 0)])
def test_no_rows(backend_device, config, lead):
    arguments = tensors(backend_device, lead)
    assert all(map(torch.equal, passes(layer(config), *arguments), passes(linear, *arguments)))


@pytest.mark.parametrize(("rotate", "tolerance"), [(True, 0.02), (False, 0.001)])
def test_an_integer_product_past_fp16(backend_device, rotate, tolerance):
    x, weight = (
        torch.full((2, 1024), value, dtype=torch.float16, device=backend_device) for value in (0.01, 1)
    )
    assert (
        (int8_linear(x, weight, None, Int8Config(rotate=rotate)).float() / 10.24 - 1).abs() < tolerance
    ).all()


@every_recipe
def test_scales_outside_the_range_of_fp16(backend_device, config):
    x, weight, bias, grad = tensors(backend_device, dtype=torch.bfloat16)
    assert_near_float64(layer(config), x * 1e5, weight, bias, grad * 1e-9)


@every_recipe
@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
def test_inf_and_nan_reach_the_results(backend_device, config, bad):
    x, weight, bias, grad = tensors(backend_device, lead=(5,), in_features=9, dtype=torch.float16)
    x[1, 8], grad[3, 2] = bad, bad
    out, grad_input, grad_weight, grad_bias = passes(layer(config), x, weight, bias, grad)
    for result, row in ((out, 1), (grad_input, 3)):
        assert (
            result.isfinite().any(1).tolist()
            == result.isfinite().all(1).tolist()
            == [i != row for i in range(5)]
        )
    assert not grad_weight[2].isfinite().any() and not grad_weight[:, 8].isfinite().any()
    assert not grad_bias[2].isfinite()


def test_a_weight_gradient_summed_past_int32(device):
    x, grad = torch.ones(2, 140_000, 1, device=device)
    config = Int8Config(rotate=False, grad_weight=True)
    assert passes(layer(config), x, x[:1], x[0], grad)[2].item() == pytest.approx(140_000)


def test_the_rotation_spreads_outliers(device):
    x, weight, *_ = tensors(device, lead=(64,), in_features=256)
    x[:, 5] *= 50
    rotated, plain = (
        relative_error(layer(Int8Config(rotate))(x, weight, None), x @ weight.T) for rotate in BOTH
    )
    assert rotated < plain / 3


@every_recipe
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_autocast(device, config, dtype):
    x, weight, bias, grad = tensors(device)
    exact, grad = layer(config)(x, weight, bias), grad.to(dtype)
    with torch.autocast(device.type, dtype):
        out, *grads = passes(layer(config), x, weight, bias, grad)
        assert_near_float64(layer(config), x.to(dtype), weight, bias, grad)
        assert_near_float64(layer(config), x, weight, bias, grad)
    assert torch.equal(out, exact.to(dtype))  # Nothing was cast before it was quantized.
    assert all(tensor.dtype == torch.float32 for tensor in grads)


def test_autocast_round_the_backward_pass_alone_changes_nothing(device):
    x, weight, bias, grad = tensors(device)
    out = int8_linear(x, weight.requires_grad_(), bias, Int8Config())
    with torch.autocast(device.type):
        out.backward(grad)
    assert relative_error(weight.grad, passes(linear, x, weight, bias, grad)[2]) < 1e-5


@every_dtype
@pytest.mark.parametrize("config", [Int8Config(), RECIPES["switchback"], Int8Config(grad_input=False)])
def test_a_frozen_layer_gives_the_same_output_and_passes_gradients(backend_device, config, dtype):
    x, weight, bias, grad = tensors(backend_device, lead=(2, 3), in_features=20, dtype=dtype)
    with torch.autocast(backend_device.type, enabled=dtype == torch.float32 and config.rotate):
        with torch.inference_mode():
            assert torch.equal(frozen(config)(x, weight, bias), layer(config)(x, weight, bias))
        assert_near_float64(frozen(config), x, weight, bias, grad)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@every_recipe
@pytest.mark.parametrize("needed", [0, 1, 2])
def test_only_the_needed_gradients_are_computed(device, config, needed):
    *leaves, grad = tensors(device)
    expected = passes(layer(config), *leaves, grad)[1 + needed]
    leaves[needed].requires_grad_()
    out = layer(config)(*leaves)
    with Ops() as ops:
        out.backward(grad)
    assert sum(name in ("mm", "mm_fp32", "matmul") for name in ops.names) == (needed != 2)
    torch.testing.assert_close(leaves[needed].grad, expected)


@every_recipe
def test_a_transposed_weight_is_never_copied(device, config):
    x, weight, bias, grad = tensors(device, lead=(5,))
    stored = weight.t().contiguous().requires_grad_()
    with Ops() as ops:
        out = layer(config)(x.requires_grad_(), stored.t(), bias)
        (result,) = torch.autograd.grad(out, stored, grad)
    assert result.is_contiguous() and not {"clone", "copy_", "_to_copy"} & set(ops.names)


@pytest.mark.parametrize(
    ("config", "size"),
    [(Int8Config(), 2), (Int8Config(save_int8_input=True), 1), (Int8Config(grad_weight=True), 1)],
)
def test_bytes_kept_per_input_value_under_autocast(device, config, size):
    x, weight, *_ = tensors(device, lead=(128,), in_features=128)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda t: t
    )
    with hooks, torch.autocast(device.type):
        int8_linear(x, weight.requires_grad_(), None, config)
    assert sum(tensor.nbytes for tensor in saved) == size * x.numel() + (4 * 128 if size == 1 else 0)


@every_recipe
@pytest.mark.parametrize("reentrant", BOTH)
def test_checkpointing_frees_the_input(device, config, reentrant):
    x, weight, bias, grad = tensors(device, lead=(5,))
    inputs = []

    def block(x, weight, bias):
        hidden = x.sin()
        inputs.append(weakref.ref(hidden.untyped_storage()))
        return layer(config)(hidden, weight, bias)

    out = checkpoint(block, *(leaf.requires_grad_() for leaf in (x, weight, bias)), use_reentrant=reentrant)
    assert inputs[0]() is None
    out.backward(grad)
    assert all(map(torch.equal, (out, x.grad, weight.grad, bias.grad), passes(block, x, weight, bias, grad)))


@pytest.mark.parametrize("function", [layer, frozen])
def test_double_backward_is_an_error(device, function):
    x, weight, bias, _ = tensors(device)
    out = function(Int8Config())(x.requires_grad_(), weight.requires_grad_(), bias)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(out.sum(), x, create_graph=True)


@pytest.mark.parametrize("compiled", BOTH)
def test_the_backward_pass_keeps_the_forward_passs_backend(device, monkeypatch, compiled):
    products, matmul = [], CublasBackend.matmul
    monkeypatch.setattr(CublasBackend, "matmul", lambda *arguments: products.append(1) or matmul(*arguments))
    x, weight, bias, grad = tensors(device)
    function = layer(Int8Config(grad_weight=True))
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    function(x.requires_grad_(), weight.requires_grad_(), bias)
    with kernels.int8_backend("cublas"):
        out = function(x, weight, bias)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(out.backward, grad).result()
    function(x, weight, bias).backward(grad)
    assert len(products) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "compiler"),
    [(layer(config), "aot_eager") for config in RECIPES.values()]
    + [(frozen(Int8Config()), "aot_eager"), (layer(Int8Config(grad_weight=True)), "inductor")],
)
def test_compile_with_a_dynamic_batch(device, function, compiler):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for batch in (3, 2, 40):
        arguments = tensors(device, lead=(batch, 7))
        with torch.autocast(device.type):
            torch.testing.assert_close(passes(compiled, *arguments), passes(function, *arguments))
    assert counter.frame_count == 1


class Frozen(torch.nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.codes, self.scale = map(torch.nn.Buffer, kernels.quantize(weight, True))
        self.bias, self.config = torch.nn.Parameter(bias), Int8Config()

    def forward(self, x):
        return int8_linear(x, self.codes, self.bias, self.config, scale=self.scale, in_features=70)


@pytest.mark.slow
@pytest.mark.parametrize("strict", BOTH)
def test_an_exported_layer_saves_loads_and_still_has_gradients(device, strict):
    x, weight, bias, _ = tensors(device)
    module, file = Frozen(weight, bias), io.BytesIO()
    with kernels.int8_backend("cublas"):
        program = torch.export.export(
            module, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},), strict=strict
        )
        decomposed = program.run_decompositions()
    assert "cublas" not in decomposed.graph_module.code
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    x = tensors(device, lead=(5, 7))[0].requires_grad_()
    assert torch.equal(loaded(x), module(x)) and torch.equal(decomposed.module()(x), module(x))
    assert torch.equal(*(torch.autograd.grad(run(x).sum(), x)[0] for run in (loaded, module)))


@every_recipe
def test_shapes_without_data(config):
    arguments = tensors("meta")
    shapes = [tensor.shape for tensor in (arguments[3], *arguments[:3])]
    assert [result.shape for result in passes(layer(config), *arguments)] == shapes
    with FakeTensorMode():
        x, weight = (torch.empty(4, 70, dtype=torch.float16, device="cuda") for _ in range(2))
        out = layer(config)(x, weight, None)
    assert (out.device.type, out.dtype, out.shape) == ("cuda", torch.float16, (4, 4))


@pytest.mark.cuda
@every_recipe
@pytest.mark.parametrize("name", ["auto", "cublas"])
def test_cuda_graph_capture_after_a_warm_up(config, name):
    arguments = tensors("cuda", lead=(300,), in_features=512, out_features=256, dtype=torch.float16)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with kernels.int8_backend(name):
        with torch.cuda.stream(stream):
            passes(layer(config), *arguments)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph):
            captured = passes(layer(config), *arguments)
        for tensor in arguments:
            tensor.normal_()
        graph.replay()
        torch.testing.assert_close(captured, passes(layer(config), *arguments))


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    assert_near_float64(layer(Int8Config(grad_weight=True)), *tensors("cuda:1"))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("function", [layer, frozen])
def test_bad_input(function):
    x, weight, bias, _ = tensors("cpu")
    for error, message, bad in [
        (ValueError, r"\(3, 7, 69\).*must be 70", x[..., 1:]),  # 69 and 70 pad to the same width.
        (ValueError, r"shape \(\)", x.sum()),
        (ValueError, "meta.*cpu", x.to("meta")),
        (TypeError, "float64", x.double()),
        (TypeError, "int64", x.long()),
        (TypeError, "list", x.tolist()),
        (TypeError, "sparse", x.to_sparse()),
    ]:
        with pytest.raises(error, match=message):
            function(Int8Config())(bad, weight, bias)
    with pytest.raises(ValueError, match=r"bias has shape \(32,\)"):
        function(Int8Config())(x, weight, bias[1:])


def test_bad_weights():
    x, weight, bias, _ = tensors("cpu")
    with pytest.raises(TypeError, match=r"float16 and the layer is torch\.float32.*autocast"):
        int8_linear(x.half(), weight, bias, Int8Config())
    with pytest.raises(ValueError, match=r"\(70,\)"):
        int8_linear(x, weight[0], bias, Int8Config())
    with pytest.raises(ValueError, match="widths differ"):
        codes, scale = kernels.quantize(weight[:, :64], True)
        int8_linear(x, codes, bias, Int8Config(), scale=scale, in_features=70)
