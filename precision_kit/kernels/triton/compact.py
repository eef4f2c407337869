# mypy: allow-untyped-defs, allow-incomplete-defs
"""`CompactAdamW`'s step over any number of tensors in one launch. `compact_codes.py` defines the codes.

Per element it reads a gradient, a half weight and three codes, and writes the last four: 12 bytes. A program
is one warp and takes one block at a time, so its reductions are shuffles. A table on the device has one row
for each tensor.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from precision_kit.kernels import compact_codes as codes
from precision_kit.kernels.arithmetic import cdiv
from precision_kit.kernels.compact_rows import Batch, Row, Settings
from precision_kit.kernels.triton.adam import _TYPES, _load, _pointer, _setting, _update_block, _with_chunks
from precision_kit.kernels.triton.common import device_function
from precision_kit.kernels.triton.launcher import Launcher

CHUNK = 32  # Blocks for a program.

_ROW = struct.Struct("12q5d")  # A `Row`'s seven addresses, its size, width and blocks, and its `_settings`.
_COLUMNS = tl.constexpr(_ROW.size // 8)
_BLOCK, _FIELDS, _MAX_SPAN = map(tl.constexpr, (codes.BLOCK, codes.FIELDS, codes.MAX_SPAN))
_MAX_MEAN, _MAX_SQUARE = tl.constexpr(codes.MAX_MEAN), tl.constexpr(codes.MAX_SQUARE)
_MIN_SCALE, _MEAN_STEP = tl.constexpr(codes.MIN_SCALE), tl.constexpr(codes.MEAN_STEP)
_RESIDUAL_STRIDE, _MEAN_STRIDE, _SQUARE_STRIDE = (  # As int32, whose products wrap round.
    tl.constexpr((stride ^ 1 << 31) - (1 << 31))
    for stride in (codes.RESIDUAL_STRIDE, codes.MEAN_STRIDE, codes.SQUARE_STRIDE)
)
_FP16_TINY = tl.constexpr(2.0**-14)


@device_function
def _bits(values):
    return values.to(tl.int32, bitcast=True)


@device_function
def _floats(bits):
    return bits.to(tl.float32, bitcast=True)


@device_function
def _dither(ticks, STRIDE: tl.constexpr, bits):
    return ((ticks * STRIDE).to(tl.uint32, bitcast=True) >> (32 - bits)).to(tl.int32, bitcast=True)


@device_function
def _root(square_bits):
    return _floats((square_bits >> 1) + 0x1FC00000)


@device_function
def _join_weight(weight, residual, WEIGHT: tl.constexpr):
    """`weight` holds a half weight's bits, extended by its sign."""
    magnitude = weight & 0x7FFF
    fine = tl.maximum((magnitude << 8) + residual, 0)
    if WEIGHT == tl.bfloat16:  # noqa: SIM300
        size = tl.where(magnitude < 0x7F80, fine << 8, magnitude << 16)
    else:
        subnormal = _bits(_floats((fine << 5) + (113 << 23)) - _FP16_TINY)
        size = tl.where(fine < (1 << 18), subnormal, (fine << 5) + (112 << 23))
        size = tl.where(magnitude < 0x7C00, size, magnitude << 13 | 0x7F800000)
    return _floats(size | (weight >> 15 << 31))


@device_function
def _split_weight(value, ticks, WEIGHT: tl.constexpr):
    position = _bits(value) & 0x7FFFFFFF
    if WEIGHT == tl.bfloat16:  # noqa: SIM300
        fine = (tl.where(value == value, position, 0x7FC00000) + _dither(ticks, _RESIDUAL_STRIDE, 8)) >> 8
    else:
        size = _floats(position)
        position = tl.where(size < _FP16_TINY, _bits(size + _FP16_TINY) - (1 << 23), position) - (112 << 23)
        position = tl.where(value == value, tl.minimum(position, 0x7C00 << 13), 0x7E00 << 13)
        fine = (position + _dither(ticks, _RESIDUAL_STRIDE, 5)) >> 5
    return ((fine + 128) >> 8 | (_bits(value) >> 31 << 15)).to(tl.int16), fine.to(tl.int8)


@device_function
def _update_coded(
    addresses, settings, block, width, GRAD: tl.constexpr, WEIGHT: tl.constexpr, ALIGNED: tl.constexpr
):
    factor, kept, step_size, correction, beta1, rate1, beta2, rate2, eps, floor, step = settings
    per_row = ((width + _BLOCK - 1) // _BLOCK).to(tl.int32)
    lanes, left = tl.arange(0, _BLOCK), (block % per_row).to(tl.int64) * _BLOCK
    begin = (block // per_row).to(tl.int64) * width + left
    count = tl.minimum(width - left, _BLOCK).to(tl.int32)
    if ALIGNED:  # This tells the compiler that 8 elements in a run are all there, or all absent.
        begin, count = begin // 8 * 8, count // 8 * 8
    at, mask = begin + lanes, lanes < count
    means = _pointer(addresses[3], tl.int8, ALIGNED) + at
    squares = _pointer(addresses[4], tl.uint8, ALIGNED) + at
    fields = _pointer(addresses[5], tl.int16, False) + block.to(tl.int64) * _FIELDS

    # Decode, and take Adam's step.
    grad = _load(_pointer(addresses[0], GRAD, ALIGNED) + at, mask) * factor
    square = tl.load(squares, mask=mask, other=0).to(tl.int32)
    mean = tl.load(means, mask=mask, other=0).to(tl.float32)
    scale = tl.load(fields).to(tl.int32)
    least = tl.load(fields + 1).to(tl.int32)
    old_floor = tl.load(fields + 2).to(tl.int32)
    shift = tl.load(fields + 3).to(tl.int32)
    ticks = tl.load(fields + 4).to(tl.int32) + step + lanes
    bits = tl.where(square > 0, (least << 16) + ((square - 1) << shift), old_floor << 16)
    first = beta1 * (mean * _floats(scale << 16) * _root(bits)) + rate1 * grad
    second = _floats(tl.where(square > 0, bits, tl.minimum(old_floor << 16, floor)))
    second = beta2 * second + rate2 * grad * grad
    change = step_size * first / (tl.sqrt(second) * correction + eps)
    if WEIGHT == tl.float32:  # noqa: SIM300
        weights = _pointer(addresses[1], tl.float32, ALIGNED) + at
        tl.store(weights, _load(weights, mask) * kept - change, mask=mask)
    else:
        weights = _pointer(addresses[1], tl.int16, ALIGNED) + at
        residuals = _pointer(addresses[2], tl.int8, ALIGNED) + at
        weight = tl.load(weights, mask=mask, other=0).to(tl.int32)
        value = _join_weight(weight, tl.load(residuals, mask=mask, other=0).to(tl.int32), WEIGHT)
        rounded, residual = _split_weight(value * kept - change, ticks, WEIGHT)
        tl.store(weights, rounded, mask=mask)
        tl.store(residuals, residual, mask=mask)

    # Drop as few bits of the second moments as lets them fit a byte.
    valid = (tl.abs(first) < _MAX_MEAN) & (second < _MAX_SQUARE)
    bits = tl.where(valid, _bits(second), 0)
    present = bits >= floor
    most = tl.maximum(tl.max(bits), floor)
    least = tl.min(tl.where(present, bits, most))
    shift = 16
    for candidate in tl.static_range(16, 23):
        shift += (((most - least) >> candidate) > _MAX_SPAN).to(tl.int32)
    cut = (bits + _dither(ticks, _SQUARE_STRIDE, shift.to(tl.uint32))) >> shift
    tl.store(squares, tl.where(present, cut - (least >> shift) + 1, 0).to(tl.uint8), mask=mask)

    # Divide the first moments by their roots, which gives all of a block one range.
    ratio = tl.where(valid, first, 0.0) / _root(tl.where(present, cut << shift, floor))
    largest = tl.max(tl.abs(ratio))
    scale = (_bits(tl.maximum(largest * _MEAN_STEP, _MIN_SCALE)) >> 16) + 1
    noise = _dither(ticks, _MEAN_STRIDE, 16).to(tl.float32) * (1 / 65536)
    tl.store(means, tl.floor(ratio * (1.0 / _floats(scale << 16)) + noise).to(tl.int8), mask=mask)
    tl.store(fields, scale.to(tl.int16))
    tl.store(fields + 1, (least >> shift << (shift - 16)).to(tl.int16))
    tl.store(fields + 2, (floor >> 16).to(tl.int16))
    tl.store(fields + 3, shift.to(tl.int16))


@triton.jit
def compact_adamw_kernel(
    table,
    chunks,
    divisor,
    skipped,
    rate,
    GRAD: tl.constexpr,
    WEIGHT: tl.constexpr,
    CHUNK: tl.constexpr,
):
    # The high half of a chunk's entry is its row, and the low half its place in the tensor.
    chunk = tl.load(chunks + tl.program_id(0))
    row, start = table + (chunk >> 32) * _COLUMNS, (chunk & 0x7FFFFFFF).to(tl.int32) * CHUNK
    grads, weights, lows = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    firsts, seconds, fields = tl.load(row + 3), tl.load(row + 4), tl.load(row + 5)
    addresses = grads, weights, lows, firsts, seconds, fields
    width, turns = tl.load(row + 8), tl.minimum(tl.load(row + 9).to(tl.int32) - start, CHUNK)
    if skipped is not None:
        turns = tl.where(tl.load(skipped), 0, turns)

    # The settings are in fp64, because 1 - 0.999 has few right digits in fp32.
    step = tl.load(tl.load(row + 6).to(tl.pointer_type(tl.float32))).to(tl.float64) + 1
    lr, log_beta1, log_beta2 = _setting(row, 12), _setting(row, 13), _setting(row, 14)
    if rate is not None:
        lr = tl.load(rate).to(tl.float64)
    signed = tl.load(row + 10).to(tl.float32)
    if divisor is not None:
        signed *= tl.load(divisor)
    step_size, root = (
        (lr / (1 - tl.exp(step * log_beta1))).to(tl.float32),
        tl.sqrt(1 - tl.exp(step * log_beta2)),
    )
    beta1, rate1 = tl.exp(log_beta1).to(tl.float32), (1 - tl.exp(log_beta1)).to(tl.float32)
    beta2, rate2 = tl.exp(log_beta2).to(tl.float32), (1 - tl.exp(log_beta2)).to(tl.float32)
    eps, shrink = _setting(row, 15).to(tl.float32), lr * _setting(row, 16)

    if fields == 0:  # Its moments are fp32.
        plain = signed, step_size, root.to(tl.float32), rate1, beta2, rate2, eps, 0.0, shrink.to(tl.float32)
        for turn in range(turns):
            at = (start + turn).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
            _update_block(addresses, plain, at, at < width, GRAD, WEIGHT, False)
    else:
        settings = (
            1.0 / signed,
            (1 - shrink).to(tl.float32),
            step_size,
            (1 / root).to(tl.float32),
            beta1,
            rate1,
            beta2,
            rate2,
            eps,
            tl.load(row + 11).to(tl.int32),
            step.to(tl.int32),
        )
        # Wide loads need aligned rows, which an odd width lacks, as may a gradient in DDP's buckets.
        if ((grads | weights | lows | firsts | seconds | width * 2) & 15) == 0:
            for turn in range(turns):
                _update_coded(addresses, settings, start + turn, width, GRAD, WEIGHT, True)
        else:
            for turn in range(turns):
                _update_coded(addresses, settings, start + turn, width, GRAD, WEIGHT, False)


def _settings(settings: Settings) -> tuple[float, ...]:
    """Columns 10 to 16 of the table."""
    lr, beta1, beta2, eps, decay, maximize = settings
    logs = [math.log(beta) if beta else -math.inf for beta in (beta1, beta2)]
    lr = 0.0 if isinstance(lr, Tensor) else lr
    return -1 if maximize else 1, codes.floor_for(beta2, eps), lr, *logs, eps, decay


def _tables(rows: Sequence[tuple[Row, tuple[float, ...]]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The kernel's `table` and `chunks`, in one upload."""
    packed, counts = bytearray(), []
    for row, settings in rows:
        size, width = row.weight.numel(), row.width
        blocks = size // width * cdiv(width, codes.BLOCK)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in row]
        packed += _ROW.pack(*addresses, size, width, blocks, *settings)
        counts.append(cdiv(blocks, CHUNK))
    return _with_chunks(torch.frombuffer(packed, dtype=torch.int64), counts, device)


def launch(
    launcher: Launcher, batches: Sequence[Batch], divisor: Tensor | None, skipped: Tensor | None
) -> None:
    """Update the rows, whose `step` is not counted here. Groups share a launch unless `lr` is on the GPU."""
    launches: dict[tuple[Any, ...], list[tuple[Row, tuple[float, ...]]]] = {}
    for settings, rows in batches:
        lr, columns = settings.lr if isinstance(settings.lr, Tensor) else None, _settings(settings)
        for row in rows:
            launches.setdefault((row.grad.dtype, row.weight.dtype, lr), []).append((row, columns))
    for (grad, weight, lr), members in launches.items():
        table, chunks = _tables(members, launcher.device)
        scalars = divisor, skipped, None if lr is None else lr.to(launcher.device)
        constants = _TYPES[grad], _TYPES[weight], CHUNK
        arch = launcher.target.arch  # Each gets the fewest registers with which it does not spill.
        options = {"num_warps": 1, "maxnreg": 128 if arch < 100 else 144 if arch < 120 else 168}
        launcher.launch(compact_adamw_kernel, len(chunks), table, chunks, *scalars, *constants, **options)
