"""A copy of a model without memory, on which a load can be tried."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy


def meta_like(value: Any) -> Tensor:
    """A tensor on the meta device with the shape and dtype of `value`."""
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def meta_clone(module: nn.Module) -> nn.Module:
    """A module that loads as `module` does, but into tensors without memory."""
    twin = object.__new__(type(module))
    vars(twin).update(
        {k: copy.copy(v) if type(v) in (dict, list, set) else v for k, v in vars(module).items()}
    )
    params = {
        n: p if p is None or is_lazy(p) else nn.Parameter(meta_like(p), False)
        for n, p in module._parameters.items()
    }
    buffers = {n: b if b is None or is_lazy(b) else meta_like(b) for n, b in module._buffers.items()}
    children = {name: None if child is None else meta_clone(child) for name, child in module._modules.items()}
    hooks = {  # A hook that is given its module must be given this one.
        key: functools.partial(vars(hook)["hook"], twin) if getattr(hook, "with_module", False) else hook
        for key, hook in module._load_state_dict_pre_hooks.items()
    }
    vars(twin).update(
        _parameters=params, _buffers=buffers, _modules=children, _load_state_dict_pre_hooks=hooks
    )
    return twin
