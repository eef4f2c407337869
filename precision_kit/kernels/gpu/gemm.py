# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""`A @ B.T` on int8 tensor cores. The operands are contiguous, 16-byte aligned and a multiple of 64 wide."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from precision_kit.kernels.arithmetic import MAX_INT32_TERMS, cdiv
from precision_kit.kernels.gpu.language import device_function, narrow, widen
from precision_kit.kernels.tiles import GemmTile


@device_function
def _corner(index, m, n, M: tl.constexpr, N: tl.constexpr):
    """Where tile `index` starts. Tiles go down bands of 8, so that neighbours in time share the L2 cache."""
    band_tiles = 8 * tl.cdiv(n, N)
    top = index // band_tiles * 8
    height = tl.minimum(tl.cdiv(m, M) - top, 8)
    within = index % band_tiles
    return (top + within % height) * M, within // height * N


@device_function
def _store_output(product, row, column, a_scale, b_scale, bias, out, m, n):
    row_scale = tl.load(a_scale + row, mask=row < m, other=0.0)
    column_scale = tl.load(b_scale + column, mask=column < n, other=0.0)
    values = (row_scale[:, None] * column_scale[None, :]) * product.to(tl.float32)
    if bias is not None:
        values += widen(tl.load(bias + column, mask=column < n, other=0.0))[None, :]
    target = out + row.to(tl.int64)[:, None] * n + column[None, :]
    tl.store(target, narrow(values, out.dtype.element_ty), mask=(row < m)[:, None] & (column < n)[None, :])


@device_function
def _store_in_strips(product, row, left, a_scale, b_scale, bias, out, m, n):
    """Store 64 columns at a time, which needs only the shared memory that a full pipeline leaves free."""
    HALF: tl.constexpr = product.shape[1] // 2
    if HALF < 64:
        _store_output(product, row, left + tl.arange(0, 2 * HALF), a_scale, b_scale, bias, out, m, n)
    else:
        first, second = tl.split(tl.permute(tl.reshape(product, (product.shape[0], 2, HALF)), (0, 2, 1)))
        _store_in_strips(first, row, left, a_scale, b_scale, bias, out, m, n)
        _store_in_strips(second, row, left + HALF, a_scale, b_scale, bias, out, m, n)


@triton.jit(do_not_specialize=["m"])
def gemm_kernel(
    a, b, a_scale, b_scale, bias, out, m, n, k, terms,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, DOTS: tl.constexpr,
):  # fmt: skip
    """Sum `terms` terms per program. An int32 `out` takes these partial sums, as (parts, m, n)."""
    tiles = tl.cdiv(m, M) * tl.cdiv(n, N)
    top, left = _corner(tl.program_id(0) % tiles, m, n, M, N)
    part = (tl.program_id(0) // tiles).to(tl.int64)
    count = tl.minimum(k - part * terms, terms).to(tl.int32)
    row, column, term = top + tl.arange(0, M), left + tl.arange(0, N), tl.arange(0, K // DOTS)
    # Rows past the edge read the last row again, and are never stored.
    a += part * terms + tl.minimum(row, m - 1).to(tl.int64)[:, None] * k + term[None, :]
    b += part * terms + tl.minimum(column, n - 1).to(tl.int64)[None, :] * k + term[:, None]
    product = tl.zeros((M, N), tl.int32)
    for step in range(tl.cdiv(count, K)):
        for offset in tl.static_range(0, K, K // DOTS):
            live = term < count - step * K - offset
            a_tile = tl.load(a + offset, mask=live[None, :], other=0)
            b_tile = tl.load(b + offset, mask=live[:, None], other=0)
            product = tl.dot(a_tile, b_tile, product, out_dtype=tl.int32)
        a += K
        b += K
    if out.dtype.element_ty == tl.int32:
        target = out + (part * m + row)[:, None] * n + column[None, :]
        tl.store(target, product, mask=(row < m)[:, None] & (column < n)[None, :])
    else:
        _store_output(product, row, column, a_scale, b_scale, bias, out, m, n)


@triton.jit(do_not_specialize=["m"])
def tma_gemm_kernel(
    a, b, a_scale, b_scale, bias, out, m, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr
):
    """A persistent program. `a` and `b` are TMA descriptors, which read zeros past their edges."""
    tiles = tl.cdiv(m, M) * tl.cdiv(n, N)
    # A second counter keeps the epilogue apart from the next tile's loads, so that the two overlap.
    finished = tl.program_id(0) - tl.num_programs(0)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        top, left = _corner(index, m, n, M, N)
        product = tl.zeros((M, N), tl.int32)
        for step in range(tl.cdiv(k, K)):
            a_tile, b_tile = a.load([top, step * K]), b.load([left, step * K])
            product = tl.dot(a_tile, tl.trans(b_tile), product, out_dtype=tl.int32)
        finished += tl.num_programs(0)
        top, left = _corner(finished, m, n, M, N)
        _store_in_strips(product, top + tl.arange(0, M), left, a_scale, b_scale, bias, out, m, n)


@triton.jit(do_not_specialize=["m", "parts"])
def finish_kernel(partial, a_scale, b_scale, bias, out, m, n, parts, M: tl.constexpr, N: tl.constexpr):
    column_tiles = tl.cdiv(n, N)
    row = tl.program_id(0) // column_tiles * M + tl.arange(0, M)
    column = tl.program_id(0) % column_tiles * N + tl.arange(0, N)
    inside = (row < m)[:, None] & (column < n)[None, :]
    product = tl.zeros((M, N), tl.int64)
    part_row = row.to(tl.int64)
    for _ in range(parts):
        product += tl.load(partial + part_row[:, None] * n + column[None, :], mask=inside, other=0)
        part_row += m
    _store_output(product, row, column, a_scale, b_scale, bias, out, m, n)


def finish(
    partial: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Add up contiguous (parts, m, n) integer products, and apply the scales and the bias."""
    parts, m, n = partial.shape
    out = partial.new_empty((m, n), dtype=dtype)
    rows, columns = 8, 256
    finish_kernel[(cdiv(m, rows) * cdiv(n, columns),)](
        partial, a_scale, b_scale, bias, out, m, n, parts, rows, columns, num_warps=4, enable_fp_fusion=False
    )
    return out


def matmul(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype,
    tile: GemmTile, processors: int,
) -> Tensor:  # fmt: skip
    """The product with `tile`, on a GPU of so many multiprocessors. Only a split tile can take a long sum."""
    (m, k), n = a.shape, b.shape[0]
    tiles = cdiv(m, tile.m) * cdiv(n, tile.n)
    sizes = tile.m, tile.n, tile.k
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": False}
    if tile.kind == "split":
        steps = cdiv(k, tile.k)
        terms = min(max(cdiv(steps, cdiv(2 * processors, tiles)), 4) * tile.k, MAX_INT32_TERMS)
        parts = cdiv(k, terms)
        partial = a.new_empty((parts, m, n), dtype=torch.int32)
        gemm_kernel[(tiles * parts,)](
            a, b, None, None, None, partial, m, n, k, terms, *sizes, tile.dots, **options
        )
        return finish(partial, a_scale, b_scale, bias, dtype)
    out = a.new_empty((m, n), dtype=dtype)
    if tile.kind == "tma":
        a_tiles = TensorDescriptor(a, [m, k], [k, 1], [tile.m, tile.k])
        b_tiles = TensorDescriptor(b, [n, k], [k, 1], [tile.n, tile.k])
        grid = (min(tiles, processors * cdiv(8, tile.warps)),)  # Two of 4 warps share a multiprocessor.
        tma_gemm_kernel[grid](a_tiles, b_tiles, a_scale, b_scale, bias, out, m, n, k, *sizes, **options)
    else:
        gemm_kernel[(tiles,)](a, b, a_scale, b_scale, bias, out, m, n, k, k, *sizes, tile.dots, **options)
    return out
