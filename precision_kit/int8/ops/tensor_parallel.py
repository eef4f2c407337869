"""The int8 product of DTensors, as `ColwiseParallel` and `RowwiseParallel` make them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


class _Layout(NamedTuple):
    """How each tensor of a product lies along one dimension of the device mesh."""

    x: Placement
    x_grad: Placement
    weight_grad: Placement
    bias: Placement
    bias_grad: Placement
    out: Placement


def _layout(x: Placement, weight: Placement, last: int) -> _Layout:
    whole, partial = Replicate(), Partial()
    if weight == Shard(0):  # Each rank makes some of the outputs.
        return _Layout(whole, partial, weight, Shard(0), Shard(0), Shard(last))
    if weight == Shard(1):  # Each rank sums over some of the inputs.
        return _Layout(Shard(last), Shard(last), weight, whole, whole, partial)
    if weight != whole:
        raise ValueError(f"The weight is placed as {weight}: an int8 layer takes Shard or Replicate.")
    if type(x) is Shard and x.dim != last:  # Each rank has some of the tokens.
        return _Layout(x, x, partial, whole, partial, x)
    return _Layout(whole, whole, whole, whole, whole, whole)


def sharded_linear(
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor], x: Tensor, weight: DTensor, bias: Tensor | None
) -> DTensor:
    """Return `F.linear(x, weight, bias)` of DTensors, with `linear` multiplying this rank's shards.

    Each shard is quantized with scales of its own, so int8 adds no communication.
    """
    mesh = weight.device_mesh
    if not isinstance(x, DTensor) or x.device_mesh != mesh or not isinstance(bias, (DTensor, type(None))):
        raise TypeError(
            f"The layer's weight is a DTensor on {mesh}, so its input and bias must be too. Call the module "
            "that fully_shard or parallelize_module was given, and not its forward method or a part of it."
        )
    layouts = (_layout(*pair, x.dim() - 1) for pair in zip(x.placements, weight.placements, strict=True))
    x_at, x_grad, weight_grad, bias_at, bias_grad, out_at = zip(*layouts, strict=True)
    local_x = x.redistribute(placements=x_at).to_local(grad_placements=x_grad)
    if bias is not None:
        bias = bias.redistribute(placements=bias_at).to_local(grad_placements=bias_grad)
        if any(place.is_partial() and mesh.get_local_rank(dim) for dim, place in enumerate(out_at)):
            bias = bias - bias.detach()  # Only one term of the sum adds it, and every rank gets its gradient.
    out = linear(local_x, weight.to_local(grad_placements=weight_grad), bias)
    shape = torch.Size((*x.shape[:-1], weight.shape[0]))
    stride = tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))
    return DTensor.from_local(out, mesh, out_at, shape=shape, stride=stride)
