# mypy: allow-untyped-defs, allow-incomplete-defs
"""The L2 norms of any number of tensors in two launches, with fp64's range and almost no fp64 arithmetic."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from precision_kit.kernels.triton.adam import _TYPES, _pointer, _upload
from precision_kit.kernels.triton.common import device_function, widen
from precision_kit.kernels.triton.launcher import Launcher

CHUNK, BLOCK = 65536, 1024  # Elements for a program, and for one turn of its loop.

_UP, _DOWN = tl.constexpr(2.0**90), tl.constexpr(2.0**-90)
_TOO_SMALL, _TOO_LARGE = tl.constexpr(2.0**-70), tl.constexpr(2.0**120)


@device_function
def _add_squares(small, plain, large, values):
    """Sum at three scales, so that the squares of the values that matter fit fp32 in at least one."""
    up, down = values * _UP, values * _DOWN
    return small + up * up, plain + values * values, large + down * down


@triton.jit
def squares_kernel(chunks, sums, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    """`chunks` holds each chunk's address and then its size. `sums` gets its sum of squares, in fp64."""
    address = tl.load(chunks + 2 * tl.program_id(0))
    count = tl.load(chunks + 2 * tl.program_id(0) + 1).to(tl.int32)
    small = tl.zeros((BLOCK,), tl.float32)
    plain, large = small, small
    # Whole blocks use wide loads. A tail, or a tensor at an odd address as in DDP's buckets, cannot.
    whole = tl.where((address & 15) == 0, count // BLOCK, 0)
    for block in range(whole):
        values = tl.load(_pointer(address, DTYPE, True) + block * BLOCK + tl.arange(0, BLOCK))
        small, plain, large = _add_squares(small, plain, large, widen(values))
    for block in range(whole, tl.cdiv(count, BLOCK)):
        at = block * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(_pointer(address, DTYPE, False) + at, mask=at < count, other=0.0)
        small, plain, large = _add_squares(small, plain, large, widen(values))
    rough = tl.sum(plain)
    total = tl.where(rough < _TOO_SMALL, tl.sum(small).to(tl.float64) * _DOWN * _DOWN, rough.to(tl.float64))
    total = tl.where(rough > _TOO_LARGE, tl.sum(large).to(tl.float64) * _UP * _UP, total)
    tl.store(sums + tl.program_id(0), total)


@triton.jit
def roots_kernel(bounds, sums, norms, BLOCK: tl.constexpr):
    """Add up the chunks of one tensor, in a fixed order, which atomic adds would not keep."""
    first, end = tl.load(bounds + tl.program_id(0)), tl.load(bounds + tl.program_id(0) + 1)
    total = tl.zeros((BLOCK,), tl.float64)
    for block in range(tl.cdiv(end - first, BLOCK).to(tl.int32)):
        at = first + block * BLOCK + tl.arange(0, BLOCK)
        total += tl.load(sums + at, mask=at < end, other=0.0)
    tl.store(norms + tl.program_id(0), tl.sqrt(tl.sum(total)))


def l2_norms(launcher: Launcher, tensors: Sequence[Tensor]) -> Tensor:
    """An fp64 vector with the norm of each contiguous tensor. They share a dtype, and none is empty."""
    addresses, sizes = np.array([(tensor.data_ptr(), tensor.numel()) for tensor in tensors], np.int64).T
    counts = (sizes + CHUNK - 1) // CHUNK
    bounds = np.concatenate([[0], np.cumsum(counts)])
    owner = np.repeat(np.arange(len(tensors)), counts)
    starts = (np.arange(len(owner)) - bounds[owner]) * CHUNK
    chunks = addresses[owner] + starts * tensors[0].element_size(), np.minimum(sizes[owner] - starts, CHUNK)
    table = _upload(torch.from_numpy(np.concatenate([np.stack(chunks, 1).ravel(), bounds])), launcher.device)
    sums, norms = (launcher.empty((size,), torch.float64) for size in (len(owner), len(tensors)))
    launcher.launch(squares_kernel, len(owner), table, sums, _TYPES[tensors[0].dtype], BLOCK, num_warps=4)
    launcher.launch(roots_kernel, len(tensors), table[2 * len(owner) :], sums, norms, 128, num_warps=1)
    return norms
