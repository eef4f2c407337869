"""The ops on groups of rows, which stacked experts use, registered as those of `ops.py` are.

The values in `ends` and in an `index` are not checked, because that would wait for the GPU. Ends must not
fall. Whatever the values are, no kernel touches memory outside its tensors.
"""

from typing import Any

import torch
from torch import Tensor

from precision_kit.kernels.arithmetic import FLOAT_DTYPES, MAX_INT32_TERMS, padded
from precision_kit.kernels.ops import _check_dequantize, _check_matmul, _check_values, _define
from precision_kit.kernels.selection import backend_for


def _group_size(rows: int, groups: int) -> int:
    if groups < 1 or rows % groups:
        raise ValueError(
            f"{rows} rows are not {groups} matrices of one size: pass one matrix for each group."
        )
    return rows // groups


def _check_ends(ends: Tensor, *operands: Tensor) -> None:
    if ends.dtype != torch.int32 or ends.dim() != 1:
        raise TypeError(f"ends is {ends.dtype} of shape {tuple(ends.shape)}: it must be an int32 vector.")
    for operand in operands:
        if operand.device != ends.device:
            raise ValueError(
                f"ends is on {ends.device} and an operand on {operand.device}: move one of them."
            )


def _check_floats(a: Tensor, b: Tensor, dtype: torch.dtype, same: bool) -> None:
    if not {a.dtype, b.dtype, dtype} <= set(FLOAT_DTYPES) or (same and a.dtype != b.dtype):
        raise TypeError(
            f"Cannot multiply {a.dtype} by {b.dtype} into {dtype}: each must be float32, float16 or "
            "bfloat16, and a float product's operands must agree."
        )


def _quantize_columns_fake(
    x: Tensor, scale: Tensor | None, groups: int, length: int, rotate: bool, per_tensor: bool,
    dtype: torch.dtype, backend: str | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    width = _columns_width(x, scale, groups, length, dtype)
    return x.new_zeros(groups * length, width, dtype=torch.int8), x.new_zeros(
        groups * length, dtype=torch.float32
    )


def _quantize_columns(
    x: Tensor, scale: Tensor | None, groups: int, length: int, rotate: bool, per_tensor: bool,
    dtype: torch.dtype, backend: str | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    _columns_width(x, scale, groups, length, dtype)
    run = backend_for(x.device, backend).quantize_columns if x.numel() else _quantize_columns_fake
    return run(x, scale, groups, length, rotate, per_tensor, dtype)


def _columns_width(x: Tensor, scale: Tensor | None, groups: int, length: int, dtype: torch.dtype) -> int:
    """Check the arguments of `quantize_columns`, and return the width of its codes."""
    if scale is not None:
        _check_dequantize(x, scale, length, dtype)
    else:
        _check_values(x)
        if x.shape[1] != length:
            raise ValueError(f"length is {length}, but the rows have {x.shape[1]} values.")
    return padded(_group_size(x.shape[0], groups))


# Each of the next four checks the arguments of a product, and returns the shape of its result.


def _matmul_shape(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, ends: Tensor,
    out_dtype: torch.dtype,
) -> tuple[int, ...]:  # fmt: skip
    _check_matmul(a, a_scale, b, b_scale, bias, out_dtype)
    _check_ends(ends, a)
    if not 0 < a.shape[1] <= MAX_INT32_TERMS:
        raise ValueError(
            f"A grouped product sums 1 to {MAX_INT32_TERMS} terms, not {a.shape[1]}: "
            "leave these experts in float."
        )
    return a.shape[0], _group_size(b.shape[0], ends.shape[0])


def _gathered_shape(a: Tensor, a_scale: Tensor, index: Tensor, *others: Any) -> tuple[int, ...]:
    if index.dtype != torch.int64 or index.dim() != 1 or index.device != a.device:
        raise TypeError(
            f"index is {index.dtype} of shape {tuple(index.shape)} on {index.device}: it must be an int64 "
            f"vector on {a.device}."
        )
    return index.shape[0], _matmul_shape(a, a_scale, *others)[1]


def _float_matmul_shape(a: Tensor, b: Tensor, ends: Tensor, out_dtype: torch.dtype) -> tuple[int, ...]:
    _check_floats(a, b, out_dtype, same=True)
    _check_ends(ends, a, b)
    if a.dim() != 2 or b.dim() != 3 or b.shape[:2] != (ends.shape[0], a.shape[1]):
        raise ValueError(
            f"Cannot multiply {tuple(a.shape)} by {tuple(b.shape)} in {ends.shape[0]} groups: "
            "they must be (rows, k) and (groups, k, n)."
        )
    return a.shape[0], b.shape[2]


def _outer_shape(
    a: Tensor, b: Tensor, ends: Tensor, int8: bool, rotate: bool, out_dtype: torch.dtype
) -> tuple[int, ...]:
    _check_floats(a, b, out_dtype, same=not int8)
    _check_ends(ends, a, b)
    if a.dim() != 2 or b.dim() != 2 or a.shape[0] != b.shape[0]:
        raise ValueError(f"{tuple(a.shape)} and {tuple(b.shape)} must be matrices with equally many rows.")
    return ends.shape[0], a.shape[1], b.shape[1]


def _grouped_matmul_fake(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, ends: Tensor,
    out_dtype: torch.dtype, backend: str | None = None,
) -> Tensor:  # fmt: skip
    return a.new_empty(_matmul_shape(a, a_scale, b, b_scale, bias, ends, out_dtype), dtype=out_dtype)


def _grouped_matmul(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, ends: Tensor,
    out_dtype: torch.dtype, backend: str | None = None,
) -> Tensor:  # fmt: skip
    shape = _matmul_shape(a, a_scale, b, b_scale, bias, ends, out_dtype)
    if 0 in shape or not a.numel():
        return a.new_zeros(shape, dtype=out_dtype)
    return backend_for(a.device, backend).grouped_matmul(a, a_scale, b, b_scale, bias, ends, out_dtype)


def _gathered_matmul_fake(
    a: Tensor, a_scale: Tensor, index: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, ends: Tensor,
    out_dtype: torch.dtype, backend: str | None = None,
) -> Tensor:  # fmt: skip
    return a.new_empty(_gathered_shape(a, a_scale, index, b, b_scale, bias, ends, out_dtype), dtype=out_dtype)


def _gathered_matmul(
    a: Tensor, a_scale: Tensor, index: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, ends: Tensor,
    out_dtype: torch.dtype, backend: str | None = None,
) -> Tensor:  # fmt: skip
    arguments = a, a_scale, index, b, b_scale, bias, ends, out_dtype
    shape = _gathered_shape(*arguments)
    if 0 in shape or not a.numel():
        return a.new_zeros(shape, dtype=out_dtype)
    return backend_for(a.device, backend).gathered_matmul(*arguments)


def _grouped_float_matmul_fake(
    a: Tensor, b: Tensor, ends: Tensor, out_dtype: torch.dtype, backend: str | None = None
) -> Tensor:
    return a.new_empty(_float_matmul_shape(a, b, ends, out_dtype), dtype=out_dtype)


def _grouped_float_matmul(
    a: Tensor, b: Tensor, ends: Tensor, out_dtype: torch.dtype, backend: str | None = None
) -> Tensor:
    shape = _float_matmul_shape(a, b, ends, out_dtype)
    if 0 in shape or not a.numel():
        return a.new_zeros(shape, dtype=out_dtype)
    return backend_for(a.device, backend).grouped_float_matmul(a, b, ends, out_dtype)


def _grouped_outer_fake(
    a: Tensor, b: Tensor, ends: Tensor, int8: bool, rotate: bool, out_dtype: torch.dtype,
    backend: str | None = None,
) -> Tensor:  # fmt: skip
    return a.new_empty(_outer_shape(a, b, ends, int8, rotate, out_dtype), dtype=out_dtype)


def _grouped_outer(
    a: Tensor, b: Tensor, ends: Tensor, int8: bool, rotate: bool, out_dtype: torch.dtype,
    backend: str | None = None,
) -> Tensor:  # fmt: skip
    shape = _outer_shape(a, b, ends, int8, rotate, out_dtype)
    if 0 in shape or not a.numel():
        return a.new_zeros(shape, dtype=out_dtype)
    return backend_for(a.device, backend).grouped_outer(a, b, ends, int8, rotate, out_dtype)


quantize_columns = _define("quantize_columns", _quantize_columns, _quantize_columns_fake)
grouped_matmul = _define("grouped_matmul", _grouped_matmul, _grouped_matmul_fake)
gathered_matmul = _define("gathered_matmul", _gathered_matmul, _gathered_matmul_fake)
grouped_float_matmul = _define("grouped_float_matmul", _grouped_float_matmul, _grouped_float_matmul_fake)
grouped_outer = _define("grouped_outer", _grouped_outer, _grouped_outer_fake)
