"""What a warm layer costs on the Triton path: Python calls, launches and memory. Nothing here is timed."""

import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from precision_kit import (
    Int8Config,
    Int8Linear,
    convert_int8_model_to_inference_mode,
    convert_to_int8,
    int8_backend,
)
from precision_kit.cli.bench.block_suite import Block
from precision_kit.cli.bench.case import Setting
from precision_kit.cli.bench.experts_suite import _experts
from precision_kit.cli.bench.sizes import BlockShape, ExpertsShape
from precision_kit.int8.ops.linear import int8_linear

SIZE = 256
ROWS, TWO_PASSES = "quantize_rows", "zero absmax codes"


def step_of(recipe):
    layer = Int8Linear(SIZE, SIZE, config=Int8Config(grad_weight=recipe == "grad_weight"))
    if recipe in ("inference", "frozen base"):
        layer.requires_grad_(False).prepare_for_eval()
    if recipe == "calibrated":
        with int8_backend("reference"):
            convert_int8_model_to_inference_mode(layer, calibrate=lambda layer: layer(torch.ones(1, SIZE)))
        layer.requires_grad_(False)
    x = torch.zeros(128, SIZE, dtype=torch.bfloat16, requires_grad=recipe not in ("inference", "calibrated"))
    leaves, grad = [x, *(p for p in layer.parameters() if p.requires_grad)], torch.zeros_like(x)
    return lambda: torch.autograd.grad(layer(x), leaves, grad) if x.requires_grad else layer(x)


def python_calls(function):
    """How many Python functions `function` enters, apart from those of the stand-in for a GPU."""
    events = []
    sys.setprofile(lambda frame, event, _: events.append((event, frame.f_code.co_filename)))
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum(event == "call" and not file.endswith("compile_only.py") for event, file in events) - 1


@pytest.fixture
def launches():
    pytest.importorskip("triton")
    from precision_kit.kernels.triton.compile_only import compile_only

    with compile_only(90) as launches, int8_backend("triton"), torch.autocast("cpu", torch.bfloat16):
        yield launches


def names(launches):
    return " ".join(launch.kernel.removesuffix("_kernel") for launch in launches)


@pytest.mark.parametrize(
    ("recipe", "most_calls", "expected"),
    [
        ("inference", 30, f"{ROWS} gemm"),
        ("calibrated", 30, f"{ROWS} gemm"),
        ("default", 120, f"{ROWS} {TWO_PASSES} gemm {ROWS} gemm"),
        ("grad_weight", 120, f"{TWO_PASSES} {TWO_PASSES} gemm {TWO_PASSES} gemm gemm"),
        ("frozen base", 120, f"{ROWS} gemm {ROWS} {TWO_PASSES} gemm"),
    ],
)
def test_the_calls_and_launches_of_a_warm_step(launches, recipe, most_calls, expected):
    from precision_kit.kernels.triton.private import can_launch_directly

    step = step_of(recipe)
    for _ in range(3):
        launches.clear()
        calls = python_calls(step)
        assert names(launches) == expected
    assert calls <= most_calls or not can_launch_directly()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "mode", "quantizers", "gemm"),
    [(1, "eager", 0, "few_rows_gemm"), (16, "eager", 0, "few_rows_gemm"), (1, "compiled", 0, "few_rows_gemm"),
     (128, "eager", 7, "gemm"), (128, "compiled", 4, "gemm")],
)  # fmt: skip
def test_the_launches_of_a_blocks_seven_layers(launches, tokens, mode, quantizers, gemm):
    block = Block(BlockShape("decoder", 1, tokens, SIZE, 2 * SIZE, 4, 2, decoder=True)).bfloat16()
    with int8_backend("reference"):
        convert_to_int8(block)
        convert_int8_model_to_inference_mode(block)
    torch.compiler.reset()
    run = torch.compile(block, backend="aot_eager", fullgraph=True) if mode == "compiled" else block
    for _ in range(3):
        launches.clear()
        with torch.no_grad():
            run(torch.zeros(1, tokens, SIZE, dtype=torch.bfloat16))
        assert sorted(names(launches).split()) == [gemm] * 7 + [ROWS] * quantizers


@pytest.mark.slow
def test_experts_quantize_a_token_once(launches):
    experts = _experts(Setting(torch.device("cpu"), torch.bfloat16), ExpertsShape("", 1, 8, 4, SIZE, SIZE))
    with int8_backend("reference"):
        convert_to_int8(model := nn.ModuleList([experts]))
        convert_int8_model_to_inference_mode(model)
    quantized, others = [], []

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            if op is torch.ops.precision_kit.quantize.default:
                quantized.append(len(args[0]))
            elif op.namespace == "aten" and not op.is_view and "empty" not in op.name():
                others.append(op)
            return op(*args, **(kwargs or {}))

    routing = torch.tensor([[7, 0, 3, 2]]), torch.ones(1, 4, dtype=torch.bfloat16)
    x = torch.zeros(1, SIZE, dtype=torch.bfloat16)
    with torch.no_grad(), torch.autocast("cpu", enabled=False), Ops():
        model[0](x, *routing)
    assert quantized == [1, 4] and names(launches) == f"{ROWS} grouped_gemm {ROWS} grouped_gemm"
    assert len(others) <= 12, others


def test_an_unknown_triton_takes_its_own_way_to_launch(launches, monkeypatch):
    monkeypatch.setattr("precision_kit.kernels.triton.private.DIRECT_LAUNCH_VERSIONS", ())
    monkeypatch.delattr("precision_kit.kernels.triton.private.direct_launch")
    step = step_of("inference")
    launches.clear()
    for _ in range(3):
        step()
    assert names(launches) == " ".join([f"{ROWS} gemm"] * 3)


def kept_bytes(out, *leaves):
    """What the graph of `out` holds for its backward pass, beyond `leaves`."""
    storages, nodes = {}, [out.grad_fn]
    for node in nodes:
        nodes += [following for following, _ in node.next_functions if following is not None]
        saved = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
        for tensor in (*saved, *getattr(node, "saved_tensors", ())):
            if isinstance(tensor, torch.Tensor):
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(size for at, size in storages.items() if at not in {leaf.data_ptr() for leaf in leaves})


def operands(tokens, x_dtype, weight_dtype):
    x = torch.randn(tokens, SIZE, dtype=x_dtype, requires_grad=True).clone()  # An activation is no leaf.
    x.retain_grad()
    return x, nn.Parameter(torch.randn(SIZE, SIZE, dtype=weight_dtype))


every_weight_gradient = pytest.mark.parametrize("config", [Int8Config(), Int8Config(grad_weight=True)])


@every_weight_gradient
@pytest.mark.parametrize("tokens", [64, 192, 256, 1024])
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("uses", [1, 4])
def test_under_autocast_no_more_is_kept_than_by_a_float_layer(config, tokens, x_dtype, uses):
    x, weight = operands(tokens, x_dtype, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        ours = sum(int8_linear(x, weight, None, config) for _ in range(uses))
        theirs = sum(nn.functional.linear(x, weight) for _ in range(uses))
    assert weight.numel() < kept_bytes(ours, x, weight) <= kept_bytes(theirs, x, weight)


@every_weight_gradient
@pytest.mark.parametrize(("dtype", "sharded"), [(torch.bfloat16, False), (torch.float32, True)])
def test_no_codes_are_kept_of_half_or_sharded_weights(config, dtype, sharded):
    x, weight = operands(64, torch.bfloat16, dtype)
    with torch.autocast("cpu", torch.bfloat16):
        assert kept_bytes(int8_linear(x, weight, None, config, sharded), x, weight) == 0


@every_weight_gradient
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_weight_used_twice_gives_the_same_gradients_under_checkpointing(config, reentrant):
    def gradients(wrap):
        torch.manual_seed(0)
        x, weight = operands(64, torch.bfloat16, torch.float32)

        def layer(x):
            return int8_linear(x, weight, None, config)

        with torch.autocast("cpu", torch.bfloat16):
            out = layer(wrap(layer, x))
        out.backward(torch.ones_like(out))
        return x.grad, weight.grad

    checkpointed = gradients(lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant))
    assert all(map(torch.equal, checkpointed, gradients(lambda layer, x: layer(x))))
