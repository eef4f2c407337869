"""The int8 arithmetic of `kernels/reference.py` in standard ONNX operators, for `torch.onnx.export`."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from precision_kit.int8.config import Int8Config
from precision_kit.kernels.arithmetic import BLOCK, MAX_INT32_TERMS, MIN_SCALE, Rotation, padded, scaled_dtype
from precision_kit.kernels.reference import product_in_pieces, rotation_rows
from precision_kit.kernels.sharing import once_in_graph

# By target, the dtypes in which `MatMulInteger` gets the input's codes and the weight's.
_OPERANDS = {
    "portable": (torch.uint8, torch.uint8),
    "vnni": (torch.uint8, torch.int8),
    "cuda": (torch.int8, torch.int8),
}
_ZERO_POINTS = {torch.uint8: 128, torch.int8: 0}
_target = contextvars.ContextVar("int8_onnx_target", default="portable")


@contextlib.contextmanager
def int8_onnx_target(name: str) -> Iterator[None]:
    """Choose, for this thread's calls of `torch.onnx.export` in a block, where the graph is to run fast.

    The forms differ only in the signs of their products' operands, which decide onnxruntime's kernel.

    Args:
        name: "portable", the default, is exact on every CPU. "vnni" is faster on x86 CPUs with VNNI, but on
            those without it, its sums saturate and its results are wrong. "cuda" is the only form whose
            products the CUDA provider takes.

    Raises:
        ValueError: If no target has that name.
    """
    if not isinstance(name, str) or name not in _OPERANDS:
        raise ValueError(f"The ONNX target is {name!r}: use one of {', '.join(map(repr, _OPERANDS))}.")
    token = _target.set(name)
    try:
        yield
    finally:
        _target.reset(token)


def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def _rotation_matrix(rotate: Rotation) -> Tensor:
    # A node, because torch 2.9's exporter loses a `torch.tensor` that is made while it decomposes.
    rows = rotation_rows(rotate)
    entries, size = [value for row in rows for value in row], len(rows)
    return torch.onnx.ops.symbolic(
        "Constant", [], {"value_floats": entries}, dtype=torch.float32, shape=(size * size,)
    ).reshape(size, size)


def _rotated(values: Tensor, rotate: Rotation, inverse: bool = False) -> Tensor:
    # The exporter merges equal nodes, but not constants this large. With one matrix for all layers, it finds
    # that those which take one input, as q, k and v do, have one quantizer.
    rotation = once_in_graph(_rotation_matrix, rotate).to(values.device)
    size = rotation.shape[0]
    blocks = values.reshape(values.shape[0] * (values.shape[1] // size), size)
    return (blocks @ (rotation.t() if inverse else rotation)).reshape(values.shape)


def _zero_point(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), _ZERO_POINTS[dtype], dtype=dtype, device=device)


def _quantize(
    x: Tensor, dtype: torch.dtype, rotate: Rotation, per_tensor: bool, input_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Codes around the zero point of `dtype`, and their scales as a column."""
    values, length = x.float(), x.shape[1]
    if input_scale is not None:
        values = (values * input_scale).to(scaled_dtype(x.dtype)).float()
    if length % BLOCK:
        values = torch.nn.functional.pad(values, (0, padded(length) - length))
    if rotate:
        values = _rotated(values, rotate)
    dims = (0, 1) if per_tensor else 1
    absmax = torch.maximum(values.amax(dims, keepdim=True), -values.amin(dims, keepdim=True))
    scale = (absmax / 127).clamp(min=MIN_SCALE)
    # This operator would divide by a scale, and so round a few values otherwise than PyTorch's layer does.
    inputs = [values * scale.reciprocal(), values.new_ones(()), _zero_point(dtype, x.device)]
    codes = torch.onnx.ops.symbolic("QuantizeLinear", inputs, dtype=dtype, shape=values.shape).to(x.device)
    # ONNX's ReduceMax may skip a NaN, and its Clip makes an infinity finite. This term is 0, or NaN for both.
    total = values.sum(1, keepdim=True)
    return codes, scale + (total - total)


def _quantize_input(x: Tensor, rotate: Rotation, input_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    return _quantize(x, _OPERANDS[_target.get()][0], rotate, False, input_scale)


def _quantize_weight(weight: Tensor, rotate: Rotation, config: Int8Config) -> tuple[Tensor, Tensor]:
    codes, scale = _quantize(weight, torch.int8, rotate, config.weight_scale == "tensor")
    return codes, scale.flatten()


def _product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` of an input's codes and a weight's. A runtime shifts the weight once, on loading."""
    b = b.t()
    if _OPERANDS[_target.get()][1] == torch.uint8:
        b = (b.int() + _ZERO_POINTS[torch.uint8]).to(torch.uint8)
    # An int8 operand gets no zero point: onnxruntime's "session.x64quantprecision" fails on a shared one.
    inputs = [a, b, *(_zero_point(codes.dtype, a.device) for codes in (a, b) if codes.dtype == torch.uint8)]
    shape = a.shape[0], b.shape[1]
    return torch.onnx.ops.symbolic("MatMulInteger", inputs, dtype=torch.int32, shape=shape).to(a.device)


def _matmul(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None) -> Tensor:
    # onnxruntime scales the sums inside its product if they meet a computed scalar times the weight's scales,
    # which saves two passes over them. It does that wrongly with a scale for each row, so those come after.
    one = (a_scale < 0).float().sum() + 1
    out = product_in_pieces(a, b, MAX_INT32_TERMS, _product).float() * (one * b_scale) * a_scale
    return out if bias is None else out + bias.float()


def dequantize(codes: Tensor, scale: Tensor, length: int, rotate: Rotation, dtype: torch.dtype) -> Tensor:
    """`kernels.dequantize`, for a model that reads an inference layer's weight."""
    values = _rotated(codes.float(), rotate, inverse=True) if rotate else codes.float()
    return (values[:, :length] * scale[:, None]).to(dtype)


def linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    input_scale: Tensor | None,
    config: Int8Config,
    dtype: torch.dtype,
) -> Tensor:
    """A layer's output for the rows of `x`. `weight` holds floats, or codes if it comes with a `scale`."""
    with torch.autocast(x.device.type, enabled=False):
        rotate = config.rotation(x.shape[1])
        if scale is None:
            weight, scale = _quantize_weight(weight, rotate, config)
        return _matmul(*_quantize_input(x, rotate, input_scale), weight, scale, bias).to(dtype)


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    ends: Tensor,
    input_scale: Tensor | None,
    config: Int8Config,
    dtype: torch.dtype,
) -> Tensor:
    """`int8_grouped_linear` as one product for each group, of that group's rows alone."""
    with torch.autocast(x.device.type, enabled=False):
        if scale is None:
            weight, scale = _quantize_weight(weight.flatten(0, 1), bool(config.rotate), config)
        codes, x_scale = _quantize_input(x, bool(config.rotate), input_scale)
        groups = (torch.arange(x.shape[0], device=x.device)[:, None] >= ends).sum(1)
        width, rows, outputs = weight.shape[0] // ends.shape[0], [], []
        for group in range(ends.shape[0]):
            own, own_bias = slice(group * width, (group + 1) * width), None if bias is None else bias[group]
            rows.append((groups == group).nonzero().squeeze(1))
            own_codes, own_scale = codes.index_select(0, rows[-1]), x_scale.index_select(0, rows[-1])
            outputs.append(_matmul(own_codes, own_scale, weight[own], scale[own], own_bias))
        out = x_scale.new_zeros(x.shape[0], width)
        return out.index_put((torch.cat(rows),), torch.cat(outputs)).to(dtype)


def sort_by_expert(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted numbers, their order, and where each expert's end. ONNX has no `searchsorted`."""
    experts, order = experts.sort()
    return experts, order, (experts[:, None] <= torch.arange(count, device=experts.device)).sum(0)
