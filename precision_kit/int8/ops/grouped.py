"""A stack of linear layers in int8, each applied to its own group of rows, as a differentiable function."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_kit import kernels
from precision_kit._torch_private import (
    inside_forward_ad,
    inside_func_transform,
    is_exporting,
    jit_tracing_state,
)
from precision_kit.int8.config import Int8Config
from precision_kit.int8.ops import onnx
from precision_kit.int8.ops.modes import autocast_dtype, define_exported_op, recipe, refuse_unsupported_modes
from precision_kit.int8.ops.passes import Results
from precision_kit.kernels import Ops


class _Forward(NamedTuple):
    """All that decides a forward pass, beside its tensors."""

    config: Int8Config
    dtype: torch.dtype  # The output's.
    keep_input_codes: bool = False
    int8: bool = True


class _Backward(NamedTuple):
    """All that decides a backward pass, beside its tensors."""

    config: Int8Config
    in_features: int
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    transposed: bool  # Whether the weight is stored as (groups, in, out).


def int8_grouped_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    ends: Tensor,
    config: Int8Config,
    input_scale: Tensor | None = None,
    index: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `F.linear(x[group i], weight[i], bias[i])` for each group of rows, computed in int8.

    Args:
        x: (rows, in), sorted by group.
        weight: Floats of shape (groups, out, in) and any strides. With `scale`, their `quantize_stack` codes.
        scale: The scales of a weight that is quantized already.
        bias: (groups, out), or None.
        ends: The row at which each group ends, as int32. Rows after the last give zeros.
        config: The recipe.
        input_scale: (in,), by which the quantizer multiplies each channel of `x`.
        index: If given, the rows are `x[index]`. On a GPU, each row of `x` is quantized only once.
        dtype: The result's. By default that is autocast's, or else that of `x`.
    """
    dtype = dtype or autocast_dtype(x) or x.dtype
    # The exported op has no index. Nor have the C kernels, and a plan of theirs cannot hold an op of torch's.
    if is_exporting() or (x.is_cpu and kernels.chosen_backend() in (None, "auto", "native")):
        x, index = gathered(x, index), None
    if is_exporting():
        if onnx.is_exporting_to_onnx():
            return onnx.grouped_linear(x, weight, scale, bias, ends, input_scale, config, dtype)
        return torch.ops.precision_kit.grouped_linear(
            x, weight, scale, bias, ends, dtype, *recipe(config), input_scale
        )
    return _output(x, weight, scale, bias, ends, input_scale, _Forward(config, dtype), index)


def gathered(x: Tensor, index: Tensor | None) -> Tensor:
    """`x[index]`, or `x` if there is no index. Its gradient sums the copies of a row in a fixed order."""
    return x if index is None else torch.nn.functional.embedding(index, x)


def float_grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`int8_grouped_linear` with no bias, and with all three of its products in float."""
    if is_exporting() and onnx.is_exporting_to_onnx():
        raise RuntimeError(
            "An adapter on int8 experts cannot be exported to ONNX: merge it into the float model, and "
            "convert that."
        )
    call = _Forward(Int8Config(grad_input=False), autocast_dtype(x) or x.dtype, int8=False)
    return _output(x, weight, None, None, ends, None, call)


def _output(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    ends: Tensor,
    input_scale: Tensor | None,
    call: _Forward,
    index: Tensor | None = None,
) -> Tensor:
    if inside_func_transform() or inside_forward_ad() or jit_tracing_state():
        refuse_unsupported_modes(x, weight, bias)
    tensors, backend = (x, weight, scale, bias, ends, input_scale, index), kernels.chosen_backend()
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        keep = weight.requires_grad and call.config.save_int8_input
        return _GroupedLinear.apply(*tensors, _Forward(call.config, call.dtype, keep, call.int8), backend)
    return kernels.run(_forward, tensors, call, backend)[0]


def _exported_output(
    config: Int8Config, input_scale: Tensor | None, x: Tensor, weight: Tensor, scale: Tensor | None,
    bias: Tensor | None, ends: Tensor, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    if onnx.is_exporting_to_onnx():
        raise RuntimeError(
            "An ExportedProgram with int8 experts cannot become ONNX: give torch.onnx.export the model "
            "itself."
        )
    return _output(x, weight, scale, bias, ends, input_scale, _Forward(config, dtype))


_OPERANDS = "Tensor x, Tensor weight, Tensor? scale, Tensor? bias, Tensor ends, ScalarType dtype"
define_exported_op("grouped_linear", _OPERANDS, _exported_output)


def quantize_stack(ops: Ops, stack: Tensor, config: Int8Config) -> tuple[Tensor, Tensor]:
    """Quantize the rows of (groups, rows, length) floats, which are read in place in either layout."""
    groups, rows, _ = stack.shape
    rounding = bool(config.rotate), config.weight_scale == "tensor"
    if stack.stride(2) <= stack.stride(1):
        return ops.quantize(stack.flatten(0, 1), *rounding)
    return ops.quantize_columns(stack.mT.flatten(0, 1), None, groups, rows, *rounding, stack.dtype)


def _forward(
    ops: Ops, x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, ends: Tensor,
    input_scale: Tensor | None, index: Tensor | None, call: _Forward,
) -> Results:  # fmt: skip
    """Return the output, and then the input's codes and scales if they are to be kept."""
    if not call.int8:
        return (
            ops.grouped_float_matmul(x.to(call.dtype), weight.to(call.dtype).mT, ends, call.dtype),
            None,
            None,
        )
    a, a_scale = ops.quantize(x, bool(call.config.rotate), False, input_scale)
    codes = quantize_stack(ops, weight, call.config) if scale is None else (weight, scale)
    rest = *codes, None if bias is None else bias.flatten(), ends, call.dtype
    if index is None:
        out = ops.grouped_matmul(a, a_scale, *rest)
    else:
        out = ops.gathered_matmul(a, a_scale, index, *rest)
    return out, *((a, a_scale) if call.keep_input_codes else (None, None))


def _input_gradient(
    ops: Ops, grad: Tensor, weight: Tensor, scale: Tensor | None, ends: Tensor, call: _Backward
) -> Results:
    config, groups, length = call.config, ends.shape[0], call.in_features
    if not config.grad_input:
        if scale is not None:
            weight = ops.dequantize(weight, scale, length, bool(config.rotate), grad.dtype).unflatten(
                0, (groups, -1)
            )
        return (ops.grouped_float_matmul(grad, weight.to(grad.dtype), ends, call.input_dtype),)
    if scale is None:
        columns = quantize_stack(ops, weight.mT, config)
    else:
        rounding = bool(config.rotate), config.weight_scale == "tensor"
        columns = ops.quantize_columns(weight, scale, groups, length, *rounding, grad.dtype)
    rows = ops.quantize(grad, bool(config.rotate), False)
    return (ops.grouped_matmul(*rows, *columns, None, ends, call.input_dtype),)


def _weight_gradient(
    ops: Ops, grad: Tensor, x: Tensor, x_scale: Tensor | None, ends: Tensor, call: _Backward
) -> Results:
    """The gradient is laid out like the weight, so that autograd keeps it without a copy."""
    config = call.config
    if x_scale is not None:
        x = ops.dequantize(x, x_scale, call.in_features, bool(config.rotate), grad.dtype)
    options = ends, config.grad_weight, bool(config.rotate), call.weight_dtype
    return (
        ops.grouped_outer(x, grad, *options).mT if call.transposed else ops.grouped_outer(grad, x, *options),
    )


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, ends: Tensor,
        input_scale: Tensor | None, index: Tensor | None, call: _Forward, backend: str | None,
    ) -> Tensor:  # fmt: skip
        needs_input, needs_weight = ctx.needs_input_grad[:2]
        out, kept_x, x_scale = kernels.run(
            _forward, (x, weight, scale, bias, ends, input_scale, index), call, backend
        )
        if needs_weight and kept_x is None:
            kept_x = x if x.dtype == out.dtype else x.to(out.dtype)
        kept_weight = (weight, scale) if needs_input else (None, None)
        ctx.save_for_backward(ends, input_scale, index, kept_x, x_scale, *kept_weight)
        ctx.tokens = x.shape[0]
        transposed = weight.stride(-2) < weight.stride(-1)
        ctx.call, ctx.backend = _Backward(call.config, x.shape[1], x.dtype, weight.dtype, transposed), backend
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "int8 experts have no second derivative, so create_graph=True cannot pass through them. "
                "Leave them in float: convert_to_int8(model, experts=False), or torch._grouped_mm."
            )
        ends, input_scale, index, x, x_scale, weight, scale = ctx.saved_tensors  # None where not needed.
        grad, grad_input, grad_weight, grad_bias = grad.contiguous(), None, None, None
        if weight is not None:
            (grad_input,) = kernels.run(_input_gradient, (grad, weight, scale, ends), ctx.call, ctx.backend)
            grad_input = grad_input if input_scale is None else grad_input.mul_(input_scale)
            if index is not None:  # The gradient of `gathered`.
                grad_input = torch.ops.aten.embedding_dense_backward(grad_input, index, ctx.tokens, -1, False)
        if x is not None:
            if index is not None:
                x, x_scale = x.index_select(0, index), None if x_scale is None else x_scale[index]
            (grad_weight,) = kernels.run(_weight_gradient, (grad, x, x_scale, ends), ctx.call, ctx.backend)
        if ctx.needs_input_grad[3]:
            # A product with ones sums each group in a fixed order, which atomic adds would not keep.
            ones = grad.new_ones(grad.shape[0], 16)  # The narrowest that is read at full speed.
            sums = kernels.grouped_outer(grad, ones, ends, False, False, torch.float32, ctx.backend)
            grad_bias = sums[..., 0]
        return grad_input, grad_weight, None, grad_bias, None, None, None, None, None
