"""What the Adam kernels work on: a row of tensors for each parameter."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_kit._tensors import HALF_DTYPES, PLAIN_TYPES, has_memory


class Row(NamedTuple):
    """One parameter's tensors. The last four are its state, under torch's names."""

    grad: Tensor
    weight: Tensor
    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor  # Unused without amsgrad.
    step: Tensor

    def fits(self) -> bool:
        """Whether the kernel can take these: it walks their memory in step, from the first address on."""
        grad, weight, master, first, second, largest, step = self
        return (
            set(map(type, self)).issubset(PLAIN_TYPES)
            and weight.dtype in HALF_DTYPES
            and grad.dtype in (weight.dtype, torch.float32)
            and master.dtype == first.dtype == second.dtype == largest.dtype == step.dtype == torch.float32
            and len(set(map(Tensor.get_device, self))) == 1
            and grad.shape == weight.shape == master.shape == first.shape == second.shape == largest.shape
            and not grad.is_neg()
            and (has_memory(grad) or not grad.numel())
            and (all(map(Tensor.is_contiguous, self)) or _is_dense_in_one_order(self[:-1]))
        )


Batch = tuple[Mapping[str, Any], Sequence[Row]]
"""A parameter group of torch's Adam, which gives the settings, and the rows to update with them."""


def _is_dense_in_one_order(tensors: Sequence[Tensor]) -> bool:
    order = sorted(range(tensors[0].dim()), key=tensors[0].stride, reverse=True)
    return all(tensor.permute(order).is_contiguous() for tensor in tensors)
