"""The norm of each gradient on this rank, from one read of it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from precision_kit._tensors import indices_by_device_and_dtype, local_shard, to_device
from precision_kit.kernels import gpu_norms
from precision_kit.kernels.native import norms as native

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


def _contiguous(values: Tensor) -> Tensor:
    """The same values in any order, which is a copy only where they have gaps."""
    if values.is_contiguous():
        return values
    return values.permute(sorted(range(values.dim()), key=values.stride, reverse=True)).contiguous()


def _row_norms(values: Tensor, norm_type: float) -> Tensor:
    """A short fp32 vector that has the same norm as `values`."""
    values = _contiguous(values)
    if (tail := values.numel() % _CPU_ROW) == 0:
        return torch.linalg.vector_norm(values.view(-1, _CPU_ROW), norm_type, dim=1, dtype=torch.float32)
    flat = values.view(-1)
    return torch.cat([_row_norms(flat[:-tail], norm_type), flat[-tail:]])


def _norms_of_one_kind(batch: list[Tensor], norm_type: float) -> Tensor | Sequence[Tensor]:
    """The fp64 norm of each of these tensors, which share a device and a dtype."""
    if norm_type == 2 and (kernel := native if batch[0].is_cpu else gpu_norms).fit(batch):
        return kernel.l2_norms([t if t.is_contiguous() else _contiguous(t) for t in batch])
    # Higher powers leave fp32's range.
    if batch[0].is_cpu and batch[0].dtype != torch.float64 and norm_type in (1, 2, math.inf):
        batch = [_row_norms(values, norm_type) if values.numel() > _CPU_LARGE else values for values in batch]
    return torch._foreach_norm(batch, norm_type, dtype=torch.float64)


@torch.no_grad()
def tensor_norms(grads: Sequence[Tensor | None], norm_type: float, device: torch.device) -> Tensor:
    """An fp64 vector on `device` with the norm of this rank's part of each gradient; 0 for None."""
    if not grads:
        return torch.zeros(0, dtype=torch.float64, device=device)
    norms = [torch.zeros((), dtype=torch.float64, device=device)] * len(grads)
    positions, batch = [], []
    for position, grad in enumerate(grads):
        if grad is None:
            continue
        dense = type(grad) is Tensor and grad.layout is torch.strided and not grad.is_complex()
        if (values := grad if dense else _real_values(grad)).numel():
            positions.append(position)
            batch.append(values)
    for (source, _), indices in indices_by_device_and_dtype(batch).items():
        results = _norms_of_one_kind([batch[index] for index in indices], norm_type)
        if isinstance(results, Tensor) and len(results) == len(grads):
            return to_device(results, device)
        if source != device:
            results = to_device(torch.stack(list(results)), device).unbind()
        for index, norm in zip(indices, results, strict=True):
            norms[positions[index]] = norm
    return torch.stack(norms)
