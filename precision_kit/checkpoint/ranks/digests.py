"""Checksums by which the ranks learn what they hold in common, without sending it."""

import functools
import hashlib
import io
from typing import Any

import torch
from torch import Tensor

from precision_kit._values import is_dense

_ROW_BYTES = 1 << 14


def digest(value: Any) -> bytes:
    """A checksum of the `repr` of `value`, which must hold no tensors."""
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).digest()[:16]


@functools.cache
def _factors(device: torch.device) -> Tensor:
    """A 64-bit number for each 32-bit word of a row: arbitrary, but the same in every process."""
    return torch.frombuffer(bytearray(hashlib.shake_128().digest(2 * _ROW_BYTES)), dtype=torch.int64).to(
        device
    )


def _summary(tensor: Tensor) -> bytes:
    """The bytes as rows of words, each reduced on its device to a weighted sum.

    Plain sums would not do: they are equal for permutation matrices, and for many constant tensors.
    """
    data = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    data = data.as_strided(data.shape, (1,)).view(torch.uint8)  # One element may have any stride.
    whole = len(data) - len(data) % _ROW_BYTES
    if whole:
        aligned = data if data.storage_offset() % 4 == 0 else data.clone()
        rows = aligned[:whole].view(torch.int32).view(-1, _ROW_BYTES // 4)
        blocks = rows.split(32 if data.is_cpu else 1024)  # The products fit the cache, or take 32 MB.
        sums = [block.long().mul_(_factors(data.device)).sum(1).view(torch.uint8) for block in blocks]
        data = torch.cat([*sums, data[whole:]])
    return data.cpu().numpy().tobytes()


def tensor_digest(tensor: Tensor) -> bytes:
    """A checksum of a tensor's shape, dtype and values, computed on its device."""
    if is_dense(tensor):
        content = _summary(tensor)
    else:
        buffer = io.BytesIO()
        torch.save(tensor if tensor.is_meta else tensor.cpu(), buffer)
        content = buffer.getvalue()
    return hashlib.sha256(digest((tensor.shape, tensor.dtype)) + content).digest()[:16]
