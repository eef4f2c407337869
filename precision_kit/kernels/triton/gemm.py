# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""`A @ B.T` on int8 tensor cores. The operands are contiguous, 16-byte aligned and a multiple of 64 wide."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from precision_kit.kernels.arithmetic import MAX_INT32_TERMS, cdiv
from precision_kit.kernels.tiles import GemmTile
from precision_kit.kernels.triton.common import device_function, narrow, rounded_product, widen
from precision_kit.kernels.triton.launcher import Launcher


@device_function
def tile_corner(index, m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Where tile `index` starts. Tiles go down bands of 8, so that neighbours in time share the L2 cache."""
    band_tiles = 8 * tl.cdiv(n, BLOCK_N)
    top = index // band_tiles * 8
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - top, 8)
    within = index % band_tiles
    return (top + within % height) * BLOCK_M, within // height * BLOCK_N


@device_function
def _in_a(row, m, index):
    """Where the rows of the output find their codes and scales. Those past the edge take the last row's."""
    row = tl.minimum(row, m - 1)
    if index is not None:  # Its address, and the number of rows that it may name.
        row = tl.minimum(tl.maximum(tl.load(index[0] + row), 0), index[1] - 1)
    return row


@device_function
def int8_sums(a, b, row, column, m, n, width, count, BLOCK_K: tl.constexpr, DOTS: tl.constexpr, index=None):
    """A tile of `a @ b.T`, over the first `count` codes of rows that are `width` wide."""
    term = tl.arange(0, BLOCK_K // DOTS)
    a += _in_a(row, m, index).to(tl.int64)[:, None] * width + term[None, :]
    b += tl.minimum(column, n - 1).to(tl.int64)[None, :] * width + term[:, None]
    sums = tl.zeros((row.shape[0], column.shape[0]), tl.int32)
    for step in range(tl.cdiv(count, BLOCK_K)):
        for offset in tl.static_range(0, BLOCK_K, BLOCK_K // DOTS):
            live = term < count - step * BLOCK_K - offset
            if row.shape[0] <= 16:  # In decoding most rows are past the edge, and would be read in vain.
                a_tile = tl.load(a + offset, mask=(row < m)[:, None] & live[None, :], other=0)
            else:
                a_tile = tl.load(a + offset, mask=live[None, :], other=0)
            b_tile = tl.load(b + offset, mask=live[:, None], other=0)
            sums = tl.dot(a_tile, b_tile, sums, out_dtype=tl.int32)
        a += BLOCK_K
        b += BLOCK_K
    return sums


@device_function
def _store_output(product, row, column, a_scale, b_scale, bias, out, m, n, index=None):
    row_scale = tl.load(a_scale + (row if index is None else _in_a(row, m, index)), mask=row < m, other=0.0)
    column_scale = tl.load(b_scale + column, mask=column < n, other=0.0)
    values = rounded_product(row_scale[:, None] * column_scale[None, :], product.to(tl.float32))
    if bias is not None:
        values += widen(tl.load(bias + column, mask=column < n, other=0.0))[None, :]
    target = out + row.to(tl.int64)[:, None] * n + column[None, :]
    tl.store(target, narrow(values, out.dtype.element_ty), mask=(row < m)[:, None] & (column < n)[None, :])


@device_function
def _store_in_strips(product, row, left, a_scale, b_scale, bias, out, m, n, index=None):
    """Store 64 columns at a time, which needs only the shared memory that a full pipeline leaves free."""
    HALF: tl.constexpr = product.shape[1] // 2
    if HALF < 64:
        _store_output(product, row, left + tl.arange(0, 2 * HALF), a_scale, b_scale, bias, out, m, n, index)
    else:
        first, second = tl.split(tl.permute(tl.reshape(product, (product.shape[0], 2, HALF)), (0, 2, 1)))
        _store_in_strips(first, row, left, a_scale, b_scale, bias, out, m, n, index)
        _store_in_strips(second, row, left + HALF, a_scale, b_scale, bias, out, m, n, index)


@triton.jit(do_not_specialize=["m"])
def gemm_kernel(
    a, b, a_scale, b_scale, bias, out, m, n, k, k_per_split,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, DOTS: tl.constexpr,
):  # fmt: skip
    """Sum `k_per_split` terms per program. An int32 `out` takes these partial sums, as (parts, m, n)."""
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    top, left = tile_corner(tl.program_id(0) % tiles, m, n, BLOCK_M, BLOCK_N)
    part = (tl.program_id(0) // tiles).to(tl.int64)
    count = tl.minimum(k - part * k_per_split, k_per_split).to(tl.int32)
    row, column = top + tl.arange(0, BLOCK_M), left + tl.arange(0, BLOCK_N)
    start = part * k_per_split
    product = int8_sums(a + start, b + start, row, column, m, n, k, count, BLOCK_K, DOTS)
    if out.dtype.element_ty == tl.int32:
        target = out + (part * m + row)[:, None] * n + column[None, :]
        tl.store(target, product, mask=(row < m)[:, None] & (column < n)[None, :])
    else:
        _store_output(product, row, column, a_scale, b_scale, bias, out, m, n)


@triton.jit(do_not_specialize=["m"])
def tma_gemm_kernel(
    a, b, a_scale, b_scale, bias, out, m, n, k,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A persistent program. `a` and `b` are TMA descriptors, which read zeros past their edges."""
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    # A second counter keeps the epilogue apart from the next tile's loads, so that the two overlap.
    finished = tl.program_id(0) - tl.num_programs(0)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        top, left = tile_corner(index, m, n, BLOCK_M, BLOCK_N)
        product = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
        for step in range(tl.cdiv(k, BLOCK_K)):
            a_tile, b_tile = a.load([top, step * BLOCK_K]), b.load([left, step * BLOCK_K])
            product = tl.dot(a_tile, tl.trans(b_tile), product, out_dtype=tl.int32)
        finished += tl.num_programs(0)
        top, left = tile_corner(finished, m, n, BLOCK_M, BLOCK_N)
        _store_in_strips(product, top + tl.arange(0, BLOCK_M), left, a_scale, b_scale, bias, out, m, n)


@triton.jit(do_not_specialize=["m", "parts"])
def finish_kernel(
    partial, a_scale, b_scale, bias, out, m, n, parts, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    column_tiles = tl.cdiv(n, BLOCK_N)
    row = tl.program_id(0) // column_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = (row < m)[:, None] & (column < n)[None, :]
    product = tl.zeros((BLOCK_M, BLOCK_N), tl.int64)
    part_row = row.to(tl.int64)
    for _ in range(parts):
        product += tl.load(partial + part_row[:, None] * n + column[None, :], mask=inside, other=0)
        part_row += m
    _store_output(product, row, column, a_scale, b_scale, bias, out, m, n)


def finish(
    launcher: Launcher, partial: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    """Add up contiguous (parts, m, n) integer products, apply the scales and the bias, and write `out`."""
    parts, m, n = partial.shape
    block_m, block_n = 8, 256
    launcher.launch(
        finish_kernel, cdiv(m, block_m) * cdiv(n, block_n),
        partial, a_scale, b_scale, bias, out, m, n, parts, block_m, block_n,
        num_warps=4, enable_fp_fusion=False,
    )  # fmt: skip


def matmul(
    launcher: Launcher, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None,
    dtype: torch.dtype, tile: GemmTile,
) -> Tensor:  # fmt: skip
    """`Ops.matmul` with `tile`. Only a split tile can take a sum that could overflow an int32."""
    (m, k), n, num_sms = a.shape, b.shape[0], launcher.target.num_sms
    tiles = cdiv(m, tile.block_m) * cdiv(n, tile.block_n)
    block = tile.block_m, tile.block_n, tile.block_k
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": False}
    out = launcher.empty((m, n), dtype)
    epilogue = a_scale, b_scale, bias, out
    if tile.schedule == "split":
        steps = max(cdiv(cdiv(k, tile.block_k), cdiv(2 * num_sms, tiles)), 4)
        k_per_split = min(steps * tile.block_k, MAX_INT32_TERMS)
        parts = cdiv(k, k_per_split)
        partial = launcher.empty((parts, m, n), torch.int32)
        arguments = a, b, None, None, None, partial, m, n, k, k_per_split
        if tile.warps < 4:  # Left to itself, the assembler spills to stay within 128 registers.
            options["maxnreg"] = 255
        launcher.launch(gemm_kernel, tiles * parts, *arguments, *block, tile.dots, **options)
        finish(launcher, partial, *epilogue)
    elif tile.schedule == "tma":
        a_tiles = TensorDescriptor(a, [m, k], [k, 1], [tile.block_m, tile.block_k])
        b_tiles = TensorDescriptor(b, [n, k], [k, 1], [tile.block_n, tile.block_k])
        per_sm = cdiv(8, tile.warps)  # Two programs of 4 warps share a multiprocessor.
        programs = launcher.target.persistent_programs(tiles, per_sm)
        launcher.launch(tma_gemm_kernel, programs, a_tiles, b_tiles, *epilogue, m, n, k, *block, **options)
    else:
        launcher.launch(gemm_kernel, tiles, a, b, *epilogue, m, n, k, k, *block, tile.dots, **options)
    return out
