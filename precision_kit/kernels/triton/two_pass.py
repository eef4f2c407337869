# mypy: allow-untyped-defs, allow-incomplete-defs
"""Quantizing in two reads: one finds the scales, and one writes the codes.

This serves transposed input, rows too long for the chip, one scale per tensor, and the dual quantizer,
which makes a matrix's codes by row and by column from the same two reads. The input may be codes itself.
A program takes 64 rows, and walks along `span` blocks of 64 columns.

ALONG and DOWN are ConvRot's group in those directions of a tile, or 0. For a group of 256 a program also
reads the three other blocks, which its neighbours keep in the cache. With 2 WALKS, a program makes
one direction at a time, and finds its tiles in the cache for the second.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from precision_kit.kernels.arithmetic import BLOCK, Rotation, cdiv, group_of, padded, scaled_dtype
from precision_kit.kernels.protocol import Codes, CodesBothWays
from precision_kit.kernels.triton.common import (
    absmax_bits,
    device_function,
    multiply_parts,
    narrow,
    rotation_of_rows,
    rounded_product,
    scale_and_inverse,
    split,
    to_codes,
    widen,
)
from precision_kit.kernels.triton.launcher import Launcher

_TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@device_function
def _program_range(program, rows, length, span):
    """A program's rows, the number of its span, the column where that starts, and how many blocks it has."""
    row_tiles = tl.cdiv(rows, 64)
    row = (program % row_tiles).to(tl.int64) * 64 + tl.arange(0, 64)
    part = (program // row_tiles).to(tl.int64)
    start = part * span * 64
    return row, part, start, tl.cdiv(tl.minimum(length - start, span * 64), 64).to(tl.int32)


@device_function
def _beside(index, blocks):
    """The 64 positions of the block whose number differs from that of `index` in the bits of `blocks`."""
    start = tl.multiple_of((tl.min(index, axis=0) // 64 ^ blocks) * 64, 64)
    return start + tl.arange(0, 64)


@device_function
def _load(source, row, column, undo, DTYPE: tl.constexpr, GROUP: tl.constexpr):
    """A 64 x 64 tile of values, each column times its `x_scale`. `undo` rotates columns of codes back."""
    x, x_scale, rows, length, row_stride, column_stride = source
    at, live = x + row[:, None] * row_stride + column[None, :] * column_stride, column < length
    if x_scale is None:
        tile = tl.load(at, mask=(row < rows)[:, None] & live[None, :], other=0.0)
    elif x.dtype.element_ty != tl.int8:
        values = widen(tl.load(at, mask=(row < rows)[:, None] & live[None, :], other=0.0))
        tile = narrow(
            rounded_product(values, tl.load(x_scale + column, mask=live, other=0.0)[None, :]), DTYPE
        )
    else:  # The padding is read too, because the rotation has spread values into it.
        codes = tl.load(at, mask=live[None, :], other=0)
        if GROUP == 256:  # Halves of sums of four codes, which fp16 holds exactly.
            codes = codes.to(tl.float16) * 0.5
            for blocks in range(1, 4):
                beside = x + _beside(row, blocks)[:, None] * row_stride + column[None, :] * column_stride
                other = tl.load(beside, mask=live[None, :], other=0).to(tl.float16)
                codes += other * tl.where(blocks == 3, -0.5, 0.5).to(tl.float16)
        values = tl.dot(undo, codes.to(tl.float16))
        values *= tl.load(x_scale + column, mask=live, other=0.0)[None, :]
        tile = narrow(values, DTYPE)
    return tile


@device_function
def _rotated(
    tile, parts, source, row, column, matrix, DTYPE: tl.constexpr, GROUP: tl.constexpr, DOWN: tl.constexpr
):
    """The rotated rows of `tile`, or with DOWN its rotated columns as rows."""
    if GROUP == 256:
        total = widen(tile) * 0.5
        for blocks in range(1, 4):  # Unrolled, the four tiles' addresses would spill.
            if DOWN:
                other = _load(source, _beside(row, blocks), column, None, DTYPE, 0)
            else:
                other = _load(source, row, _beside(column, blocks), None, DTYPE, 0)
            total += widen(other) * tl.where(blocks == 3, -0.5, 0.5)
        parts = split(total)
    return multiply_parts(parts, matrix, DOWN)


@device_function
def _matrices(rotate, DTYPE: tl.constexpr, ALONG: tl.constexpr, DOWN: tl.constexpr):
    """The rotations along a tile and down it, and the one that undoes that of codes."""
    along = rotation_of_rows(rotate, tl.bfloat16 if ALONG == 256 else DTYPE, ALONG)
    down = along if DOWN == ALONG else rotation_of_rows(rotate, tl.bfloat16 if DOWN == 256 else DTYPE, DOWN)
    return along, down, rotation_of_rows(rotate, tl.float16, DOWN)


@triton.jit(do_not_specialize=["count"])
def zero_kernel(out, count, BLOCK_SIZE: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    tl.store(out + index, 0, mask=index < count)


@triton.jit(do_not_specialize=["span", "rotate", "per_row"])
def absmax_kernel(
    x, x_scale, absmax, partial_sums, rows, length, row_stride, column_stride, span, rotate, per_row,
    DTYPE: tl.constexpr, BOTH: tl.constexpr, ALONG: tl.constexpr, DOWN: tl.constexpr, WALKS: tl.constexpr,
):  # fmt: skip
    """`absmax` starts as zeros. It holds the rows', and with BOTH the columns' after them."""
    row, part, start, steps = _program_range(tl.program_id(0), rows, length, span)
    source = x, x_scale, rows, length, row_stride, column_stride
    largest = tl.zeros((64,), tl.int32)
    total = tl.zeros((64,), tl.float32)
    for walk in tl.static_range(WALKS):
        matrix, down_matrix, undo = _matrices(rotate, DTYPE, ALONG, DOWN)
        for step in range(steps):
            column = start + step * 64 + tl.arange(0, 64)
            tile = _load(source, row, column, undo, DTYPE, DOWN)
            parts = split(tile)
            if walk == 0:
                along = _rotated(tile, parts, source, row, column, matrix, DTYPE, ALONG, False)
                largest = tl.maximum(largest, absmax_bits(along))
            if BOTH and walk == WALKS - 1:
                across = _rotated(tile, parts, source, row, column, down_matrix, DTYPE, DOWN, True)
                tl.atomic_max(absmax + rows + column, absmax_bits(across), column < length, sem="relaxed")
            if partial_sums is not None and walk == 0:
                total += tl.sum(widen(tile), axis=1)
    if per_row != 0:
        tl.atomic_max(absmax + row, largest, mask=row < rows, sem="relaxed")
    else:
        tl.atomic_max(absmax, tl.max(tl.where(row < rows, largest, 0), axis=0), sem="relaxed")
    if partial_sums is not None:
        tl.store(partial_sums + part * rows + row, total, mask=row < rows)


@triton.jit(do_not_specialize=["span", "rotate", "per_row"])
def codes_kernel(
    x, x_scale, absmax, partial_sums, codes, scale, column_codes, column_scale, sums,
    rows, length, row_stride, column_stride, span, rotate, per_row, DTYPE: tl.constexpr, BOTH: tl.constexpr,
    ALONG: tl.constexpr, DOWN: tl.constexpr, WALKS: tl.constexpr,
):  # fmt: skip
    # Programs go in the reverse order, to start where the first read has left the matrix in the L2 cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    row, part, start, steps = _program_range(program, rows, length, span)
    source = x, x_scale, rows, length, row_stride, column_stride
    row_scale, inverse = scale_and_inverse(tl.load(absmax + row * per_row, mask=row < rows, other=0))
    if part == 0:
        tl.store(scale + row, row_scale, mask=row < rows)
        if sums is not None:  # In a fixed order, which atomic adds would not keep.
            total = tl.zeros((64,), tl.float32)
            at = row
            for _ in range(tl.num_programs(0) // tl.cdiv(rows, 64)):
                total += tl.load(partial_sums + at, mask=row < rows, other=0.0)
                at += rows
            tl.store(sums + row, total, mask=row < rows)
    codes += row[:, None] * tl.cdiv(length, 64) * 64
    for walk in tl.static_range(WALKS):
        matrix, down_matrix, undo = _matrices(rotate, DTYPE, ALONG, DOWN)
        for step in range(steps):
            column = start + step * 64 + tl.arange(0, 64)
            tile = _load(source, row, column, undo, DTYPE, DOWN)
            parts = split(tile)
            if walk == 0:  # Each product is stored before the next is made, or fp32 would not fit.
                along = _rotated(tile, parts, source, row, column, matrix, DTYPE, ALONG, False)
                tl.store(codes + column[None, :], to_codes(along, inverse), mask=(row < rows)[:, None])
            if BOTH and walk == WALKS - 1:
                across = _rotated(tile, parts, source, row, column, down_matrix, DTYPE, DOWN, True)
                live = column < length
                across_scale, across_inverse = scale_and_inverse(
                    tl.load(absmax + rows + column, mask=live, other=0)
                )
                tl.store(column_scale + column, across_scale, mask=live & (program % tl.cdiv(rows, 64) == 0))
                target = column_codes + column[:, None] * tl.cdiv(rows, 64) * 64 + row[None, :]
                tl.store(target, to_codes(across, across_inverse), mask=live[:, None])


def _empty_codes(launcher: Launcher, rows: int, length: int) -> Codes:
    return launcher.empty((rows, padded(length)), torch.int8), launcher.empty((rows,), torch.float32)


def _run(
    launcher: Launcher, x: Tensor, x_scale: Tensor | None, dtype: torch.dtype, rotate: Rotation,
    *, per_tensor: bool = False, both: bool = False, sums: bool = False,
) -> tuple[Codes, Any, Tensor | None]:  # fmt: skip
    """Return the codes of the rows of `x`, with `both` those of its columns, and with `sums` its row sums."""
    rows, length = x.shape
    row_tiles, blocks = cdiv(rows, BLOCK), cdiv(length, BLOCK)
    span = min(max(row_tiles * blocks // 4096, 4), 16)  # Long enough to pipeline, short enough to fill a GPU.
    parts, maxima = cdiv(blocks, span), rows + length if both else rows
    absmax = launcher.empty((maxima,), torch.int32)
    partial_sums = launcher.empty((parts, rows), torch.float32) if sums else None
    by_row = _empty_codes(launcher, rows, length)
    by_column = _empty_codes(launcher, length, rows) if both else (None, None)
    total = launcher.empty((rows,), torch.float32) if sums else None

    inputs = x, x_scale, absmax, partial_sums
    is_transpose = both or x.dtype == torch.int8  # Of the caller's matrix, whose rows take ConvRot.
    groups = (0, group_of(rotate)) if is_transpose else (group_of(rotate), 0)
    # With ConvRot the two directions have two matrices, which do not fit in the registers beside fp32 values.
    walks = 2 if both and any(groups) and dtype == torch.float32 else 1
    constants = _TRITON_DTYPES[dtype], both, *groups, walks
    sizes = rows, length, *x.stride(), span, int(rotate), int(not per_tensor), *constants
    # Four tiles a step leave no room for a pipeline, and neither do two walks.
    warps, stages = (8, 1) if rotate > BLOCK or walks == 2 else (4, 3)
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
    if warps == 8:  # Or the assembler spills a few bytes on sm_8x, to fit a second program.
        options["maxnreg"] = 255
    launcher.launch(zero_kernel, cdiv(maxima, 1024), absmax, maxima, 1024)
    launcher.launch(absmax_kernel, row_tiles * parts, *inputs, *sizes, **options)
    launcher.launch(codes_kernel, row_tiles * parts, *inputs, *by_row, *by_column, total, *sizes, **options)
    return by_row, by_column, total


def quantize(
    launcher: Launcher, x: Tensor, rotate: Rotation, per_tensor: bool, input_scale: Tensor | None = None
) -> Codes:
    """`Ops.quantize`, for an `x` of any strides."""
    dtype = x.dtype if input_scale is None else scaled_dtype(x.dtype)
    return _run(launcher, x, input_scale, dtype, rotate, per_tensor=per_tensor)[0]


def quantize_both(launcher: Launcher, x: Tensor, rotate: Rotation, sums: bool) -> CodesBothWays:
    """`Ops.quantize_both`. Programs walk down the columns of `x`, so that their sums stay in registers."""
    by_column, (codes, scale), total = _run(launcher, x.t(), None, x.dtype, rotate, both=True, sums=sums)
    return codes, scale, *by_column, total


def transpose_codes(
    launcher: Launcher, codes: Tensor, scale: Tensor, length: int, rotate: Rotation, per_tensor: bool,
    dtype: torch.dtype,
) -> Codes:  # fmt: skip
    """`Ops.transpose_codes`, for contiguous `codes`. The float values exist only in registers."""
    return _run(launcher, codes.t()[:length], scale, dtype, rotate, per_tensor=per_tensor)[0]
