# mypy: allow-untyped-defs, allow-incomplete-defs
"""Quantizing rows that fit on chip, in one read, and dequantizing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from precision_kit.kernels.arithmetic import BLOCK, Rotation, cdiv, group_of
from precision_kit.kernels.protocol import Codes
from precision_kit.kernels.tiles import RowTile
from precision_kit.kernels.triton.common import (
    absmax_bits,
    device_function,
    largest_of,
    multiply,
    narrow,
    rotation_of_rows,
    rounded_product,
    scale_and_inverse,
    to_codes,
    widen,
)
from precision_kit.kernels.triton.launcher import Launcher


@device_function
def _partners(values, axis: tl.constexpr):
    """fp32 `values` flipped along an axis of size 2. Sums of their bits may wrap, and then wrap back."""
    bits = values.to(tl.int32, bitcast=True)
    return (tl.sum(bits, axis, keep_dims=True) - bits).to(tl.float32, bitcast=True)


@device_function
def rotated_blocks(tile, factors, matrix, GROUP: tl.constexpr):
    """The fp32 values to quantize, from a tile with a block in each row and its input scales, if any."""
    if factors is not None:
        tile = narrow(
            rounded_product(widen(tile), factors), tl.float32 if tile.dtype == tl.float32 else tl.bfloat16
        )
    values = multiply(tile, matrix)
    if GROUP == 256:  # The step across blocks, as two butterflies.
        halves = tl.reshape(values * 0.5, (tile.shape[0] // 4, 2, 2, 64))
        others = _partners(halves, 2)
        values = tl.reshape((halves + others) + _partners(halves - others, 1), tile.shape)
    return values


@triton.jit(do_not_specialize=["rows", "row_blocks", "tile_rows", "reciprocal", "span", "rotate"])
def quantize_rows_kernel(
    x, input_scale, codes, scale, rows, length, stride, row_blocks, tile_rows, reciprocal, span, rotate,
    BLOCKS: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """A program takes `span` rows. Each step lays `tile_rows` of them end to end, in a (BLOCKS, 64) tile."""
    first = tl.program_id(0).to(tl.int64) * span
    count = tl.minimum(rows - first, span).to(tl.int32)
    x += first * stride
    codes += first * row_blocks * 64
    scale += first
    block, lane, slot = tl.arange(0, BLOCKS), tl.arange(0, 64), tl.arange(0, ROWS)
    row = (block * reciprocal) >> 20  # block // row_blocks
    column = (block - row * row_blocks)[:, None] * 64 + lane[None, :]
    member = row[:, None] == slot[None, :]
    matrix = rotation_of_rows(rotate, x.dtype.element_ty if input_scale is None else tl.bfloat16, GROUP)
    factors = None
    if input_scale is not None:  # Read once. In the loop, each stage of the pipeline would buffer a copy.
        factors = tl.load(input_scale + column, mask=column < length, other=0.0)
    for done in range(0, count, tile_rows):
        height = tl.minimum(count - done, tile_rows)
        live = (block < height * row_blocks)[:, None]
        source = x + (done + row).to(tl.int64)[:, None] * stride + column
        tile = tl.load(source, mask=live & (column < length), other=0.0)
        values = rotated_blocks(tile, factors, matrix, GROUP)
        largest = absmax_bits(values)
        # Each block divides for its own row. By slots, every thread would divide for all of them.
        if ROWS == 1:
            row_scale, inverses = scale_and_inverse(largest_of(largest))
            tl.store(scale + done + slot, row_scale)
        else:
            by_slot = tl.max(tl.where(member, largest[:, None], 0), axis=0)
            row_scales, inverses = scale_and_inverse(tl.max(tl.where(member, by_slot[None, :], 0), axis=1))
            tl.store(scale + done + row, row_scales, mask=(block == row * row_blocks) & (row < height))
        target = codes + done * row_blocks * 64 + (block[:, None] * 64 + lane[None, :])
        tl.store(target, to_codes(values, inverses), mask=live)


def quantize(
    launcher: Launcher, x: Tensor, rotate: Rotation, tile: RowTile, input_scale: Tensor | None = None
) -> Codes:
    """Quantize `x`, whose rows are contiguous and no longer than `tile`."""
    rows, length = x.shape
    row_blocks = cdiv(length, BLOCK)
    tile_rows = min(tile.blocks // row_blocks, tile.rows)
    codes = launcher.empty((rows, row_blocks * BLOCK), torch.int8)
    scale = launcher.empty((rows,), torch.float32)
    # Multiplying by this and shifting divides exactly while blocks * row_blocks <= 2^20.
    reciprocal = cdiv(1 << 20, row_blocks)
    span = tile_rows * cdiv(rows, tile_rows * 8 * launcher.target.num_sms)  # About 8 programs to each.
    launcher.launch(
        quantize_rows_kernel, cdiv(rows, span),
        x, input_scale, codes, scale, rows, length, x.stride(0), row_blocks, tile_rows, reciprocal, span,
        int(rotate), tile.blocks, tile.rows, group_of(rotate), num_warps=tile.warps, num_stages=tile.stages,
        enable_fp_fusion=False,
    )  # fmt: skip
    return codes, scale


@triton.jit(do_not_specialize=["blocks", "row_blocks", "rotate"])
def dequantize_kernel(
    codes, scale, out, blocks, row_blocks, length, rotate, BLOCKS: tl.constexpr, GROUP: tl.constexpr
):
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    lane = tl.arange(0, 64)
    live = block < blocks
    at, mask = block[:, None] * 64 + lane[None, :], live[:, None]
    tile = tl.load(codes + at, mask=mask, other=0)
    if GROUP == 256:  # Halves of sums of four codes, which fp16 holds exactly.
        tile = tile.to(tl.float16) * 0.5
        for other in range(1, 4):
            beside = tl.load(codes + (block ^ other)[:, None] * 64 + lane[None, :], mask=mask, other=0)
            tile += beside.to(tl.float16) * tl.where(other == 3, -0.5, 0.5).to(tl.float16)
    transposed = tl.trans(rotation_of_rows(rotate, tl.float16, GROUP))
    row = block // row_blocks
    values = multiply(tile.to(tl.float16), transposed) * tl.load(scale + row, mask=live, other=0.0)[:, None]
    column = (block - row * row_blocks)[:, None] * 64 + lane[None, :]
    values = narrow(values, out.dtype.element_ty)
    tl.store(out + row[:, None] * length + column, values, mask=live[:, None] & (column < length))


def dequantize(
    launcher: Launcher, codes: Tensor, scale: Tensor, length: int, rotate: Rotation, dtype: torch.dtype
) -> Tensor:
    """Dequantize contiguous `codes`."""
    out = launcher.empty((codes.shape[0], length), dtype)
    blocks, tile_blocks = codes.numel() // BLOCK, 64 if rotate > BLOCK else 128
    launcher.launch(
        dequantize_kernel, cdiv(blocks, tile_blocks),
        codes, scale, out, blocks, codes.shape[1] // BLOCK, length, int(rotate), tile_blocks,
        group_of(rotate), num_warps=4,
    )  # fmt: skip
    return out
