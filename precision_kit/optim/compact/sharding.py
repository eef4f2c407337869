"""How a sharded weight's state is spread over the ranks, so that each block lies whole on one of them."""

import math
from typing import Any

import torch
from torch import Tensor

from precision_kit._tensors import is_dtensor
from precision_kit.kernels.compact_codes import BLOCK, blocks_shape


def state_placements(param: Any, coded: bool) -> tuple[Any, ...] | None:
    """The weight's own, but with the first dimension for a shard that would cut a block. None if not sharded.

    So the state as a whole never depends on how it is sharded, and can be resharded like any tensor.
    """
    if not is_dtensor(param):
        return None
    if not coded:
        return tuple(param.placements)
    from torch.distributed.tensor import Shard

    lead = len(blocks_shape(param.shape)) - 2
    dims = [getattr(placement, "dim", -1) for placement in param.placements]
    ways = math.prod(size for size, dim in zip(param.device_mesh.shape, dims, strict=True) if dim == lead)
    whole = param.shape[lead] % ways == 0 and math.prod(param.shape[lead:]) % (ways * BLOCK) == 0
    return tuple(
        placement if dim < lead or (dim == lead and (whole or ways == 1)) else Shard(0)
        for placement, dim in zip(param.placements, dims, strict=True)
    )


def placed(value: Any, param: Any, placements: tuple[Any, ...] | None) -> Tensor:
    """A whole or sharded tensor, contiguous and with these placements on the weight's mesh and device."""
    if is_dtensor(value):
        if placements and (value.device_mesh, tuple(value.placements)) == (param.device_mesh, placements):
            return value.to(param.device).resolve_neg().contiguous()
        value = value.full_tensor()
    if placements:
        from torch.distributed.tensor import distribute_tensor

        # A shard may be a view, which would keep the whole tensor alive.
        value = distribute_tensor(value, param.device_mesh, placements, src_data_rank=None).clone()
    return value.to(param.device).resolve_neg().contiguous()


def resharded(tensor: Any, placements: tuple[Any, ...] | None) -> Tensor:
    """A weight or a gradient with these placements. It is the tensor itself if it has them."""
    if placements is None or tuple(tensor.placements) == placements:
        return tensor
    return tensor.redistribute(placements=placements).to(tensor.device)


def zeros(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(like, dtype=dtype, memory_format=torch.contiguous_format)
