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
from precision_kit.int8 import onnx
from precision_kit.int8.config import Int8Config
from precision_kit.int8.functional import _autocast_dtype, _refuse_transforms
from precision_kit.int8.passes import Results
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
    """
    dtype = _autocast_dtype(x) or x.dtype
    if is_exporting():
        if onnx.is_exporting_to_onnx():
            return onnx.grouped_linear(x, weight, scale, bias, ends, input_scale, config, dtype)
        recipe = config.grad_input, config.grad_weight, config.weight_scale, config.save_int8_input
        return torch.ops.precision_kit.grouped_linear(
            x, weight, scale, bias, ends, dtype, config.rotate, *recipe, input_scale
        )
    return _output(x, weight, scale, bias, ends, input_scale, _Forward(config, dtype))


def float_grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`int8_grouped_linear` with no bias, and with all three of its products in float."""
    if is_exporting() and onnx.is_exporting_to_onnx():
        raise RuntimeError(
            "An adapter on int8 experts cannot be exported to ONNX: merge it into the float model, and "
            "convert that."
        )
    call = _Forward(Int8Config(grad_input=False), _autocast_dtype(x) or x.dtype, int8=False)
    return _output(x, weight, None, None, ends, None, call)


def _output(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    ends: Tensor,
    input_scale: Tensor | None,
    call: _Forward,
) -> Tensor:
    if inside_func_transform() or inside_forward_ad():
        _refuse_transforms(x, weight, bias)
    if jit_tracing_state():
        onnx.refuse_torchscript_exporter()
    tensors, backend = (x, weight, scale, bias, ends, input_scale), kernels.chosen_backend()
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        keep = weight.requires_grad and call.config.save_int8_input
        return _GroupedLinear.apply(*tensors, _Forward(call.config, call.dtype, keep, call.int8), backend)
    return kernels.run(_forward, tensors, call, backend)[0]


def _exported_output(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, ends: Tensor, dtype: torch.dtype,
    *recipe: Any,
) -> Tensor:  # fmt: skip
    if onnx.is_exporting_to_onnx():
        raise RuntimeError(
            "An ExportedProgram with int8 experts cannot become ONNX: give torch.onnx.export the model "
            "itself."
        )
    config, input_scale = Int8Config(*recipe[:5]), recipe[5] if recipe[5:] else None
    return _output(x, weight, scale, bias, ends, input_scale, _Forward(config, dtype))


# torch.export keeps only the forward pass of an autograd function. It keeps this op whole, gradients and all.
_library = torch.library.Library("precision_kit", "FRAGMENT")
_library.define(
    "grouped_linear(Tensor x, Tensor weight, Tensor? scale, Tensor? bias, Tensor ends, ScalarType dtype, "
    "bool rotate, bool grad_input, bool grad_weight, str weight_scale, bool save_int8_input, "
    "Tensor? input_scale=None) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("grouped_linear", _exported_output, "CompositeImplicitAutograd")


def quantize_stack(ops: Ops, stack: Tensor, config: Int8Config) -> tuple[Tensor, Tensor]:
    """Quantize the rows of (groups, rows, length) floats, which are read in place in either layout."""
    groups, rows, _ = stack.shape
    recipe = config.rotate, config.weight_scale == "tensor"
    if stack.stride(2) <= stack.stride(1):
        return ops.quantize(stack.flatten(0, 1), *recipe)
    return ops.quantize_columns(stack.mT.flatten(0, 1), None, groups, rows, *recipe, stack.dtype)


def _forward(
    ops: Ops, x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, ends: Tensor,
    input_scale: Tensor | None, call: _Forward,
) -> Results:  # fmt: skip
    """Return the output, and then the input's codes and scales if they are to be kept."""
    if not call.int8:
        return (
            ops.grouped_float_matmul(x.to(call.dtype), weight.to(call.dtype).mT, ends, call.dtype),
            None,
            None,
        )
    x_codes = ops.quantize(x, call.config.rotate, False, input_scale)
    codes = quantize_stack(ops, weight, call.config) if scale is None else (weight, scale)
    out = ops.grouped_matmul(*x_codes, *codes, None if bias is None else bias.flatten(), ends, call.dtype)
    return out, *(x_codes if call.keep_input_codes else (None, None))


def _input_gradient(
    ops: Ops, grad: Tensor, weight: Tensor, scale: Tensor | None, ends: Tensor, call: _Backward
) -> Results:
    config, groups, length = call.config, ends.shape[0], call.in_features
    if not config.grad_input:
        if scale is not None:
            weight = ops.dequantize(weight, scale, length, config.rotate, grad.dtype).unflatten(
                0, (groups, -1)
            )
        return (ops.grouped_float_matmul(grad, weight.to(grad.dtype), ends, call.input_dtype),)
    if scale is None:
        columns = quantize_stack(ops, weight.mT, config)
    else:
        recipe = config.rotate, config.weight_scale == "tensor"
        columns = ops.quantize_columns(weight, scale, groups, length, *recipe, grad.dtype)
    rows = ops.quantize(grad, config.rotate, False)
    return (ops.grouped_matmul(*rows, *columns, None, ends, call.input_dtype),)


def _weight_gradient(
    ops: Ops, grad: Tensor, x: Tensor, x_scale: Tensor | None, ends: Tensor, call: _Backward
) -> Results:
    """The gradient is laid out like the weight, so that autograd keeps it without a copy."""
    config = call.config
    if x_scale is not None:
        x = ops.dequantize(x, x_scale, call.in_features, config.rotate, grad.dtype)
    options = ends, config.grad_weight, config.rotate, call.weight_dtype
    return (
        ops.grouped_outer(x, grad, *options).mT if call.transposed else ops.grouped_outer(grad, x, *options),
    )


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, ends: Tensor,
        input_scale: Tensor | None, call: _Forward, backend: str | None,
    ) -> Tensor:  # fmt: skip
        needs_input, needs_weight = ctx.needs_input_grad[:2]
        out, kept_x, x_scale = kernels.run(
            _forward, (x, weight, scale, bias, ends, input_scale), call, backend
        )
        if needs_weight and kept_x is None:
            kept_x = x if x.dtype == out.dtype else x.to(out.dtype)
        kept_weight = (weight, scale) if needs_input else (None, None)
        ctx.save_for_backward(ends, input_scale, kept_x, x_scale, *kept_weight)
        transposed = weight.stride(-2) < weight.stride(-1)
        ctx.call, ctx.backend = _Backward(call.config, x.shape[1], x.dtype, weight.dtype, transposed), backend
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "int8 experts have no second derivative, so create_graph=True cannot pass through them. "
                "Leave them in float: convert_to_int8(model, experts=False)."
            )
        ends, input_scale, x, x_scale, weight, scale = ctx.saved_tensors  # None if no gradient needs it.
        grad, grad_input, grad_weight, grad_bias = grad.contiguous(), None, None, None
        if weight is not None:
            (grad_input,) = kernels.run(_input_gradient, (grad, weight, scale, ends), ctx.call, ctx.backend)
            grad_input = grad_input if input_scale is None else grad_input.mul_(input_scale)
        if x is not None:
            (grad_weight,) = kernels.run(_weight_gradient, (grad, x, x_scale, ends), ctx.call, ctx.backend)
        if ctx.needs_input_grad[3]:
            # A product with ones sums each group in a fixed order, which atomic adds would not keep.
            ones = grad.new_ones(grad.shape[0], 16)  # The narrowest that is read at full speed.
            sums = kernels.grouped_outer(grad, ones, ends, False, False, torch.float32, ctx.backend)
            grad_bias = sums[..., 0]
        return grad_input, grad_weight, None, grad_bias, None, None, None, None
