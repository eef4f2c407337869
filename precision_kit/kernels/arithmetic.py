"""The constants that define the int8 arithmetic. Every backend computes with these."""

import torch

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# The summed dimension is zero-padded to a multiple of this, and rotated in blocks of it.
BLOCK = 64

# Bit i is set where element i of a block changes sign before the Hadamard transform.
# One random draw. Stored codes mean nothing without it, so it never changes.
ROTATION_SIGNS = 0x1D85901E1B3FD57A

Rotation = int
"""0 or False for none, 1 or True for ours, or the size of a group of ConvRot, which is ComfyUI's rotation.

That is a Kronecker power of `(1 - 2 * eye(4).flip(0)) / 2`. Only a row's codes take it, and only where its
size divides their width. Codes by column then take ours.
"""
CONVROT_GROUPS = (256, 64, 16)

# The least scale of a row that is not all zero: the least normal fp32, whose reciprocal is finite.
MIN_SCALE = 2.0**-126

# A sum of this many products of any two int8 values fits an int32.
MAX_INT32_TERMS = 127 * 1024


def scaled_dtype(dtype: torch.dtype) -> torch.dtype:
    """What an input is rounded to after its input scale: as wide as it was, with a range that holds it."""
    return torch.float32 if dtype == torch.float32 else torch.bfloat16


def cdiv(count: int, size: int) -> int:
    """How many pieces of `size` cover `count`."""
    return (count + size - 1) // size


def padded(length: int) -> int:
    """The width of the codes of a row of `length` values."""
    return cdiv(length, BLOCK) * BLOCK


def group_of(rotate: Rotation) -> int:
    """The size of ConvRot's groups, or 0 for any other rotation."""
    return rotate if rotate > 1 else 0
