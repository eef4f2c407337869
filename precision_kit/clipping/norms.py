"""The norm of each gradient on this rank, from one read of it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from precision_kit._tensors import indices_by_device_and_dtype, local_shard, to_device

# On a CPU, one fp32 sum over a large tensor is 1% off and an fp64 sum is slow.
# fp32 norms of short rows, combined in fp64, are both right and fast.
_CPU_ROW = 4096
_CPU_LARGE = 16 * _CPU_ROW


def _real_values(grad: Tensor) -> Tensor:
    grad = local_shard(grad)
    if grad.is_sparse:  # Repeated indices must be summed first, and in fp16 the sum can overflow.
        grad = grad.to(torch.promote_types(grad.dtype, torch.float32)).coalesce().values()
    elif grad.layout != torch.strided:
        grad = grad.values()
    return grad.abs() if grad.is_complex() else grad


def _row_norms(values: Tensor, norm_type: float) -> Tensor:
    """A short fp32 vector that has the same norm as `values`."""
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True)).contiguous()
    if (tail := values.numel() % _CPU_ROW) == 0:
        return torch.linalg.vector_norm(values.view(-1, _CPU_ROW), norm_type, dim=1, dtype=torch.float32)
    flat = values.view(-1)
    return torch.cat([_row_norms(flat[:-tail], norm_type), flat[-tail:]])


@torch.no_grad()
def tensor_norms(grads: Sequence[Tensor | None], norm_type: float, device: torch.device) -> Tensor:
    """An fp64 vector on `device` with the norm of this rank's part of each gradient; 0 for None."""
    if not grads:
        return torch.zeros(0, dtype=torch.float64, device=device)
    norms = [torch.zeros((), dtype=torch.float64, device=device)] * len(grads)
    rows_serve = norm_type in (1, 2, math.inf)  # Higher powers leave fp32's range.
    positions, batch = [], []
    for position, grad in enumerate(grads):
        if grad is None or (values := _real_values(grad)).numel() == 0:
            continue
        if values.is_cpu and rows_serve and values.numel() > _CPU_LARGE and values.dtype != torch.float64:
            values = _row_norms(values, norm_type)
        positions.append(position)
        batch.append(values)
    for (source, _), indices in indices_by_device_and_dtype(batch).items():
        results = torch._foreach_norm([batch[index] for index in indices], norm_type, dtype=torch.float64)
        if source != device:
            results = to_device(torch.stack(results), device).unbind()
        for index, norm in zip(indices, results, strict=True):
            norms[positions[index]] = norm
    return torch.stack(norms)
