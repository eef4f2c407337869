"""A linear layer in int8 as a differentiable function, with what it keeps for backward, and its export."""

from __future__ import annotations  # torch 2.9 cannot compile a nested function's `Tensor | None`.

import contextlib
import weakref
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

from precision_kit import kernels
from precision_kit._torch_private import (
    inside_forward_ad,
    inside_func_transform,
    is_exporting,
    jit_tracing_state,
    saved_tensors_are_hooked,
    viewed_tensor,
)
from precision_kit.int8 import onnx, passes
from precision_kit.int8.config import Int8Config

# By a weight's id, the codes of it that some graph is holding for its backward pass. Nothing reads them here.
_kept_weight_codes: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def int8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    config: Int8Config,
    sharded: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `F.linear(x, weight, bias)`, computed in int8. `weight` is (out, in), of any strides.

    `sharded` says that the weight is whole only while the layer runs, so no copy of it may be kept.
    A `dtype` is the result's outside autocast. With one, the weight need not have the input's dtype.
    """
    return _linear(
        x, weight, None, bias, None, passes.Forward(config, None, _autocast_dtype(x) or dtype), sharded
    )


def int8_linear_prequantized(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    in_features: int,
    config: Int8Config,
    input_scale: Tensor | None = None,
) -> Tensor:
    """`int8_linear` for a weight that is quantized already. Gradients flow to `x` and `bias`.

    The quantizer multiplies each channel of `x` by its `input_scale`, if there is one.
    """
    return _linear(
        x, codes, scale, bias, input_scale, passes.Forward(config, in_features, _autocast_dtype(x)), False
    )


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    if not isinstance(x, Tensor):
        raise TypeError(f"The input is a {type(x).__name__}: an int8 layer takes a tensor.")
    kind = "cuda" if x.is_cuda else x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def _linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    input_scale: Tensor | None,
    call: passes.Forward,
    sharded: bool,
) -> Tensor:
    """The layer on an input of any shape. `weight` holds floats, or codes if it comes with a `scale`."""
    if is_exporting():
        config = call.config
        recipe = config.grad_input, config.grad_weight, config.weight_scale, config.save_int8_input
        rows, dtype = passes.checked_rows(x, weight, call), call.autocast or x.dtype
        out = torch.ops.precision_kit.linear(
            rows, weight, scale, bias, dtype, config.rotate, *recipe, input_scale
        )
    else:
        out = _output_rows(x, weight, scale, bias, input_scale, call, sharded)
    # Outside the autograd function: a view made inside one could not be changed in place.
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])


def _output_rows(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    input_scale: Tensor | None,
    call: passes.Forward,
    sharded: bool,
) -> Tensor:
    if inside_func_transform() or inside_forward_ad():
        _refuse_transforms(x, weight, bias)
    if jit_tracing_state():
        onnx.refuse_torchscript_exporter()
    backend = kernels.chosen_backend()
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _Linear.apply(
            x, weight, scale, bias, input_scale, _with_codes_to_keep(call, x, weight, sharded), backend
        )
    return kernels.run(passes.forward, (x, weight, scale, bias, input_scale), call, backend)[0]


def _exported_linear(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, dtype: torch.dtype, *recipe: Any
) -> Tensor:
    config, input_scale = Int8Config(*recipe[:5]), recipe[5] if recipe[5:] else None
    if onnx.is_exporting_to_onnx():
        return onnx.linear(x, weight, scale, bias, input_scale, config, dtype)
    call = passes.Forward(config, None if scale is None else x.shape[1], dtype)
    # The program does not say whether the weight is sharded, so it may be.
    return _output_rows(x, weight, scale, bias, input_scale, call, sharded=True)


# torch.export keeps only the forward pass of an autograd function. It keeps this op whole, gradients and all.
_library = torch.library.Library("precision_kit", "FRAGMENT")
_library.define(
    "linear(Tensor x, Tensor weight, Tensor? scale, Tensor? bias, ScalarType dtype, bool rotate, "
    "bool grad_input, bool grad_weight, str weight_scale, bool save_int8_input, Tensor? input_scale=None) "
    "-> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("linear", _exported_linear, "CompositeImplicitAutograd")


def _refuse_transforms(*tensors: Tensor | None) -> None:
    """Raise under `torch.func` or forward-mode autograd, where the derivative would silently be lost."""
    if inside_func_transform() and torch.is_grad_enabled():
        raise RuntimeError(
            "int8 layers have no derivatives under torch.func. For vmap alone, use torch.no_grad(). "
            "Otherwise call convert_to_float(model) first."
        )
    for tensor in tensors:
        if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
            raise RuntimeError(
                "int8 layers have no forward-mode derivative: call convert_to_float(model) first."
            )


def _with_codes_to_keep(call: passes.Forward, x: Tensor, weight: Tensor, sharded: bool) -> passes.Forward:
    """Decide which codes the forward pass makes for the backward pass. The results are the same either way.

    Codes by column cost little while the codes by row are being made, but they take memory until they are
    used. So they are kept only in place of a 16-bit copy that `nn.Linear` would keep under autocast.
    """
    config, dtype, compiling = call.config, call.autocast or x.dtype, torch.compiler.is_compiling()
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
    return passes.Forward(config, call.in_features, call.autocast, keep_input, keep_weight)


def _float_product(a: Tensor, b: Tensor, dtype: torch.dtype, result: torch.dtype) -> Tensor:
    """`a @ b` of operands rounded to `dtype`, as `result`, even if the backward pass runs under autocast."""
    a, b = a.to(dtype), b.to(dtype)
    # Most CPUs multiply half-precision matrices many times slower than fp32 ones.
    if dtype != torch.float32 and (result == torch.float32 or a.is_cpu):
        return kernels.mm_fp32(a, b).to(result)
    with torch.autocast(a.device.type, enabled=False) if _autocast_dtype(a) else contextlib.nullcontext():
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
            return kernels.dequantize(matrix, scale, call.input_shape[-1], config.rotate, grad.dtype, backend)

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
