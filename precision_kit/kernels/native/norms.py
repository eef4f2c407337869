"""The L2 norms of any number of CPU tensors in one native call."""

import array
from collections.abc import Sequence

import torch
from torch import Tensor

from precision_kit._tensors import PLAIN_TYPES, has_memory
from precision_kit.kernels.native.launcher import Launcher
from precision_kit.kernels.native.library import DTYPES, may_bypass_torch


def fit(tensors: Sequence[Tensor]) -> bool:
    """Whether `l2_norms` can take these tensors, which share a device and a dtype and are not empty."""
    return (
        tensors[0].dtype in DTYPES
        and may_bypass_torch(tensors[0].device)
        and set(map(type, tensors)).issubset(PLAIN_TYPES)
        and all(map(has_memory, tensors))
    )


def l2_norms(tensors: Sequence[Tensor]) -> Tensor:
    """An fp64 vector with the norm of each contiguous tensor."""
    table, launcher = array.array("q"), Launcher()
    for tensor in tensors:
        table.extend((tensor.data_ptr(), tensor.numel(), DTYPES[tensor.dtype]))
    norms = launcher.empty((len(tensors),), torch.float64)
    launcher.launch("norms", table.buffer_info()[0], len(tensors), norms)
    return norms
