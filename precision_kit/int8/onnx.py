"""The int8 arithmetic of `kernels/reference.py` in standard ONNX operators, for `torch.onnx.export`."""

import sys

import torch
from torch import Tensor

from precision_kit.int8.config import Int8Config
from precision_kit.kernels.arithmetic import BLOCK, MAX_INT32_TERMS, MIN_SCALE, padded, scaled_dtype
from precision_kit.kernels.reference import product_in_pieces, rotation_rows


def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def refuse_torchscript_exporter() -> None:
    """Raise if the `torch.jit` trace that is running is for `torch.onnx.export(dynamo=False)`."""
    if is_exporting_to_onnx():
        raise RuntimeError(
            "int8 layers export to ONNX only through torch.export: call torch.onnx.export with dynamo=True."
        )


def _rotated(values: Tensor, inverse: bool = False) -> Tensor:
    # A node, because torch 2.9's exporter loses a `torch.tensor` that is made while it decomposes.
    entries = [value for row in rotation_rows() for value in row]
    rotation = torch.onnx.ops.symbolic(
        "Constant", [], {"value_floats": entries}, dtype=torch.float32, shape=(BLOCK * BLOCK,)
    )
    rotation = rotation.reshape(BLOCK, BLOCK).to(values.device)
    blocks = values.reshape(values.shape[0] * (values.shape[1] // BLOCK), BLOCK)
    return (blocks @ (rotation.t() if inverse else rotation)).reshape(values.shape)


def _quantize(
    x: Tensor, rotate: bool, per_tensor: bool = False, input_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Codes, and their scales as a column."""
    values, length = x.float(), x.shape[1]
    if input_scale is not None:
        values = (values * input_scale).to(scaled_dtype(x.dtype)).float()
    if length % BLOCK:
        values = torch.nn.functional.pad(values, (0, padded(length) - length))
    if rotate:
        values = _rotated(values)
    absmax = values.abs().amax((0, 1) if per_tensor else 1, keepdim=True)
    scale = (absmax / 127).clamp(min=MIN_SCALE)
    codes = (values * scale.reciprocal()).round().to(torch.int8)
    # ONNX's ReduceMax may skip a NaN, and its Clip makes an infinity finite. This term is 0, or NaN for both.
    total = values.sum(1, keepdim=True)
    return codes, scale + (total - total)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """The exact `a @ b.T`, from operands that are shifted to uint8.

    On x86, onnxruntime has no fast kernel for two int8 operands, and without VNNI its kernel for one uint8
    and one int8 operand saturates.
    """
    zero_point, shape = torch.full((), 128, dtype=torch.uint8, device=a.device), (a.shape[0], b.shape[0])
    inputs = [*((codes.int() + 128).to(torch.uint8) for codes in (a, b.t())), zero_point, zero_point]
    return torch.onnx.ops.symbolic("MatMulInteger", inputs, dtype=torch.int32, shape=shape).to(a.device)


def _matmul(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None) -> Tensor:
    # One scale after the other. onnxruntime's optimizer gets wrong results from a product of the two.
    out = product_in_pieces(a, b, MAX_INT32_TERMS, _product).float() * a_scale * b_scale
    return out if bias is None else out + bias.float()


def dequantize(codes: Tensor, scale: Tensor, length: int, rotate: bool, dtype: torch.dtype) -> Tensor:
    """`kernels.dequantize`, for a model that reads an inference layer's weight."""
    values = _rotated(codes.float(), inverse=True) if rotate else codes.float()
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
        if scale is None:
            weight, scale = _quantize(weight, config.rotate, config.weight_scale == "tensor")
        codes, x_scale = _quantize(x, config.rotate, False, input_scale)
        return _matmul(codes, x_scale, weight, scale.flatten(), bias).to(dtype)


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
            weight, scale = _quantize(weight.flatten(0, 1), config.rotate, config.weight_scale == "tensor")
            scale = scale.expand(weight.shape[0], 1).flatten()
        codes, x_scale = _quantize(x, config.rotate, False, input_scale)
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
