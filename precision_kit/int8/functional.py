"""A linear layer's forward and backward passes, built from the int8 ops."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from precision_kit import kernels
from precision_kit._torch_private import inside_func_transform
from precision_kit.int8.config import Int8Config


def int8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, config: Int8Config) -> Tensor:
    """`F.linear(x, weight, bias)` in int8. `weight` is (out, in), of any strides."""
    if weight.dim() != 2:
        raise ValueError(f"The weight has shape {tuple(weight.shape)}: it must be (out, in).")
    rows = _as_rows(x, weight.shape[1], weight.device)
    dtype = _autocast_dtype(x)
    if dtype is None and x.dtype != weight.dtype:
        raise TypeError(
            f"The input is {x.dtype} and the layer is {weight.dtype}: cast one of them, or use autocast."
        )
    return _run(x, rows, weight, None, bias, config, dtype or x.dtype)


def int8_linear_frozen(
    x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, in_features: int, config: Int8Config
) -> Tensor:
    """`int8_linear` for a weight that is quantized already. Gradients flow to `x` and `bias`."""
    rows = _as_rows(x, in_features, codes.device)
    return _run(x, rows, codes, scale, bias, config, _autocast_dtype(x) or x.dtype)


def _run(
    x: Tensor,
    rows: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    config: Int8Config,
    dtype: torch.dtype,
) -> Tensor:
    if kernels.is_exporting():
        recipe = (
            config.rotate,
            config.grad_input,
            config.grad_weight,
            config.weight_scale,
            config.save_int8_input,
        )
        out = torch.ops.precision_kit.linear(rows, weight, scale, bias, dtype, *recipe)
    else:
        out = _linear(rows, weight, scale, bias, config, dtype)
    # Outside the autograd functions: a view made inside one could not be changed in place.
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])


def _linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    config: Int8Config,
    dtype: torch.dtype,
) -> Tensor:
    """The layer on a matrix of rows. `weight` holds floats, or codes if it comes with a `scale`."""
    _refuse_transforms(x, weight, bias)
    backend = kernels.chosen_backend()
    if not _needs_grad(x, weight, bias):
        weight_codes = _quantize_weight(weight, config, backend) if scale is None else (weight, scale)
        return _product(x, weight_codes, bias, config, dtype, backend)
    if scale is None:
        return _Linear.apply(x, weight, bias, config, dtype, backend)
    return _FrozenLinear.apply(x, weight, scale, bias, config, dtype, backend)


def _exported_linear(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, dtype: torch.dtype, *recipe: Any
) -> Tensor:
    return _linear(x, weight, scale, bias, Int8Config(*recipe), dtype)


# torch.export keeps only the forward pass of an autograd function. It keeps this op whole, gradients and all.
_library = torch.library.Library("precision_kit", "FRAGMENT")
_library.define(
    "linear(Tensor x, Tensor weight, Tensor? scale, Tensor? bias, ScalarType dtype, bool rotate, "
    "bool grad_input, bool grad_weight, str weight_scale, bool save_int8_input) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("linear", _exported_linear, "CompositeImplicitAutograd")


def _as_rows(x: Tensor, in_features: int, device: torch.device) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"The input is a {type(x).__name__}: an int8 layer takes a tensor.")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError("The input is a nested or sparse tensor: an int8 layer takes a dense one.")
    if x.dtype not in kernels.FLOAT_DTYPES:
        raise TypeError(f"The input is {x.dtype}: an int8 layer takes float32, float16 or bfloat16.")
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise ValueError(f"The input has shape {tuple(x.shape)}: its last size must be {in_features}.")
    if x.device != device:
        raise ValueError(f"The input is on {x.device} and the layer on {device}: move one of them.")
    return x.unsqueeze(0) if x.dim() == 1 else x.flatten(0, -2)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def _needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _refuse_transforms(*tensors: Tensor | None) -> None:
    """Neither a tangent nor a batched tensor shows in `requires_grad`, so its derivative would be lost."""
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


def _quantize_weight(weight: Tensor, config: Int8Config, backend: str | None) -> tuple[Tensor, Tensor]:
    return kernels.quantize(weight, config.rotate, config.weight_scale == "tensor", backend)


def _product(
    x: Tensor,
    other: tuple[Tensor, Tensor],
    bias: Tensor | None,
    config: Int8Config,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    """`x @ other.T + bias`, where `other` is codes and scales."""
    return kernels.matmul(*kernels.quantize(x, config.rotate, False, backend), *other, bias, dtype, backend)


def _float_product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b` in `dtype`, even if the backward pass was called under autocast."""
    a, b = a.to(dtype), b.to(dtype)
    if a.is_cpu:  # Most CPUs multiply half-precision matrices many times slower than fp32 ones.
        a, b = a.float(), b.float()
    with torch.autocast(a.device.type, enabled=False) if _autocast_dtype(a) else contextlib.nullcontext():
        return torch.mm(a, b).to(dtype)


def _refuse_double_backward() -> None:
    # `once_differentiable` would miss a gradient penalty whose incoming gradient is a constant.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "int8 layers have no second derivative, so create_graph=True cannot pass through one. "
            "Leave this layer in float: convert_to_int8(model, exclude=...)."
        )


def _grad_input(ctx: Any, grad: Tensor, weight: Tensor, grad_codes: tuple[Tensor, Tensor] | None) -> Tensor:
    config, backend = ctx.config, ctx.backend
    if not config.grad_input:
        return _float_product(grad, weight, grad.dtype)
    grad_codes = grad_codes or kernels.quantize(grad, config.rotate, False, backend)
    weight_codes = _quantize_weight(weight.t(), config, backend)
    return kernels.matmul(*grad_codes, *weight_codes, None, ctx.input_dtype, backend)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        config: Int8Config,
        dtype: torch.dtype,
        backend: str | None,
    ) -> Tensor:
        needs_input, needs_weight = ctx.needs_input_grad[:2]
        x_codes = kernels.quantize(x, config.rotate, False, backend)
        out = kernels.matmul(*x_codes, *_quantize_weight(weight, config, backend), bias, dtype, backend)

        kept: tuple[Tensor | None, Tensor | None]  # The input and no scale, or its codes and their scale.
        if not needs_weight:
            kept = None, None
        elif config.grad_weight and (config.save_int8_input or x.dtype != dtype):
            kept = kernels.quantize(x.t(), config.rotate, False, backend)  # As the backward pass would.
        elif config.save_int8_input:
            kept = x_codes
        else:
            kept = x.to(dtype), None
        ctx.save_for_backward(weight if needs_input else None, *kept)
        ctx.config, ctx.backend, ctx.input_dtype = config, backend, x.dtype
        ctx.weight_dtype, ctx.in_features = weight.dtype, weight.shape[1]
        ctx.transposed = weight.stride(0) < weight.stride(1)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_double_backward()
        config, backend = ctx.config, ctx.backend
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        weight, x, x_scale = ctx.saved_tensors
        grad_input = grad_weight = grad_bias = by_row = None

        # A transposed weight gets a transposed gradient, which autograd then keeps without a copy.
        if needs_weight and config.grad_weight:
            if needs_input and config.grad_input:
                both = kernels.quantize_both(grad, config.rotate, backend)
                by_row, by_column, grad_bias = both[:2], both[2:4], both[4]
            else:
                by_column = kernels.quantize(grad.t(), config.rotate, False, backend)
            x_codes = (
                kernels.quantize(x.t(), config.rotate, False, backend) if x_scale is None else (x, x_scale)
            )
            if ctx.transposed:
                grad_weight = kernels.matmul(*x_codes, *by_column, None, ctx.weight_dtype, backend).t()
            else:
                grad_weight = kernels.matmul(*by_column, *x_codes, None, ctx.weight_dtype, backend)
        elif needs_weight:
            if x_scale is not None:
                x = kernels.dequantize(x, x_scale, ctx.in_features, config.rotate, grad.dtype, backend)
            if ctx.transposed:
                grad_weight = _float_product(x.t(), grad, grad.dtype).t()
            else:
                grad_weight = _float_product(grad.t(), x, grad.dtype)

        if needs_input:
            grad_input = _grad_input(ctx, grad, weight, by_row)
        if needs_bias and grad_bias is None:
            grad_bias = grad.sum(0, dtype=torch.float32)
        return grad_input, grad_weight, grad_bias if needs_bias else None, None, None, None


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        codes: Tensor,
        scale: Tensor,
        bias: Tensor | None,
        config: Int8Config,
        dtype: torch.dtype,
        backend: str | None,
    ) -> Tensor:
        ctx.save_for_backward(codes, scale)
        ctx.config, ctx.backend, ctx.input_dtype, ctx.in_features = config, backend, x.dtype, x.shape[1]
        return _product(x, (codes, scale), bias, config, dtype, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_double_backward()
        grad_input = grad_bias = None
        if ctx.needs_input_grad[0]:
            codes, scale = ctx.saved_tensors
            weight = kernels.dequantize(
                codes, scale, ctx.in_features, ctx.config.rotate, grad.dtype, ctx.backend
            )
            grad_input = _grad_input(ctx, grad, weight, None)
        if ctx.needs_input_grad[3]:
            grad_bias = grad.sum(0, dtype=torch.float32)
        return grad_input, None, None, grad_bias, None, None, None
