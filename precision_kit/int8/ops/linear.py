"""A linear layer in int8 as a differentiable function, with what it keeps for backward, and its export."""

from __future__ import annotations  # torch 2.9 cannot compile a nested function's `Tensor | None`.

import contextlib
import weakref
from typing import Any, Literal

import torch
from torch import Tensor

from precision_kit import kernels
from precision_kit._torch_private import (
    inside_forward_ad,
    inside_func_transform,
    is_exporting,
    jit_tracing_state,
    saved_tensors_are_hooked,
    viewed_tensor,
)
from precision_kit.int8.config import Int8Config
from precision_kit.int8.ops import onnx, passes
from precision_kit.int8.ops.modes import autocast_dtype, define_exported_op, recipe, refuse_unsupported_modes

# By a weight's id, the codes of it that some graph is holding for its backward pass. Nothing reads them here.
_kept_weight_codes: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def int8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    config: Int8Config,
    sharded: bool = False,
    scale: Tensor | None = None,
    in_features: int | None = None,
    input_scale: Tensor | None = None,
) -> Tensor:
    """Return `F.linear(x, weight, bias)`, computed in int8. `weight` is (out, in), of any strides.

    `sharded` says that the weight is whole only while the layer runs, so no copy of it may be kept.
    With a `scale` and `in_features`, `weight` holds codes, and gradients flow only to `x` and `bias`.
    The quantizer then multiplies each channel of `x` by its `input_scale`, if there is one.
    """
    call = passes.Forward(config, in_features, autocast_dtype(x))
    if not is_exporting():
        return _output(x, weight, scale, bias, input_scale, call, sharded)
    rows, dtype = passes.checked_rows(x, weight, call), call.out_dtype or x.dtype
    group = call.config.rotation(rows.shape[1]) if isinstance(call.config.rotate, str) else 0
    out = torch.ops.precision_kit.linear(
        rows, weight, scale, bias, dtype, *recipe(call.config), input_scale, group
    )
    return passes.shaped_like(x, out)


def _output(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    input_scale: Tensor | None,
    call: passes.Forward,
    sharded: bool,
) -> Tensor:
    if inside_func_transform() or inside_forward_ad() or jit_tracing_state():
        refuse_unsupported_modes(x, weight, bias)
    backend = kernels.chosen_backend()
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        call = _with_codes_to_keep(call, x, weight, sharded)
        # Outside the autograd function: a view made inside one could not be changed in place.
        return passes.shaped_like(x, _Linear.apply(x, weight, scale, bias, input_scale, call, backend))
    return kernels.run(passes.output, (x, weight, scale, bias, input_scale), call, backend)[0]


def _exported_linear(
    config: Int8Config, input_scale: Tensor | None, x: Tensor, weight: Tensor, scale: Tensor | None,
    bias: Tensor | None, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    if onnx.is_exporting_to_onnx():
        return onnx.linear(x, weight, scale, bias, input_scale, config, dtype)
    call = passes.Forward(config, None if scale is None else x.shape[1], dtype)
    # The program does not say whether the weight is sharded, so it may be.
    return _output(x, weight, scale, bias, input_scale, call, sharded=True)


define_exported_op(
    "linear", "Tensor x, Tensor weight, Tensor? scale, Tensor? bias, ScalarType dtype", _exported_linear
)


def _with_codes_to_keep(call: passes.Forward, x: Tensor, weight: Tensor, sharded: bool) -> passes.Forward:
    """Decide which codes the forward pass makes for the backward pass. The results are the same either way.

    Codes by column cost little while the codes by row are being made, but they take memory until they are
    used. So they are kept only in place of a 16-bit copy that `nn.Linear` would keep under autocast.
    """
    config, dtype, compiling = call.config, call.out_dtype or x.dtype, torch.compiler.is_compiling()
    keep_weight = (
        x.requires_grad
        and weight.dtype == torch.float32 != dtype
        and not sharded
        and config.grad_input
        and config.weight_scale == "row"
        # Autocast keeps one copy of a weight however often it is used, and so do we. That makes this call
        # depend on earlier ones, which the recomputation of a checkpoint could not repeat.
        and (compiling or not (saved_tensors_are_hooked() or id(viewed_tensor(weight)) in _kept_weight_codes))
    )
    keep_input: Literal["rows", "columns"] | None = None
    if weight.requires_grad and config.grad_weight:
        # A 16-bit input may be kept by other layers anyway. Its codes must then fit in the half of
        # autocast's copy of the weight that the weight's own codes leave free.
        fits = keep_weight and not compiling and x.numel() < weight.numel()
        keep_input = "columns" if config.save_int8_input or x.dtype != dtype or fits else None
    elif weight.requires_grad and config.save_int8_input:
        keep_input = "rows"
    return passes.Forward(config, call.in_features, call.out_dtype, keep_input, keep_weight)


def _float_product(a: Tensor, b: Tensor, dtype: torch.dtype, result: torch.dtype) -> Tensor:
    """`a @ b` of operands rounded to `dtype`, as `result`, even if the backward pass runs under autocast."""
    a, b = a.to(dtype), b.to(dtype)
    # Most CPUs multiply half-precision matrices many times slower than fp32 ones.
    if dtype != torch.float32 and (result == torch.float32 or a.is_cpu):
        return kernels.mm_fp32(a, b).to(result)
    with torch.autocast(a.device.type, enabled=False) if autocast_dtype(a) else contextlib.nullcontext():
        return torch.mm(a, b).to(result)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scale: Tensor | None,
        bias: Tensor | None,
        input_scale: Tensor | None,
        call: passes.Forward,
        backend: str | None,
    ) -> Tensor:
        needs_input, needs_weight, _, needs_bias = ctx.needs_input_grad[:4]
        out, kept_x, x_scale, codes, codes_scale = kernels.run(
            passes.forward, (x, weight, scale, bias, input_scale), call, backend
        )
        if needs_weight and kept_x is None:
            kept_x = x if x.dtype == out.dtype else x.to(out.dtype)
        if codes is None:
            codes, codes_scale = (weight, scale) if needs_input else (None, None)
        elif not torch.compiler.is_compiling():
            _kept_weight_codes[id(viewed_tensor(weight))] = codes
        ctx.save_for_backward(kept_x, x_scale, codes, codes_scale, input_scale)
        transposed = weight.stride(0) < weight.stride(1)
        ctx.call = passes.Backward(call, x.shape, x.dtype, weight.dtype, transposed, needs_bias)
        ctx.backend = backend
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # `once_differentiable` would miss a gradient penalty whose incoming gradient is a constant.
        if torch.is_grad_enabled():
            raise RuntimeError(
                "int8 layers have no second derivative, so create_graph=True cannot pass through one. "
                "Leave this layer in float: convert_to_int8(model, exclude=...)."
            )
        call, backend = ctx.call, ctx.backend
        config = call.forward.config
        x, x_scale, weight, weight_scale, input_scale = ctx.saved_tensors  # None if no gradient needs it.

        int8_x = (x, x_scale) if config.grad_weight else (None, None)
        int8_weight = (weight, weight_scale) if config.grad_input else (None, None)
        grad_input, grad_weight, grad_bias = kernels.run(
            passes.backward, (grad, *int8_x, *int8_weight), call, backend
        )

        def as_floats(matrix: Tensor, scale: Tensor | None) -> Tensor:
            if scale is None:
                return matrix
            ops, length = kernels.RegisteredOps(backend), call.input_shape[-1]
            return ops.dequantize(matrix, scale, length, config.rotation(length), grad.dtype)

        if x is not None and grad_weight is None:
            x = passes.as_rows(as_floats(x, x_scale))
            if call.transposed:
                grad_weight = _float_product(x.t(), grad, grad.dtype, call.weight_dtype).t()
            else:
                grad_weight = _float_product(grad.t(), x, grad.dtype, call.weight_dtype)
        if weight is not None and grad_input is None:
            weight = as_floats(weight, weight_scale)
            grad_input = _float_product(grad, weight, grad.dtype, call.input_dtype).view(call.input_shape)
        if input_scale is not None and grad_input is not None:
            grad_input.mul_(input_scale)
        if call.needs_bias and grad_bias is None:
            grad_bias = grad.sum(0, dtype=torch.float32)
        return grad_input, grad_weight, None, grad_bias, None, None, None
