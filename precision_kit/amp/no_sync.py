"""Notices a backward pass that DistributedDataParallel will not average.

Unscaling it would set each rank's own gradient aside, where no later all-reduce reaches it, and the
replicas would drift apart. Such a pass must stay scaled on the model, as with `delay_unscale=True`.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from precision_kit._torch_private import join_config, running_ddp

# For each wrapper that ran since the last `scale_loss`: whether any of those passes will be averaged.
_will_average: "weakref.WeakKeyDictionary[DistributedDataParallel, bool]" = weakref.WeakKeyDictionary()


def note_forward() -> None:
    """Called inside the model's forward pass, the only place from which its wrapper can be seen."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        wrapper = running_ddp()
        if wrapper is not None:
            _will_average[wrapper] = _will_average.get(wrapper, False) or wrapper.require_backward_grad_sync


def joined_wrappers(weights: Iterable[Tensor]) -> list[DistributedDataParallel]:
    """Those under a `Join` that hold any of these weights, and have run since `ran_under_no_sync`."""
    ids = set(map(id, weights))
    return [w for w in _will_average if join_config(w) and not ids.isdisjoint(map(id, w.parameters()))]


def ran_under_no_sync(weights: Iterable[Tensor]) -> bool:
    """Whether any of these weights did, since the last call."""
    local = {id(p) for wrapper, will in _will_average.items() if not will for p in wrapper.parameters()}
    _will_average.clear()
    return bool(local) and any(id(weight) in local for weight in weights)
