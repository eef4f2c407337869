"""The state dict of a model whose weights `initialize` has cast."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit._tensors import HALF_DTYPES
from precision_kit._torch_private import version_of
from precision_kit._warnings import warn_caller

# For each model: empty tensors that share the version counters of the copies it last gave out.
_given_out: "weakref.WeakKeyDictionary[nn.Module, list[tuple[Tensor, int]]]" = weakref.WeakKeyDictionary()


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def _watch(copy: Tensor) -> tuple[Tensor, int]:
    probe = copy.detach()
    probe.data = copy.new_empty(0)
    return probe, version_of(probe)


def widen_state(model: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """A state-dict hook that gives fp32 copies of half tensors, as apex did, except under `keep_vars=True`.

    A moving average that writes into these copies, as timm's does, never changes the model. The next call
    warns of that.
    """
    if any(version_of(probe) != version for probe, version in _given_out.pop(model, ())):
        warn_caller(
            "This half model's state_dict() holds fp32 copies, so writing into them did not change the "
            "model. Use load_state_dict, and copy a model for a moving average before amp.initialize."
        )
    own = set(map(id, itertools.chain(model.parameters(), model.buffers())))
    copies = []
    for key, value in state.items():
        if key.startswith(prefix) and isinstance(value, Tensor) and id(value) not in own:
            state[key] = copy = widen(value)
            if copy is not value and type(copy) is Tensor and not copy.is_sparse and not copy.is_inference():
                copies.append(copy)
    if not torch.compiler.is_compiling() and not torch.jit.is_tracing():
        _given_out[model] = list(map(_watch, copies))
