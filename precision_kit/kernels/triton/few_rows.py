# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""A GEMM that quantizes its own input, so that a layer takes one launch for the few rows of decoding.

Programs cannot wait for each other. So each quantizes all the rows, into a buffer that is its alone, and then
runs the loop of `gemm.py` on that buffer. The steps are those of `one_pass.py`, and so are the bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from precision_kit.kernels.arithmetic import Rotation, cdiv, group_of
from precision_kit.kernels.tiles import GemmTile
from precision_kit.kernels.triton.common import (
    absmax_bits,
    device_function,
    largest_of,
    rotation_of_rows,
    scale_and_inverse,
    to_codes,
)
from precision_kit.kernels.triton.gemm import _store_output, int8_sums
from precision_kit.kernels.triton.launcher import Launcher
from precision_kit.kernels.triton.one_pass import rotated_blocks

_STEP = tl.constexpr(
    64 * 64
)  # Values of a row: the fewest for the instruction that `one_pass.py` rotates with.


@device_function
def _rotated(x, input_scale, column, length, matrix, GROUP: tl.constexpr):
    tile = tl.load(x + column, mask=column < length, other=0.0)
    if input_scale is None:
        values = rotated_blocks(tile, None, matrix, GROUP)
    else:
        factors = tl.load(input_scale + column, mask=column < length, other=0.0)
        values = rotated_blocks(tile, factors, matrix, GROUP)
    return values


@device_function
def _quantize_row(x, input_scale, codes, scale, length, k, matrix, GROUP: tl.constexpr):
    """The first step's values stay in registers if they fit. Those of the other steps are made twice."""
    KEPT: tl.constexpr = 0 if input_scale is not None and x.dtype.element_ty == tl.float32 else 1
    column = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    if KEPT:
        first = _rotated(x, input_scale, column, length, matrix, GROUP)
        largest = absmax_bits(first)
    else:
        largest = tl.zeros((64,), tl.int32)
    for step in tl.range(KEPT, tl.cdiv(k, _STEP), num_stages=1):
        values = _rotated(x, input_scale, step * _STEP + column, length, matrix, GROUP)
        largest = tl.maximum(largest, absmax_bits(values))
    row_scale, inverse = scale_and_inverse(largest_of(largest))
    tl.store(scale + tl.arange(0, 1), row_scale)
    if KEPT:
        tl.store(codes + column, to_codes(first, inverse), mask=column < k)
    for step in tl.range(KEPT, tl.cdiv(k, _STEP), num_stages=1):
        at = step * _STEP + column
        values = _rotated(x, input_scale, at, length, matrix, GROUP)
        tl.store(codes + at, to_codes(values, inverse), mask=at < k)


@triton.jit(do_not_specialize=["m", "rotate"])
def few_rows_gemm_kernel(
    x, input_scale, codes, scale, b, b_scale, bias, out, m, n, k, length, stride, rotate,
    GROUP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    DOTS: tl.constexpr,
):  # fmt: skip
    codes += tl.program_id(0).to(tl.int64) * m * k
    scale += tl.program_id(0) * m
    matrix = rotation_of_rows(rotate, x.dtype.element_ty if input_scale is None else tl.bfloat16, GROUP)
    for index in tl.range(m, num_stages=1):
        _quantize_row(x, input_scale, codes + index * k, scale + index, length, k, matrix, GROUP)
        x += stride
    tl.debug_barrier()  # Each thread reads codes that others have written.
    row = tl.arange(0, BLOCK_M)
    for tile in range(tl.program_id(0), tl.cdiv(n, BLOCK_N), tl.num_programs(0)):
        column = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        sums = int8_sums(codes, b, row, column, m, n, k, k, BLOCK_K, DOTS)
        _store_output(sums, row, column, scale, b_scale, bias, out, m, n)


def quantize_matmul(
    launcher: Launcher, x: Tensor, rotate: Rotation, input_scale: Tensor | None, b: Tensor, b_scale: Tensor,
    bias: Tensor | None, dtype: torch.dtype, tile: GemmTile,
) -> Tensor:  # fmt: skip
    """`Ops.quantize_matmul`, for at most `tile.block_m` contiguous rows, and sums that fit an int32."""
    (m, length), (n, k) = x.shape, b.shape
    tiles = cdiv(n, tile.block_n)
    programs = cdiv(tiles, cdiv(tiles, 2 * launcher.target.num_sms))  # More would only quantize more often.
    codes, scale = launcher.empty((programs, m, k), torch.int8), launcher.empty((programs, m), torch.float32)
    out = launcher.empty((m, n), dtype)
    launcher.launch(
        few_rows_gemm_kernel, programs,
        x, input_scale, codes, scale, b, b_scale, bias, out, m, n, k, length, x.stride(0), int(rotate),
        group_of(rotate), *tile[:3], tile.dots, num_warps=tile.warps, num_stages=tile.stages,
        enable_fp_fusion=False, maxnreg=255,  # Or the assembler spills, to fit more than two programs.
    )  # fmt: skip
    return out
