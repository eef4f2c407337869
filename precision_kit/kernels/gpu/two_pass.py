# mypy: allow-untyped-defs, allow-incomplete-defs
"""Quantizing in two reads: one finds the scales, one writes the codes.

This serves transposed input, rows too long for the chip, one scale per tensor, and a gradient that
is needed both by row and by column. A program takes 64 rows and walks along `span` blocks of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from precision_kit.kernels.arithmetic import BLOCK, cdiv, padded
from precision_kit.kernels.gpu.language import (
    absmax_bits,
    device_function,
    multiply,
    rotation_for,
    scale_and_inverse,
    to_codes,
    widen,
)


@device_function
def _share(rows, length, span):
    """This program's rows, the number of its span, and the columns where that starts and stops."""
    row_tiles = tl.cdiv(rows, 64)
    row = (tl.program_id(0) % row_tiles).to(tl.int64) * 64 + tl.arange(0, 64)
    part = (tl.program_id(0) // row_tiles).to(tl.int64)
    start = part * span * 64
    return row, part, start, tl.cdiv(tl.minimum(length - start, span * 64), 64).to(tl.int32)


@device_function
def _load(x, row, column, rows, length, row_stride, column_stride):
    inside = (row < rows)[:, None] & (column < length)[None, :]
    return tl.load(x + row[:, None] * row_stride + column[None, :] * column_stride, mask=inside, other=0.0)


@triton.jit(do_not_specialize=["span", "rotate", "per_row"])
def absmax_kernel(
    x, absmax, sums, rows, length, row_stride, column_stride, span, rotate, per_row, BOTH: tl.constexpr
):
    """`absmax` starts as zeros. It holds the rows', and with BOTH the columns' after them."""
    row, part, start, steps = _share(rows, length, span)
    matrix = rotation_for(rotate, x.dtype.element_ty)
    largest = tl.zeros((64,), tl.int32)
    total = tl.zeros((64,), tl.float32)
    for step in range(steps):
        column = start + step * 64 + tl.arange(0, 64)
        tile = _load(x, row, column, rows, length, row_stride, column_stride)
        largest = tl.maximum(largest, absmax_bits(multiply(tile, matrix)))
        if BOTH:
            total += tl.sum(widen(tile), axis=1)
            across = absmax_bits(multiply(tl.trans(tile), matrix))
            tl.atomic_max(absmax + rows + column, across, mask=column < length, sem="relaxed")
    if per_row != 0:
        tl.atomic_max(absmax + row, largest, mask=row < rows, sem="relaxed")
    else:
        tl.atomic_max(absmax, tl.max(largest, axis=0), sem="relaxed")
    if BOTH:
        tl.store(sums + part * rows + row, total, mask=row < rows)


@triton.jit(do_not_specialize=["span", "rotate", "per_row"])
def codes_kernel(
    x, absmax, codes, scale, column_codes, column_scale, rows, length, row_stride, column_stride,
    span, rotate, per_row, BOTH: tl.constexpr,
):  # fmt: skip
    row, part, start, steps = _share(rows, length, span)
    matrix = rotation_for(rotate, x.dtype.element_ty)
    row_scale, inverse = scale_and_inverse(tl.load(absmax + row * per_row, mask=row < rows, other=0))
    tl.store(scale + row, row_scale, mask=(row < rows) & (part == 0))
    codes += row[:, None] * tl.cdiv(length, 64) * 64
    for step in range(steps):
        column = start + step * 64 + tl.arange(0, 64)
        tile = _load(x, row, column, rows, length, row_stride, column_stride)
        tl.store(
            codes + column[None, :], to_codes(multiply(tile, matrix), inverse), mask=(row < rows)[:, None]
        )
        if BOTH:
            live = column < length
            across, across_inverse = scale_and_inverse(tl.load(absmax + rows + column, mask=live, other=0))
            tl.store(column_scale + column, across, mask=live & (tl.program_id(0) % tl.cdiv(rows, 64) == 0))
            target = column_codes + column[:, None] * tl.cdiv(rows, 64) * 64 + row[None, :]
            tl.store(target, to_codes(multiply(tl.trans(tile), matrix), across_inverse), mask=live[:, None])


def _empty_codes(x: Tensor, rows: int, length: int) -> tuple[Tensor, Tensor]:
    return x.new_empty((rows, padded(length)), dtype=torch.int8), x.new_empty((rows,), dtype=torch.float32)


def _run(x: Tensor, rotate: bool, per_tensor: bool, both: bool) -> tuple[Tensor, ...]:
    rows, length = x.shape
    row_tiles, blocks = cdiv(rows, BLOCK), cdiv(length, BLOCK)
    span = min(max(row_tiles * blocks // 4096, 4), 16)  # Long enough to pipeline, short enough to fill a GPU.
    parts = cdiv(blocks, span)
    absmax = x.new_zeros((rows + length if both else rows,), dtype=torch.int32)
    sums = x.new_empty((parts, rows), dtype=torch.float32) if both else None
    by_row = _empty_codes(x, rows, length)
    by_column = _empty_codes(x, length, rows) if both else (None, None)
    grid = (row_tiles * parts,)
    shared = rows, length, *x.stride(), span, int(rotate), int(not per_tensor), both
    options = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": False}
    absmax_kernel[grid](x, absmax, sums, *shared, **options)
    codes_kernel[grid](x, absmax, *by_row, *by_column, *shared, **options)
    return by_row if sums is None else (*by_column, *by_row, sums.sum(0))


def quantize(x: Tensor, rotate: bool, per_tensor: bool) -> tuple[Tensor, ...]:
    """The codes and scales of `x`, of any strides."""
    return _run(x, rotate, per_tensor, False)


def quantize_both(x: Tensor, rotate: bool) -> tuple[Tensor, ...]:
    """The codes and scales of `x` and of `x.T`, and `x.sum(0)`."""
    return _run(x.t(), rotate, False, True)  # Walk down the columns, so that their sums stay in registers.
