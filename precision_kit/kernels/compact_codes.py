"""The codes in which `CompactAdamW` stores its state. The kernels and the stored format follow this file.

Each code is cut from a float's own bits, so it decodes exactly. Each is rounded with a dither that advances
by an irrational stride in every step, so that changes far below one code add up instead of vanishing.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from precision_kit.kernels.arithmetic import cdiv

BLOCK = 256

# What a block's five int16 hold. The first three are the high halves of fp32 numbers. The state has them as
# ten bytes, because neither NCCL nor Gloo can send int16.
SCALE, LEAST, FLOOR, SHIFT, PHASE = range(5)
FIELDS = 5

# The fractions of sqrt(2), sqrt(3) and the golden ratio, times 2^32.
RESIDUAL_STRIDE, MEAN_STRIDE, SQUARE_STRIDE = 0x6A09E667, 0xBB67AE85, 0x9E3779B9

# Past these, and so also if they are inf or NaN, an element's moments are stored as zeros.
MAX_MEAN, MAX_SQUARE = 2.0**60, 2.0**120
MIN_SCALE, MEAN_STEP = 2.0**-40, 1 / 126.99  # The margin keeps a dithered code within 127.
MAX_SPAN = 252  # Rounding both ends outwards adds two codes, and code 0 is taken.

_FP16_TINY = 2.0**-14


class _Half(NamedTuple):
    """A half dtype. A magnitude's *position* is its bits in that dtype, followed by `extra` more."""

    extra: int
    inf: int


_HALVES = {torch.bfloat16: _Half(16, 0x7F80), torch.float16: _Half(13, 0x7C00)}


def _bits(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def _floats(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def blocks_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """A row is the fewest last dimensions that fill a block, or else all but the first dimension."""
    lead = next((at for at in range(len(shape) - 1, 0, -1) if math.prod(shape[at:]) >= BLOCK), 1)
    return *shape[:lead], cdiv(math.prod(shape[lead:]), BLOCK), 2 * FIELDS


def new_blocks(shape: Sequence[int], device: torch.device) -> Tensor:
    """The blocks of a weight whose moments are zero. A block's phase is a hash of its index."""
    blocks = torch.zeros(blocks_shape(shape), dtype=torch.uint8, device=device)
    fields = blocks.view(torch.int16).view(-1, FIELDS)
    fields[:, PHASE] = (torch.arange(len(fields), device=device) * SQUARE_STRIDE >> 17) & 0x7FFF
    return blocks


def floor_for(beta2: float, eps: float) -> int:
    """The bits of the power of two that stands for any second moment below it, with code 0.

    A gradient of `eps / 128` reaches it in one step, so it cannot move Adam's divisor by 1%. The zeros and
    the dying elements of a block then cost the others no precision.
    """
    exponent = math.floor(math.log2(1 - beta2) + 2 * math.log2(eps) - 14)
    return min(max(exponent, -120), 0) + 127 << 23


def in_blocks(matrix: Tensor) -> Tensor:
    """(rows, width) as (rows, blocks, 256), padded with zeros."""
    return F.pad(matrix, (0, -matrix.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))


def dither(blocks: Tensor, step: Tensor, stride: int) -> Tensor:
    """24 bits for each element, from its place in its block, the block's phase and the step."""
    ticks = blocks[..., PHASE, None].long() + torch.arange(BLOCK, device=blocks.device) + step.long()
    return ((ticks * stride >> 8) & 0xFFFFFF).int()


def _position(values: Tensor, dtype: torch.dtype) -> Tensor:
    size, (extra, inf) = values.abs(), _HALVES[dtype]
    position = _bits(size)
    if dtype == torch.float16:  # Its subnormal numbers are evenly spaced, as the binade above them is.
        position = torch.where(size < _FP16_TINY, _bits(size + _FP16_TINY) - (1 << 23), position) - (
            112 << 23
        )
    return torch.where(values.isnan(), (inf << extra) + (1 << 22), position.clamp_max(inf << extra))


def join_weight(weight: Tensor, residual: Tensor, break_ties: bool = False) -> Tensor:
    """The fp32 value of a half weight and its next 8 bits. With `break_ties` it rounds to the weight."""
    extra, inf = _HALVES[weight.dtype]
    magnitude = weight.view(torch.int16).int() & 0x7FFF
    position = ((magnitude << 8) + residual).clamp_min(0) << extra - 8
    if break_ties:
        position += (residual == -128) & (magnitude > 0)
    size = _floats(position)
    if weight.dtype == torch.float16:
        subnormal = _floats(position + (113 << 23)) - _FP16_TINY
        size = torch.where(position < 1 << 23, subnormal, _floats(position + (112 << 23)))
    return torch.where(magnitude < inf, size.copysign(weight), weight)


def split_weight(values: Tensor, dtype: torch.dtype, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Round fp32 values to 8 bits more than `dtype` has. Returns the nearest weights, and the rest."""
    dropped = _HALVES[dtype].extra - 8
    fine = (_position(values, dtype) + (noise >> 24 - dropped)) >> dropped
    weight = (fine + 128 >> 8) | (_bits(values) >> 16 & -0x8000)
    return weight.short().view(dtype), fine.to(torch.int8)


def residual_of(master: Tensor, dtype: torch.dtype) -> Tensor:
    """The residual that comes nearest to an fp32 master, beside the weight that the master rounds to."""
    dropped = _HALVES[dtype].extra - 8
    gap = _position(master, dtype) - _position(master.to(dtype).float(), dtype)
    return (gap + (1 << dropped - 1) >> dropped).clamp(-128, 127).to(torch.int8)


def _root(square_bits: Tensor) -> Tensor:
    """The unit of an element's mean: the root of its second moment to within 7%, by halving the bits."""
    return _floats((square_bits >> 1) + 0x1FC00000)


def decode_moments(mean: Tensor, square: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Adam's two moments in fp32. The codes are (..., 256), and `blocks` is (..., 5)."""
    scale, least, floor, shift, _ = blocks.int().split(1, -1)
    bits = torch.where(square > 0, (least << 16) + (square.int() - 1 << shift), floor << 16)
    return mean * _floats(scale << 16) * _root(bits), _floats(bits)


def encode_moments(
    first: Tensor, second: Tensor, blocks: Tensor, step: Tensor, floor: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of `decode_moments`. Only the phases are taken from `blocks`."""
    valid = (first.abs() < MAX_MEAN) & (second < MAX_SQUARE)
    first, bits = first.where(valid, 0.0), _bits(second).where(valid, 0)
    present = bits >= floor
    most = bits.amax(-1, True).clamp_min(floor)
    least = bits.where(present, most).amin(-1, True)
    shift = torch.full_like(most, 16)
    for candidate in range(16, 23):
        shift += most - least >> candidate > MAX_SPAN
    least = least >> shift << shift
    bits = bits + (dither(blocks, step, SQUARE_STRIDE) >> 24 - shift) >> shift << shift
    square = ((bits - least >> shift) + 1).where(present, 0)

    ratio = first / _root(bits.where(present, floor))
    scale = (_bits((ratio.abs().amax(-1, True) * MEAN_STEP).clamp_min(MIN_SCALE)) >> 16) + 1
    noise = (dither(blocks, step, MEAN_STRIDE) >> 8).float() * 2.0**-16
    mean = (ratio * _floats(scale << 16).reciprocal() + noise).floor()
    fields = scale, least >> 16, torch.full_like(least, floor >> 16), shift, blocks[..., PHASE, None]
    return mean.to(torch.int8), square.to(torch.uint8), torch.cat(fields, -1).short()
