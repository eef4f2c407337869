# mypy: allow-untyped-defs, allow-incomplete-defs
"""The steps that the Triton kernels share, and their few detours round faults of Triton's interpreter."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from precision_kit.kernels import arithmetic, tiles

INTERPRETED = bool(triton.knobs.runtime.interpret)

_INTERPRETED = tl.constexpr(INTERPRETED)
_MAY_FUSE = tl.constexpr(tiles.triton_version() < (3, 7) and not INTERPRETED)
_LOW_SIGNS = tl.constexpr(arithmetic.ROTATION_SIGNS & 0xFFFFFFFF)  # Both halves fit a signed int32.
_HIGH_SIGNS = tl.constexpr(arithmetic.ROTATION_SIGNS >> 32)
_MIN_SCALE = tl.constexpr(arithmetic.MIN_SCALE)


def device_function(function):
    """`triton.jit` for a function that kernels call. The interpreter is quicker with a plain one."""
    return function if INTERPRETED else triton.jit(function)


@device_function
def _operand(x):
    """`x` as `tl.dot` can take it. The interpreter cannot multiply bf16."""
    if _INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x


@device_function
def widen(x):
    return _operand(x).to(tl.float32)


@device_function
def narrow(x, dtype: tl.constexpr):
    """Round fp32 to `dtype`, half to even. The interpreter's own cast to bf16 truncates."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@device_function
def rounded_product(a, b):
    """`a * b` in fp32, rounded before anything is added to it.

    From sm_100 on, the assembler of Triton 3.6 fuses paired products with the sums that follow, in spite of
    `enable_fp_fusion=False`. It leaves a single product alone.
    """
    if _MAY_FUSE and cuda_capability_geq(10, 0):
        product = tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1)
    else:
        product = a * b
    return product


@device_function
def _from_bits(bits, dtype: tl.constexpr):
    """The matrix for a tile of `dtype` to be multiplied by: fp16 for fp16, bf16 for the others."""
    return _operand(bits.to(tl.int16).to(tl.float16 if dtype == tl.float16 else tl.bfloat16, bitcast=True))


@device_function
def rotation_for(rotate, dtype: tl.constexpr):
    """`D @ H / 8`, or the identity if `rotate` is 0.

    Multiplying by the identity is exact and hides behind the loads, so one kernel serves both recipes.
    """
    i, j = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    if rotate != 0:
        # H[i, j] is negative where i & j has odd parity. Bit i of `hadamard` says so, for i below 32.
        hadamard = (j & 1) * -0x55555556 ^ (j >> 1 & 1) * -0x33333334 ^ (j >> 2 & 1) * -0x0F0F0F10
        hadamard ^= (j >> 3 & 1) * -0x00FF0100 ^ (j >> 4 & 1) * -0x00010000
        signs = tl.where(i < 32, hadamard ^ _LOW_SIGNS, hadamard ^ -(j >> 5) ^ _HIGH_SIGNS)
        matrix = _from_bits(signs >> (i & 31) << 15 | (0x3000 if dtype == tl.float16 else 0x3E00), dtype)
    else:
        matrix = _from_bits(tl.where(i == j, 0x3C00 if dtype == tl.float16 else 0x3F80, 0), dtype)
    return matrix


@device_function
def rotation_of_rows(rotate, dtype: tl.constexpr, GROUP: tl.constexpr):
    """`rotation_for`, or with a GROUP all of ConvRot that stays inside a block, which is its own inverse.

    A group of 256 takes one more step, across its four blocks. Block `b` becomes half of the sum of the
    blocks `b`, `b ^ 1` and `b ^ 2`, less half of block `b ^ 3`.
    """
    if GROUP == 0:
        matrix = rotation_for(rotate, dtype)
    else:
        xor = tl.arange(0, 64)[:, None] ^ tl.arange(0, 64)[None, :]
        threes = xor & (xor >> 1)  # Each digit 3 in base 4 changes the sign.
        sign = (threes ^ (threes >> 2) ^ (threes >> 4)) & 1
        if GROUP == 16:
            bits = tl.where(xor < 16, sign << 15 | (0x3400 if dtype == tl.float16 else 0x3E80), 0)
        else:
            bits = sign << 15 | (0x3000 if dtype == tl.float16 else 0x3E00)
        matrix = _from_bits(bits, dtype)
    return matrix


@device_function
def _leading_bits(x):
    return (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


@device_function
def split(tile):
    """Tiles of 16-bit values that add up to `tile`. The 24 bits of fp32 take three, the smallest first."""
    if tile.dtype == tl.float32:
        high = _leading_bits(tile)
        rest = tile - high
        middle = _leading_bits(rest)
        parts = narrow(rest - middle, tl.bfloat16), narrow(middle, tl.bfloat16), narrow(high, tl.bfloat16)
    else:
        parts = (tile,)
    return parts


@device_function
def multiply_parts(parts, matrix, TRANSPOSED: tl.constexpr):
    """`multiply` of the tile that `split` was given, or of its transpose."""
    product = None
    for index in tl.static_range(len(parts)):
        product = tl.dot(_operand(tl.trans(parts[index]) if TRANSPOSED else parts[index]), matrix, product)
    return product


@device_function
def multiply(tile, matrix):
    """`tile @ matrix` in fp32, on tensor cores, with no bit lost from values above 2^-110."""
    return multiply_parts(split(tile), matrix, False)


@device_function
def absmax_bits(values):
    """The bits of each row's largest magnitude. As integers they sort NaN above inf, so no max drops it."""
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1)


@device_function
def largest_of(absmax):
    """The largest of a vector, as a vector of one. Triton 3.6 cannot compile a scalar here for sm_100."""
    return tl.max(absmax[:, None], axis=0)


@device_function
def scale_and_inverse(absmax):
    """From the result of `absmax_bits`: the scale to store, and the factor that makes codes."""
    scale = tl.div_rn(absmax.to(tl.float32, bitcast=True), 127.0)
    scale = tl.where(scale < _MIN_SCALE, _MIN_SCALE, scale)
    return tl.where(absmax == 0, 0.0, scale), tl.div_rn(1.0, scale)


@device_function
def to_codes(values, inverse):
    """Round half to even: adding 1.5 * 2^23 leaves the integer in the low bits."""
    return (rounded_product(values, inverse[:, None]) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
