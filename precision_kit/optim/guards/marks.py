"""What is known of a gradient: whether it carries a loss scale, has changed, or must not be used.

Marks live on the gradient, so that no reference keeps a cleared one in memory. They are plain numbers, so
that a saved gradient still loads with `weights_only=True`.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from precision_kit._tensors import gradients_of, is_capturing, local_shards
from precision_kit._torch_private import versions_of, viewed_tensor
from precision_kit.clipping.norms import tensor_norms

_SCALED, _SERIAL = "_precision_kit_scaled", "_precision_kit_serial"

new_number: Callable[[], int] = itertools.count(1).__next__


def all_zero(holders: Iterable[Tensor]) -> bool:
    """Whether these tensors' gradients are all zero. This waits for the device, unless there are none."""
    grads = gradients_of(holders)
    return not grads or not tensor_norms(grads, 1.0, grads[0].device).any()


def any_nonzero(holders: Sequence[Tensor]) -> bool:
    """`not all_zero(holders)`, except that a CUDA graph's capture, which cannot read, gets False."""
    return bool(holders) and not is_capturing(holders[0].device) and not all_zero(holders)


def mark_scaled(grads: Iterable[Tensor], owner: int = 0) -> None:
    """Say that these carry a loss scale. `owner` is the number of whoever will divide by it, if anyone."""
    mark = (owner, new_number())
    for grad in grads:
        grad.__dict__[_SCALED] = mark


def unmark(grads: Iterable[Tensor]) -> None:
    for grad in grads:
        grad.__dict__.pop(_SCALED, None)


def scale_mark(grad: Tensor | None) -> object:
    """None, unless the gradient carries a loss scale. Each marking gives another value."""
    return None if grad is None else grad.__dict__.get(_SCALED)


def scaled_by_others(weights: Iterable[Tensor], owner: int | None = None) -> list[Tensor]:
    """The weights whose gradient carries a loss scale that is not `owner`'s."""
    return [
        weight
        for weight in weights
        if (grad := weight.grad) is not None and grad.__dict__.get(_SCALED, (owner,))[0] != owner
    ]


@torch.no_grad()
def _buffers(holders: Iterable[Tensor]) -> set[int]:
    grads = local_shards(gradients_of(holders))
    return {grad.untyped_storage().data_ptr() for grad in grads if grad.layout == torch.strided} - {0}


def share_a_buffer(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> bool:
    """Whether gradients of both lie in one buffer, as under DDP and FSDP2. They then share a version."""
    buffers = _buffers(theirs)
    return bool(buffers) and not buffers.isdisjoint(_buffers(ours))


class Stamps:
    """Remembers which gradient each tensor had, and its version, so that changes by other hands show."""

    def __init__(self) -> None:
        self._stamps: dict[int, tuple[int, int]] = {}  # By the id of the gradient's holder.
        self._norms: Tensor | None = None

    @staticmethod
    def _take(holders: Iterable[Tensor]) -> dict[int, tuple[int, int]]:
        grads = {id(holder): grad for holder in holders if (grad := holder.grad) is not None}
        serials = [grad.__dict__.setdefault(_SERIAL, new_number()) for grad in grads.values()]
        return dict(zip(grads, zip(serials, versions_of(grads.values()), strict=True), strict=True))

    def record(self, holders: Sequence[Tensor], others_write: bool = False) -> None:
        """Take the gradients as they are now for unchanged.

        If `others_write` to a buffer that they lie in, a change is confirmed by the norm.
        """
        self._stamps, self._norms = self._take(holders), None
        if others_write and (grads := gradients_of(holders)):
            self._norms = tensor_norms(grads, 2.0, grads[0].device)

    def changed(self, holders: Sequence[Tensor], after_forward: bool = False) -> list[Tensor]:
        """The holders whose gradient was written, replaced, added or dropped since `record`.

        `after_forward` allows for DDP, whose forward pass can move gradients into new buckets.
        """
        before, now = self._stamps, self._take(holders)
        if before == now:
            return []
        changed = [holder for holder in holders if before.get(id(holder)) != now.get(id(holder))]
        kept = {id(h): grad for h in changed if id(h) in before and (grad := h.grad) is not None}
        same: set[int] = set()
        if kept and self._norms is not None and not is_capturing(self._norms.device):
            norms = tensor_norms(list(kept.values()), 2.0, self._norms.device)
            old, new = (map(repr, each.tolist()) for each in (self._norms, norms))  # So that NaN equals NaN.
            recorded = dict(zip(before, old, strict=True))
            same = {key for key, norm in zip(kept, new, strict=True) if recorded[key] == norm}
        elif after_forward and dist.is_available() and dist.is_initialized():
            same = {k for k, g in kept.items() if before[k][0] != now[k][0] and viewed_tensor(g) is not g}
        return [holder for holder in changed if id(holder) not in same]


class Suspects:
    """Weights whose gradients are known to be wrong until they are cleared, by the error that says why."""

    def __init__(self) -> None:
        self._weights: dict[str, dict[int, Tensor]] = {}

    def add(self, reason: str, weights: Sequence[Tensor]) -> None:
        if weights:
            self._weights.setdefault(reason, {}).update(zip(map(id, weights), weights, strict=True))

    def add_edited(self, reason: str, weights: Sequence[Tensor]) -> None:
        """`add` those whose change no earlier reason explains."""
        known = self._weights.values()
        self.add(reason, [weight for weight in weights if not any(id(weight) in each for each in known)])

    def acquit(self, reason: str) -> None:
        self._weights.pop(reason, None)

    def clear(self) -> None:
        self._weights = {}

    def reason(self, held_back: Callable[[], Collection[int]] = tuple) -> str | None:
        """Forget those that have been cleared, and return the latest reason that still holds.

        `held_back` gives the ids of the weights that have a gradient somewhere other than in `.grad`.
        """
        for reason, weights in reversed(list(self._weights.items())):
            if any_nonzero(list(weights.values())) or not weights.keys().isdisjoint(held_back()):
                return reason
            unmark(gradients_of(weights.values()))
            del self._weights[reason]
        return None
