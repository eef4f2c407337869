"""The norm of the whole logical model: every element once, and the same value on every rank."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from precision_kit._tensors import redistributed_grad, to_device
from precision_kit.clipping.layout import Layout
from precision_kit.clipping.norms import tensor_norms
from precision_kit.distributed import collective_device


def _reduce(values: Sequence[Tensor], norm_type: float) -> Tensor:
    stacked = torch.stack(list(values))
    return stacked.amax() if norm_type == math.inf else stacked.sum()


def _all_reduce(values: Sequence[Tensor], norm_type: float, group: "dist.ProcessGroup") -> list[Tensor]:
    device = values[0].device
    message = to_device(torch.stack(list(values)), collective_device(group, device))
    dist.all_reduce(message, dist.ReduceOp.MAX if norm_type == math.inf else dist.ReduceOp.SUM, group)
    return list(to_device(message, device).unbind())


def _across_ranks(norms: Tensor, layout: Layout, norm_type: float) -> Tensor:
    """One all-reduce per group carries the sums of the parts that differ across it, and two flags."""
    power = 1.0 if norm_type == math.inf else norm_type
    # NaN travels as a flag, because a MAX all-reduce may drop it.
    flags = [norms.isinf().any().double(), norms.isnan().any().double()]
    terms, zero = norms.nan_to_num(0.0, 0.0).pow(power).unbind(), norms.new_zeros(())
    sums = {
        spread: _reduce([zero, *(terms[position] for position in positions)], norm_type)
        for spread, positions in layout.parts.items()
    }
    for ranks, group in layout.groups.items():
        spreads = [spread for spread in sums if ranks in spread]
        received = _all_reduce([*flags, *(sums[spread] for spread in spreads)], norm_type, group)
        flags = received[:2]
        sums.update(zip(spreads, received[2:], strict=True))
    total = _reduce([zero, *sums.values()], norm_type)
    if layout.stage_group is not None:
        *flags, total = _all_reduce([*flags, total], norm_type, layout.stage_group)
    return total.pow(1 / power).masked_fill(flags[0] > 0, math.inf).masked_fill(flags[1] > 0, math.nan)


@torch.no_grad()
def measure_gradients(
    params: Sequence[Tensor], layout: Layout, norm_type: float, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The total norm, and this rank's norm of each gradient, in fp64 on `device`.

    The total is non-finite if any gradient is, on any rank, whether or not it counts in the norm.
    """
    norms = tensor_norms([redistributed_grad(param) for param in params], norm_type, device)
    if params and not layout.spans_ranks and len(layout.parts.get(frozenset(), ())) == len(params):
        return torch.linalg.vector_norm(norms, norm_type), norms
    return _across_ranks(norms, layout, norm_type), norms


def norm_dtype(params: Sequence[Tensor]) -> torch.dtype:
    wide = any(param.dtype in (torch.float64, torch.complex128) for param in params)
    return torch.float64 if wide else torch.float32
