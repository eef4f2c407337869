"""The int8 work of a linear layer's forward and backward passes, as computations for `kernels.run`.

Each looks only at shapes and dtypes, and makes its results with the ops alone, so a plan can replay it.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from precision_kit import kernels
from precision_kit._tensors import is_dtensor
from precision_kit.int8.config import Int8Config
from precision_kit.kernels import Ops

# A weight is floats with no scale, or codes with their scales. So is an input kept for the backward pass.
Results = tuple[Tensor | None, ...]


class Forward(NamedTuple):
    """All that decides a forward pass, beside its tensors."""

    config: Int8Config
    in_features: int | None  # Codes do not say it, because they are padded. None for a float weight.
    out_dtype: torch.dtype | None  # None if it is the input's, which must then be the weight's too.
    keep_input_codes: Literal["rows", "columns"] | None = None
    keep_weight_codes: bool = False  # The codes of the weight's columns, which the input's gradient needs.


class Backward(NamedTuple):
    """All that decides a backward pass, beside its tensors."""

    forward: Forward
    input_shape: torch.Size
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    transposed: bool  # Whether the weight is stored as (in, out).
    needs_bias: bool


def checked_rows(x: Tensor, weight: Tensor, call: Forward) -> Tensor:
    """Return `x` as a matrix with a row for each token, or raise if the layer cannot take it."""
    if weight.dim() != 2:
        raise ValueError(f"The weight has shape {tuple(weight.shape)}: it must be (out, in).")
    in_features = weight.shape[1] if call.in_features is None else call.in_features
    if x.is_nested or x.layout != torch.strided:
        raise TypeError("The input is a nested or sparse tensor: an int8 layer takes a dense one.")
    if is_dtensor(x):
        raise TypeError(
            "The input is a DTensor, and this int8 layer is not sharded. Tensor parallelism takes training "
            "layers: call parallelize_module on a model that has not been converted for inference."
        )
    if x.dtype not in kernels.FLOAT_DTYPES:
        raise TypeError(f"The input is {x.dtype}: an int8 layer takes float32, float16 or bfloat16.")
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise ValueError(f"The input has shape {tuple(x.shape)}: its last size must be {in_features}.")
    if x.device != weight.device:
        raise ValueError(f"The input is on {x.device} and the layer on {weight.device}: move one of them.")
    if call.in_features is None and call.out_dtype is None and x.dtype != weight.dtype:
        raise TypeError(
            f"The input is {x.dtype} and the layer is {weight.dtype}: cast one of them, or use autocast."
        )
    return as_rows(x)


def as_rows(x: Tensor) -> Tensor:
    """Return `x` as a matrix with a row for each token."""
    return x.unsqueeze(0) if x.dim() == 1 else x.flatten(0, -2)


def shaped_like(x: Tensor, rows: Tensor) -> Tensor:
    """Undo `as_rows(x)` on a matrix that has a row for each token of `x`."""
    return rows if x.dim() == 2 else rows.view(*x.shape[:-1], rows.shape[1])


def output(ops: Ops, x: Tensor, *arguments: Any) -> Results:
    """`forward` where no backward pass follows. A plan allocates this result in its final shape."""
    return (shaped_like(x, forward(ops, x, *arguments)[0]),)  # type: ignore[arg-type]


def forward(
    ops: Ops,
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    input_scale: Tensor | None,
    call: Forward,
) -> Results:
    """Return the (tokens, out) output, then the codes and scales to keep of the input and of the weight."""
    rows = checked_rows(x, weight, call)
    rotate = call.config.rotation(rows.shape[1])
    kept_input: Results = None, None
    kept_weight: Results = None, None
    dtype = call.out_dtype or x.dtype
    if scale is not None:  # The weight has no gradient, so nothing is kept.
        return (
            ops.quantize_matmul(rows, rotate, input_scale, weight, scale, bias, dtype),
            *kept_input,
            *kept_weight,
        )

    if call.keep_input_codes == "columns":
        both = ops.quantize_both(rows, rotate, False)
        x_codes, kept_input = both[:2], both[2:4]
    else:
        x_codes = ops.quantize(rows, rotate, False, input_scale)
        kept_input = x_codes if call.keep_input_codes == "rows" else kept_input

    if call.keep_weight_codes:
        both = ops.quantize_both(weight, rotate, False)
        weight_codes, kept_weight = both[:2], both[2:4]
    else:
        weight_codes = ops.quantize(weight, rotate, call.config.weight_scale == "tensor")
    return ops.matmul(*x_codes, *weight_codes, bias, dtype), *kept_input, *kept_weight


def backward(
    ops: Ops,
    grad: Tensor,
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    call: Backward,
) -> Results:
    """Return the gradients of the input, the weight and the bias. Any that no int8 op makes is None.

    `x` and `weight` are as the forward pass kept them, and None if no int8 product needs them.
    """
    config = call.forward.config
    rotate, per_tensor = bool(config.rotate), config.weight_scale == "tensor"
    grad_input = grad_weight = grad_bias = by_row = None

    if x is not None:
        if weight is None:
            by_column = ops.quantize(grad.t(), rotate, False)
        else:
            both = ops.quantize_both(grad, rotate, call.needs_bias)
            by_row, by_column, grad_bias = both[:2], both[2:4], both[4]
        x_codes = ops.quantize(as_rows(x).t(), rotate, False) if x_scale is None else (x, x_scale)
        if call.transposed:  # A gradient laid out like the weight is one that autograd keeps without a copy.
            grad_weight = ops.matmul(*x_codes, *by_column, None, call.weight_dtype).t()
        else:
            grad_weight = ops.matmul(*by_column, *x_codes, None, call.weight_dtype)

    if weight is not None:
        by_row = by_row or ops.quantize(grad, rotate, False)
        if weight_scale is None:
            columns = ops.quantize(weight.t(), rotate, per_tensor)
        elif call.forward.keep_weight_codes:
            columns = weight, weight_scale
        else:
            length = call.input_shape[-1]
            options = length, config.rotation(length), per_tensor, grad.dtype
            columns = ops.transpose_codes(weight, weight_scale, *options)
        grad_input = ops.matmul(*by_row, *columns, None, call.input_dtype).view(call.input_shape)
    return grad_input, grad_weight, grad_bias
