# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""Products on groups of rows, one group for each expert. Only the kernels read where a group ends.

So the host launches enough programs for any split of the rows, and those with nothing to do leave at once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from precision_kit.kernels import arithmetic
from precision_kit.kernels.arithmetic import BLOCK, cdiv, padded
from precision_kit.kernels.protocol import Codes
from precision_kit.kernels.tiles import GemmTile, GroupedTiles
from precision_kit.kernels.triton.common import (
    _operand,
    absmax_bits,
    device_function,
    multiply,
    narrow,
    rotation_for,
    scale_and_inverse,
    to_codes,
)
from precision_kit.kernels.triton.gemm import _store_in_strips, _store_output, int8_sums, tile_corner
from precision_kit.kernels.triton.launcher import Launcher
from precision_kit.kernels.triton.two_pass import _TRITON_DTYPES, _load

_MAX_INT32_TERMS = tl.constexpr(arithmetic.MAX_INT32_TERMS)
_MIN_SCALE = tl.constexpr(arithmetic.MIN_SCALE)
# Unless it is told that it may use them all, the assembler spills a few bytes on sm_8x to fit more programs.
_MAX_REGISTERS = 255


def lanes_for(groups: int) -> int:
    """How many groups a program searches at once. One compiled kernel serves up to 511 experts."""
    return max(1 << groups.bit_length(), 512)


def fewest_groups(lanes: int) -> int:
    """The fewest groups for which the kernels are compiled with `lanes`."""
    return 1 if lanes == lanes_for(1) else lanes // 2


def _options(tile: GemmTile) -> dict[str, object]:
    return {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": False}


@device_function
def _rows_of(group, ends, groups, m):
    """A group's first row and its number of rows, which lie inside the matrix whatever `ends` holds.

    The rows after the last end are group number `groups`. Later groups are empty.
    """
    first = tl.load(ends + group - 1, mask=(group > 0) & (group <= groups), other=m)
    first = tl.where(group > 0, tl.minimum(tl.maximum(first, 0), m), 0)
    last = tl.minimum(tl.load(ends + group, mask=group < groups, other=m), m)
    return first, tl.maximum(last - first, 0)


@device_function
def _find_tile(ends, groups, m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LANES: tl.constexpr):
    """This program's group, and the number of its tile there. Programs take the groups' tiles in order."""
    _, counts = _rows_of(tl.arange(0, LANES), ends, groups, m)
    tiles = tl.cdiv(counts, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    return tl.sum(earlier.to(tl.int32)), tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0))


def _programs(m: int, n: int, groups: int, tile: GemmTile) -> int:
    """The most tiles that any split of `m` rows can need: each group, and the rest, may begin one more."""
    return min(m // tile.block_m + groups + 1, m) * cdiv(n, tile.block_n)


@device_function
def _store(values, out, row, column, m, n):
    target = out + row.to(tl.int64)[:, None] * n + column[None, :]
    tl.store(target, narrow(values, out.dtype.element_ty), mask=(row < m)[:, None] & (column < n)[None, :])


@device_function
def _float_sums(a, b, live_rows, live_columns, a_step, b_step, count, BLOCK_K: tl.constexpr):
    """A tile of a float product. `a` and `b` point to each row's and each column's first term."""
    term = tl.arange(0, BLOCK_K)
    a = a[:, None] + term.to(tl.int64)[None, :] * a_step
    b = b[None, :] + term.to(tl.int64)[:, None] * b_step
    sums = tl.zeros((live_rows.shape[0], live_columns.shape[0]), tl.float32)
    for step in range(tl.cdiv(count, BLOCK_K)):
        live = term < count - step * BLOCK_K
        a_tile = tl.load(a, mask=live_rows[:, None] & live[None, :], other=0.0)
        b_tile = tl.load(b, mask=live[:, None] & live_columns[None, :], other=0.0)
        sums = tl.dot(_operand(a_tile), _operand(b_tile), sums, input_precision="ieee")
        a += BLOCK_K * a_step
        b += BLOCK_K * b_step
    return sums


@triton.jit(do_not_specialize=["groups", "tokens", "m"])
def grouped_gemm_kernel(
    a, b, a_scale, b_scale, bias, out, ends, sources, groups, tokens, m, n, k,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, DOTS: tl.constexpr,
    LANES: tl.constexpr,
):  # fmt: skip
    group, index = _find_tile(ends, groups, m, n, BLOCK_M, BLOCK_N, LANES)
    if group > groups:
        return
    first, count = _rows_of(group, ends, groups, m)
    top, left = tile_corner(index, count, n, BLOCK_M, BLOCK_N)
    row, column, end = first + top + tl.arange(0, BLOCK_M), left + tl.arange(0, BLOCK_N), first + count
    if group == groups:
        _store(tl.zeros((BLOCK_M, BLOCK_N), tl.float32), out, row, column, end, n)
        return
    matrix = group.to(tl.int64) * n
    gather = None if sources is None else (sources, tokens)
    sums = int8_sums(a, b + matrix * k, row, column, end, n, k, k, BLOCK_K, DOTS, gather)
    if bias is not None:
        bias += matrix
    _store_in_strips(sums, row, left, a_scale, b_scale + matrix, bias, out, end, n, gather)


def matmul(
    launcher: Launcher, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None,
    ends: Tensor, dtype: torch.dtype, tile: GemmTile, index: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`Ops.grouped_matmul`, or with an `index` `gathered_matmul`, for contiguous and aligned tensors."""
    (tokens, k), groups = a.shape, ends.shape[0]
    m, n = tokens if index is None else index.shape[0], b.shape[0] // groups
    if n % 16:  # Each value is then stored singly, and a wider tile's addresses would spill.
        tile = tile._replace(block_n=min(tile.block_n, 128))
    out = launcher.empty((m, n), dtype)
    launcher.launch(
        grouped_gemm_kernel, _programs(m, n, groups, tile),
        a, b, a_scale, b_scale, bias, out, ends, index, groups, tokens, m, n, k,
        *tile[:3], tile.dots, lanes_for(groups), **_options(tile),
    )  # fmt: skip
    return out


def gathered_matmul(
    launcher: Launcher, a: Tensor, a_scale: Tensor, index: Tensor, *rest: Any, tile: GemmTile
) -> Tensor:
    """`Ops.gathered_matmul`. The copies of the rows exist only on the chip."""
    b, b_scale, bias, ends, dtype = rest
    return matmul(launcher, a, a_scale, b, b_scale, bias, ends, dtype, tile, index)


@triton.jit(do_not_specialize=["groups", "m"])
def grouped_float_kernel(
    a, b, out, ends, groups, m, n, k, group_stride, term_stride, column_stride,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    group, index = _find_tile(ends, groups, m, n, BLOCK_M, BLOCK_N, LANES)
    if group > groups:
        return
    first, count = _rows_of(group, ends, groups, m)
    top, left = tile_corner(index, count, n, BLOCK_M, BLOCK_N)
    row, column, end = first + top + tl.arange(0, BLOCK_M), left + tl.arange(0, BLOCK_N), first + count
    a += row.to(tl.int64) * k
    b += group.to(tl.int64) * group_stride + column.to(tl.int64) * column_stride
    terms = k * (group < groups).to(tl.int32)  # Rows in no group sum nothing.
    _store(_float_sums(a, b, row < end, column < n, 1, term_stride, terms, BLOCK_K), out, row, column, end, n)


def float_matmul(
    launcher: Launcher, a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype, tile: GemmTile
) -> Tensor:
    """`Ops.grouped_float_matmul`, for a contiguous `a`."""
    m, (groups, k, n) = a.shape[0], b.shape
    out = launcher.empty((m, n), dtype)
    launcher.launch(
        grouped_float_kernel, _programs(m, n, groups, tile),
        a, b, out, ends, groups, m, n, k, *b.stride(), *tile[:3], lanes_for(groups), **_options(tile),
        maxnreg=_MAX_REGISTERS if a.dtype == torch.float32 else None,
    )  # fmt: skip
    return out


@device_function
def _first_block(first, group):
    """Where the codes of a group of any size start, in blocks of 64 rows. Each has room for its padding."""
    return (first // 64 + group).to(tl.int64)


@triton.jit(do_not_specialize=["groups", "m", "size", "rotate", "shared"])
def columns_kernel(
    x, x_scale, ends, shared_scale, codes, scale, groups, m, n, stride, size, rotate, shared,
    DTYPE: tl.constexpr,
):  # fmt: skip
    """A program reads 64 columns of one group twice: for their scales, and for their codes.

    Each group has `size` rows, or if that is 0, what `ends` says. With `shared`, the scale is given.
    """
    group = tl.program_id(0) // tl.cdiv(n, 64)
    column = (tl.program_id(0) % tl.cdiv(n, 64)).to(tl.int64) * 64 + tl.arange(0, 64)
    if size != 0:
        first, count, block = group * size, size, group.to(tl.int64) * tl.cdiv(size, 64)
    else:
        first, count = _rows_of(group, ends, groups, m)
        block = _first_block(first, group)
    x += first.to(tl.int64) * stride
    if x_scale is not None:
        x_scale += first
    source = x, x_scale, n, count, 1, stride
    steps, lane = tl.cdiv(count, 64), tl.arange(0, 64).to(tl.int64)
    matrix, undo = rotation_for(rotate, DTYPE), rotation_for(rotate, tl.float16)

    largest = tl.zeros((64,), tl.int32)
    for step in range(steps * (1 - shared)):
        tile = _load(source, column, step * 64 + lane, undo, DTYPE, 0)
        largest = tl.maximum(largest, absmax_bits(multiply(tile, matrix)))
    column_scale, inverse = scale_and_inverse(largest)
    if shared != 0:
        column_scale = tl.zeros((64,), tl.float32) + tl.load(shared_scale)
        inverse = tl.div_rn(1.0, tl.maximum(column_scale, _MIN_SCALE))
    tl.store(scale + group.to(tl.int64) * n + column, column_scale, mask=column < n)

    codes += (block * n + column[:, None] * steps) * 64
    for step in range(steps):
        row = step * 64 + lane
        tile = _load(source, column, row, undo, DTYPE, 0)
        tl.store(codes + row[None, :], to_codes(multiply(tile, matrix), inverse), mask=(column < n)[:, None])


def _columns(
    launcher: Launcher, x: Tensor, x_scale: Tensor | None, groups: int, n: int, rotate: bool,
    dtype: torch.dtype, *, ends: Tensor | None = None, shared_scale: Tensor | None = None,
) -> Codes:  # fmt: skip
    """Quantize each group's columns. With `ends`, the groups' codes lie end to end, with gaps between."""
    m = x.shape[0]
    size = m // groups if ends is None else 0
    shape = (groups * n, padded(size)) if ends is None else ((m // BLOCK + groups) * n * BLOCK,)
    codes, scale = launcher.empty(shape, torch.int8), launcher.empty((groups * n,), torch.float32)
    # `scale` stands in for a tensor that is not read, so that every case runs the same compiled kernel.
    launcher.launch(
        columns_kernel, groups * cdiv(n, BLOCK),
        x, x_scale, scale.view(torch.int32) if ends is None else ends,
        scale if shared_scale is None else shared_scale, codes, scale,
        groups, m, n, x.stride(0), size, int(rotate), int(shared_scale is not None), _TRITON_DTYPES[dtype],
        num_warps=4, num_stages=3, enable_fp_fusion=False, maxnreg=_MAX_REGISTERS,
    )  # fmt: skip
    return codes, scale


def quantize_columns(
    launcher: Launcher, x: Tensor, scale: Tensor | None, groups: int, length: int, rotate: bool,
    per_tensor: bool, dtype: torch.dtype,
) -> Codes:  # fmt: skip
    """`Ops.quantize_columns`, for contiguous tensors."""
    arguments = launcher, x, scale, groups, length, rotate, x.dtype if scale is None else dtype
    codes = _columns(*arguments)
    return _columns(*arguments, shared_scale=codes[1].amax()) if per_tensor else codes


@device_function
def _outer_tile(m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """This program's group, and its rows and columns in that group's (m, n) output."""
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    top, left = tile_corner(tl.program_id(0) % tiles, m, n, BLOCK_M, BLOCK_N)
    return tl.program_id(0) // tiles, top + tl.arange(0, BLOCK_M), left + tl.arange(0, BLOCK_N)


@triton.jit(do_not_specialize=["groups", "rows"])
def outer_float_kernel(
    a, b, out, ends, groups, rows, m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    group, row, column = _outer_tile(m, n, BLOCK_M, BLOCK_N)
    first, count = _rows_of(group, ends, groups, rows)
    a += first.to(tl.int64) * m + row
    b += first.to(tl.int64) * n + column
    sums = _float_sums(a, b, row < m, column < n, m, n, count, BLOCK_K)
    _store(sums, out + group.to(tl.int64) * m * n, row, column, m, n)


@triton.jit(do_not_specialize=["groups", "rows"])
def outer_gemm_kernel(
    a, a_scale, b, b_scale, out, ends, groups, rows, m, n,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, DOTS: tl.constexpr,
):  # fmt: skip
    """`a` and `b` are codes as `columns_kernel` lays them out for these `ends`."""
    group, row, column = _outer_tile(m, n, BLOCK_M, BLOCK_N)
    first, count = _rows_of(group, ends, groups, rows)
    start, width = _first_block(first, group) * 64, tl.cdiv(count, 64) * 64
    a += start * m
    b += start * n
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for piece in range(tl.cdiv(width, _MAX_INT32_TERMS)):  # Each piece's sums fit an int32.
        done = piece * _MAX_INT32_TERMS
        terms = tl.minimum(width - done, _MAX_INT32_TERMS)
        sums += int8_sums(a + done, b + done, row, column, m, n, width, terms, BLOCK_K, DOTS).to(tl.float32)
    matrix = group.to(tl.int64)
    _store_output(
        sums, row, column, a_scale + matrix * m, b_scale + matrix * n, None, out + matrix * m * n, m, n
    )


def outer(
    launcher: Launcher, a: Tensor, b: Tensor, ends: Tensor, int8: bool, rotate: bool, dtype: torch.dtype,
    tiles: GroupedTiles,
) -> Tensor:  # fmt: skip
    """`Ops.grouped_outer`, for contiguous tensors."""
    (rows, m), n, groups = a.shape, b.shape[1], ends.shape[0]
    tile = tiles.outer if int8 else tiles.floats
    out = launcher.empty((groups, m, n), dtype)
    programs = groups * cdiv(m, tile.block_m) * cdiv(n, tile.block_n)
    rest = out, ends, groups, rows, m, n, *tile[:3]
    if int8:
        a_codes, b_codes = (
            _columns(launcher, x, None, groups, x.shape[1], rotate, x.dtype, ends=ends) for x in (a, b)
        )
        launcher.launch(outer_gemm_kernel, programs, *a_codes, *b_codes, *rest, tile.dots, **_options(tile))
    else:
        registers = _MAX_REGISTERS if a.dtype == torch.float32 else None
        launcher.launch(outer_float_kernel, programs, a, b, *rest, **_options(tile), maxnreg=registers)
    return out
