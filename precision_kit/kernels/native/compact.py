"""`CompactAdamW`'s step over any number of tensors in one native call."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from precision_kit.kernels.compact_codes import floor_for
from precision_kit.kernels.compact_rows import Batch
from precision_kit.kernels.native.launcher import Launcher
from precision_kit.kernels.native.library import DTYPES

_ROW = struct.Struct("13q5d")  # A `CompactRow` of `csrc/compact.h`.


def launch(batches: Sequence[Batch], divisor: Tensor | None, skipped: Tensor | None) -> None:
    """Update the rows, unless `skipped`. Their `step` is not counted here."""
    table = bytearray()
    for settings, rows in batches:
        shared = settings.maximize, floor_for(settings.beta2, settings.eps), *settings[:5]
        for row in rows:
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in row]
            dtypes = DTYPES[row.grad.dtype], DTYPES[row.weight.dtype]
            table += _ROW.pack(*addresses, row.weight.numel(), row.width, *dtypes, *shared)
    if table:
        packed = torch.frombuffer(table, dtype=torch.uint8)
        Launcher().launch("compact_adamw", packed, len(table) // _ROW.size, divisor, skipped)
