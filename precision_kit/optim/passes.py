"""Notices where the backward passes over an optimizer's weights begin and end, whoever starts them."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from precision_kit._tensors import HALF_DTYPES, is_dtensor, outside_autocast
from precision_kit._torch_private import (
    FsdpGroup,
    after_outermost_backward,
    fsdp_groups,
    inside_backward,
    is_zero_tensor,
    not_compiled,
    will_accumulate,
)
from precision_kit.optim.masters.sums import Fp32Sums


class _Unfinished(Exception):
    """Closes the context of a pass that raised."""


def _on_gradient(reference: "weakref.ref[Passes]", key: int, grad: Tensor | None) -> Tensor | None:
    if (passes := reference()) is not None and (passes.reached is not None or passes.begin_plain(key)):
        if key in passes.reached:  # type: ignore[operator]
            passes.sums.reached_again(passes.leaves[key][0])
        passes.reached.add(key)  # type: ignore[union-attr]
    return torch.zeros_like(grad) if grad is not None and is_zero_tensor(grad) else None  # We write to it.


@not_compiled
def _on_gathered(reference: "weakref.ref[Passes]", index: int, *_: object) -> None:
    if (passes := reference()) is not None:
        passes.listen_to_group(index)


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


class Passes:
    """Keeps a hook on each weight. A *plain* pass is one that did not start from a loss given to us.

    Attributes:
        plain_pass: Gives the context in which a plain pass runs. Its object is not kept alive.
        all_matter: Whether a plain pass matters even if no weight is in half precision.
        leaves: By its id, each tensor that autograd sees, with its weight. They differ under FSDP2.
        reached: The ids of the leaves that the open pass has reached, or None between passes.
    """

    def __init__(self, sums: Fp32Sums) -> None:
        self.sums, self.all_matter = sums, False
        self.plain_pass: weakref.WeakMethod[Callable[[], AbstractContextManager[Any]]] | None = None
        self.leaves: dict[int, tuple[Tensor, Tensor]] = {}
        self.reached: set[int] | None = None
        self._ids: list[int] = []
        self._any_half = False
        self._fsdp: list[FsdpGroup] = []
        self._waiting: dict[int, list[RemovableHandle]] = {}  # For the groups that have not run yet.
        self._end: weakref.ref[Callable[..., None]] | None = None
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles)

    def listen(self, weights: Sequence[Tensor]) -> None:
        """Hook these weights and no others. This is quick if they are those of the last call."""
        self._any_half = not {weight.dtype for weight in weights}.isdisjoint(HALF_DTYPES)
        # `isinstance` would make a Python call into Parameter's metaclass for each weight.
        ids = [id(weight) for weight in weights if not issubclass(type(weight), nn.UninitializedParameter)]
        if ids == self._ids:
            return
        _remove(self._handles)
        self._ids, self.leaves, self._waiting, own = ids, {}, {}, set(ids)
        for weight in weights:
            if id(weight) in own:
                self._hook(weight, weight)
        groups = fsdp_groups() if any(map(is_dtensor, weights)) else ()
        self._fsdp = [group for group in groups if any(id(shard) in own for shard, _ in group.leaves())]
        for index, group in enumerate(self._fsdp):
            hook = functools.partial(_on_gathered, weakref.ref(self), index)
            self._waiting[index] = [module.register_forward_pre_hook(hook) for module in group.modules]
            self._handles += self._waiting[index]
            self.listen_to_group(index)

    def listen_to_group(self, index: int) -> None:
        """Hook the whole parameters that FSDP2 makes in its first forward pass."""
        pairs = [(whole, shard) for shard, whole in self._fsdp[index].leaves() if whole is not None]
        if pairs and index in self._waiting:
            _remove(self._waiting.pop(index))
            for whole, shard in pairs:
                if id(shard) in self.leaves:
                    self._hook(whole, shard)

    def _hook(self, leaf: Tensor, weight: Tensor) -> None:
        self.leaves[id(leaf)] = leaf, weight
        if leaf.is_leaf and (leaf.is_floating_point() or leaf.is_complex()) and not leaf.is_inference():
            hook = functools.partial(_on_gradient, weakref.ref(self), id(leaf))
            hook.__torch_unserializable__ = True  # type: ignore[attr-defined]
            trainable = leaf.requires_grad  # A frozen weight takes no hook, but keeps one for when it thaws.
            self._handles.append(leaf.requires_grad_().register_hook(hook))
            leaf.requires_grad_(trainable)

    def reached_weights(self) -> list[Tensor]:
        return [self.leaves[key][1] for key in self.reached or () if key in self.leaves]

    def held_back(self) -> set[int]:
        """The ids of the weights whose gradients FSDP2 has not reduced yet."""
        return {id(weight) for group in self._fsdp for weight in group.unreduced()}

    def summing(self, weights: Sequence[Tensor], first: bool) -> AbstractContextManager[None]:
        """The context for a pass that adds to the half gradients on the model, or is the `first` to."""
        return self.sums.adding(weights, first, self._fsdp)

    @contextlib.contextmanager
    def running(self, context: AbstractContextManager[Any]) -> Iterator[None]:
        """Take all that reaches the weights in this block for one pass, which runs in `context`."""
        self.reached = set()
        try:
            with context:
                yield
                self._copy_inference_gradients()
        finally:
            self.reached = self._end = None

    def _copy_inference_gradients(self) -> None:
        """A gradient that was made in inference mode counts no edit, and takes none outside that mode."""
        for weight in self.reached_weights():
            if (grad := weight.grad) is not None and grad.is_inference():
                with torch.inference_mode(False):
                    weight.grad = grad.clone()

    def begin_plain(self, key: int) -> bool:
        """From a leaf's hook: begin a plain pass if it matters, and return whether it does."""
        matters = self.all_matter or self._any_half or self.leaves[key][0].dtype in HALF_DTYPES
        return matters and self._begin_plain(self.leaves[key][0])

    @not_compiled
    def _begin_plain(self, leaf: Tensor) -> bool:
        make = None if self.plain_pass is None else self.plain_pass()
        if make is None or not will_accumulate(leaf):
            return False
        self.begin_inside_backward(make())
        return True

    def begin_inside_backward(self, context: AbstractContextManager[Any]) -> None:
        """From a hook: begin a pass, and have it end with autograd's."""
        opened = [self.running(context)]

        @not_compiled
        def end(failed: bool = False) -> None:
            with outside_autocast(), contextlib.suppress(_Unfinished):
                if opened:
                    opened.pop().__exit__(*((_Unfinished, _Unfinished(), None) if failed else (None,) * 3))

        with outside_autocast():
            opened[0].__enter__()
        self._end = weakref.ref(end)  # If the pass raises, autograd drops `end`, which closes the context.
        after_outermost_backward(end)

    def close_failed(self) -> None:
        """Close a pass that raised, if autograd still holds on to it."""
        if self._end is not None and not inside_backward() and (end := self._end()) is not None:
            end(failed=True)
