"""Adam and AdamW over any number of tensors in one native call."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from precision_kit.kernels.adam_rows import Batch
from precision_kit.kernels.native.launcher import Launcher
from precision_kit.kernels.native.library import DTYPES

_ROW = struct.Struct("12q6d")  # An `AdamRow` of `csrc/adam.h`.


def launch(batches: Sequence[Batch], divisor: Tensor | None, skipped: Tensor) -> None:
    """Update the rows and count their step, unless `skipped`."""
    table = bytearray()
    for group, rows in batches:
        decay, flags = group["weight_decay"], (bool(group["amsgrad"]), bool(group["maximize"]))
        decays = (0.0, decay) if group["decoupled_weight_decay"] else (decay, 0.0)
        settings = [float(value) for value in (group["lr"], *group["betas"], group["eps"], *decays)]
        for row in rows:
            dtypes = DTYPES[row.grad.dtype], DTYPES[row.weight.dtype]
            table += _ROW.pack(*map(Tensor.data_ptr, row), row.master.numel(), *dtypes, *flags, *settings)
    if table:
        scalars = None if divisor is None else divisor.float(), skipped.bool()
        Launcher().launch(
            "adam", torch.frombuffer(table, dtype=torch.uint8), len(table) // _ROW.size, *scalars
        )
