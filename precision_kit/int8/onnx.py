"""The int8 arithmetic of `kernels/reference.py` in standard ONNX operators, for `torch.onnx.export`."""

import sys
from typing import Any

import torch
from torch import Tensor

from precision_kit.int8.config import Int8Config
from precision_kit.kernels.arithmetic import BLOCK, MAX_INT32_TERMS, MIN_SCALE, padded, scaled_dtype
from precision_kit.kernels.reference import product_in_pieces, rotation_rows


def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def refuse_torchscript_exporter() -> None:
    """Call this while `torch.jit` traces."""
    if is_exporting_to_onnx():
        raise RuntimeError(
            "int8 layers export to ONNX only through torch.export: call torch.onnx.export with dynamo=True."
        )


def _op(name: str, inputs: list[Tensor], dtype: torch.dtype, shape: Any) -> Tensor:
    return torch.onnx.ops.symbolic(name, inputs, dtype=dtype, shape=shape).to(inputs[0].device)


def _rotated(values: Tensor, inverse: bool = False) -> Tensor:
    rotation = torch.tensor(rotation_rows(), dtype=torch.float32, device=values.device)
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
    # onnxruntime's ReduceMax may skip a NaN, and no code holds one. This brings it to the row's output.
    total = values.sum(1, keepdim=True)
    return codes, torch.where(total.isnan(), total, scale)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return _op("MatMulInteger", [a, b.t()], torch.int32, (a.shape[0], b.shape[0]))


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
        product = product_in_pieces(codes, weight, MAX_INT32_TERMS, _product).float()
        # One scale after the other. onnxruntime fuses a product of the two into MatMulIntegerToFloat, which
        # takes no scale for each row of the input, and gives wrong results.
        out = product * x_scale * scale.flatten()
        return (out if bias is None else out + bias.float()).to(dtype)
