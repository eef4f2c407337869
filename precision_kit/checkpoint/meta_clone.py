"""A copy of a model without memory, on which a load can be tried."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from precision_kit._torch_private import copy_for_loading


def meta_like(value: Any) -> Tensor:
    """A tensor on the meta device with the shape and dtype of `value`."""
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def meta_clone(module: nn.Module) -> nn.Module:
    """A module that loads as `module` does, but into tensors without memory."""

    def replace(tensor: Tensor) -> Tensor:
        if is_lazy(tensor):
            return tensor
        return (
            nn.Parameter(meta_like(tensor), False) if isinstance(tensor, nn.Parameter) else meta_like(tensor)
        )

    return copy_for_loading(module, replace)
