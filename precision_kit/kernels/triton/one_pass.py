# mypy: allow-untyped-defs, allow-incomplete-defs
"""Quantizing rows that fit on chip, in one read, and dequantizing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from precision_kit.kernels.arithmetic import BLOCK, cdiv
from precision_kit.kernels.protocol import Codes
from precision_kit.kernels.tiles import RowTile
from precision_kit.kernels.triton.common import (
    absmax_bits,
    multiply,
    narrow,
    rotation_for,
    scale_and_inverse,
    to_codes,
)
from precision_kit.kernels.triton.launcher import Launcher


@triton.jit(do_not_specialize=["rows", "row_blocks", "tile_rows", "reciprocal", "span", "rotate"])
def quantize_rows_kernel(
    x, codes, scale, rows, length, stride, row_blocks, tile_rows, reciprocal, span, rotate,
    BLOCKS: tl.constexpr, ROWS: tl.constexpr,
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
    matrix = rotation_for(rotate, x.dtype.element_ty)
    for done in range(0, count, tile_rows):
        height = tl.minimum(count - done, tile_rows)
        live = (block < height * row_blocks)[:, None]
        source = x + (done + row).to(tl.int64)[:, None] * stride + column
        values = multiply(tl.load(source, mask=live & (column < length), other=0.0), matrix)
        absmax = tl.max(tl.where(member, absmax_bits(values)[:, None], 0), axis=0)
        row_scale, inverse = scale_and_inverse(absmax)
        tl.store(scale + done + slot, row_scale, mask=slot < height)
        block_inverse = tl.sum(tl.where(member, inverse[None, :], 0.0), axis=1)
        target = codes + done * row_blocks * 64 + (block[:, None] * 64 + lane[None, :])
        tl.store(target, to_codes(values, block_inverse), mask=live)


def quantize(launcher: Launcher, x: Tensor, rotate: bool, tile: RowTile) -> Codes:
    """Quantize `x`, whose rows are contiguous and no longer than `tile`."""
    rows, length = x.shape
    row_blocks = cdiv(length, BLOCK)
    tile_rows = min(tile.blocks // row_blocks, tile.rows)
    codes = launcher.empty((rows, row_blocks * BLOCK), torch.int8)
    scale = launcher.empty((rows,), torch.float32)
    # Multiplying by this and shifting divides exactly while blocks * row_blocks <= 2^20.
    reciprocal = cdiv(1 << 20, row_blocks)
    span = tile_rows * cdiv(rows, tile_rows * 8 * launcher.target.num_sms)  # About 8 programs to each.
    # With fewer than 3 stages, the next load would start only once this step had ended.
    launcher.launch(
        quantize_rows_kernel, cdiv(rows, span),
        x, codes, scale, rows, length, x.stride(0), row_blocks, tile_rows, reciprocal, span, int(rotate),
        tile.blocks, tile.rows, num_warps=tile.warps, num_stages=3, enable_fp_fusion=False,
    )  # fmt: skip
    return codes, scale


@triton.jit(do_not_specialize=["blocks", "row_blocks", "rotate"])
def dequantize_kernel(codes, scale, out, blocks, row_blocks, length, rotate, BLOCKS: tl.constexpr):
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    lane = tl.arange(0, 64)
    live = block < blocks
    tile = tl.load(codes + block[:, None] * 64 + lane[None, :], mask=live[:, None], other=0)
    transposed = tl.trans(rotation_for(rotate, tl.float16))
    row = block // row_blocks
    values = multiply(tile.to(tl.float16), transposed) * tl.load(scale + row, mask=live, other=0.0)[:, None]
    column = (block - row * row_blocks)[:, None] * 64 + lane[None, :]
    values = narrow(values, out.dtype.element_ty)
    tl.store(out + row[:, None] * length + column, values, mask=live[:, None] & (column < length))


def dequantize(
    launcher: Launcher, codes: Tensor, scale: Tensor, length: int, rotate: bool, dtype: torch.dtype
) -> Tensor:
    """Dequantize contiguous `codes`."""
    out = launcher.empty((codes.shape[0], length), dtype)
    blocks, tile_blocks = codes.numel() // BLOCK, 128
    launcher.launch(
        dequantize_kernel, cdiv(blocks, tile_blocks),
        codes, scale, out, blocks, codes.shape[1] // BLOCK, length, int(rotate), tile_blocks, num_warps=4,
    )  # fmt: skip
    return out
