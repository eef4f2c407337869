"""Stops a plain optimizer from stepping on gradients that carry the loss scale of one of ours.

A scaled pass marks the gradients that it leaves outside its own optimizers. One hook before every
optimizer's step looks for those marks. It is there from the first scaled pass until our last optimizer goes.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from precision_kit._masters import optimizer_params, weights_of
from precision_kit._tensors import gradients_of, is_capturing, local_shard
from precision_kit._torch_private import (
    checkpointed_function,
    fsdp_groups,
    inside_backward,
    not_compiled,
    versions_of,
)
from precision_kit.optim.guards import marks
from precision_kit.optim.guards.interception import any_is_running
from precision_kit.optim.masters.substitution import with_nested

_lock = threading.RLock()  # Reentrant, because a finalizer can run anywhere.
_managed: dict[int, set[int]] = {}  # By the id of an optimizer of ours: the ids of those who run it.
_handles: list[RemovableHandle] = []
_in_open_passes: dict[int, Collection[int]] = {}  # The ids of the weights that each is about to reach.


def add_managed(optimizer: Optimizer, runner: object) -> None:
    """While `runner` lives, it checks this optimizer's gradients itself."""
    with _lock:
        _managed.setdefault(id(optimizer), set()).add(id(runner))
    weakref.finalize(runner, _remove_managed, id(optimizer), id(runner))


def _remove_managed(optimizer: int, runner: int) -> None:
    with _lock:
        _managed[optimizer].discard(runner)
        if not _managed[optimizer]:
            del _managed[optimizer]
        if not _managed and _handles:
            _handles.pop().remove()


@not_compiled
def refuse_if_scaled(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """The hook. An optimizer that holds one of ours is taken to do no more than call it."""
    if id(optimizer) in _managed or any_is_running():
        return
    name, weights = type(optimizer).__name__, weights_of(optimizer_params(optimizer))
    if inside_backward() and any(id(w) in ids for ids in list(_in_open_passes.values()) for w in weights):
        raise RuntimeError(
            f"{name}.step() was called during a backward pass whose gradients carry a loss scale, "
            "before they could be unscaled or checked. Step after the pass, through an AmpOptimizer."
        )
    scaled = marks.scaled_by_others(weights)
    if not scaled or any(map(callable, (*args[1:], *kwargs.values()))):  # A closure makes them anew.
        return
    if not any(id(each) in _managed for each in with_nested(optimizer)) and marks.any_nonzero(scaled):
        raise RuntimeError(
            f"{name}.step() would use gradients that are multiplied by another optimizer's loss scale. Wrap "
            "both, as in AmpOptimizer([first, second], model), or pass both to amp.initialize and "
            "amp.scale_loss. If the gradients are not wanted, call zero_grad() first."
        )


def _leaves_behind(root: Any, model: nn.Module | None) -> dict[int, Tensor]:
    """The tensors that a pass from this autograd node may leave a gradient on, by id.

    A custom Function can hide some, as a reentrant checkpoint does. Then all of `model`'s count.
    """
    leaves: list[Tensor] = []
    hiding: dict[int, object] = {}
    seen, nodes = {root, None}, [root]
    for node in nodes:
        edges = node.next_functions
        for parent, _ in edges:
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
        if isinstance(node, BackwardCFunction):
            function = checkpointed_function(node)
            function = function.func if isinstance(function, functools.partial) else function
            module = getattr(function, "__self__", function)
            hiding.update({id(model): model, id(module): module})
        elif not edges and hasattr(node, "variable"):
            leaves.append(node.variable)
    for module in hiding.values():
        leaves += module.parameters() if isinstance(module, nn.Module) else ()
    return dict(zip(map(id, leaves), leaves, strict=True))


def _unmark_when_cleared(weight: Tensor, grad: Tensor) -> None:
    """A gradient that is zeroed in place keeps its mark, so the next pass to reach the weight looks."""
    reference = weakref.ref(grad)

    def look(_: Tensor) -> None:
        marked = reference()
        if marked is not None and marks.scale_mark(marked):
            if is_capturing(marked.device) or local_shard(marked).any():
                return
            marks.unmark([marked])
        handle.remove()

    look.__torch_unserializable__ = True  # type: ignore[attr-defined]
    handle = weight.register_hook(look)


def _state(weight: Tensor) -> tuple[object, object]:
    grad = weight.grad
    return (id(grad), versions_of(gradients_of([weight]))), marks.scale_mark(grad)


@contextlib.contextmanager
def marking_others(root: Any, model: nn.Module | None, own: Collection[int]) -> Iterator[list[Tensor]]:
    """Round a scaled pass from the node `root`: mark the gradients that it leaves outside the ids in `own`.

    Yields the tensors that may get those.
    """
    with _lock:
        if not _handles:
            _handles.append(register_optimizer_step_pre_hook(refuse_if_scaled))
    leaves = {} if root is None else _leaves_behind(root, model)
    others = {key: leaf for key, leaf in leaves.items() if key not in own and leaf.requires_grad}
    for group in fsdp_groups() if others else ():
        others.update({id(shard): shard for shard, whole in group.leaves() if id(whole) in others})
    before = [(weight, *_state(weight)) for weight in others.values()]
    _in_open_passes[id(before)] = leaves.keys() | others.keys()
    try:
        yield list(others.values())
    finally:
        del _in_open_passes[id(before)]
        for weight, version, mark in before:
            new_version, new_mark = _state(weight)
            # A new mark is that of an optimizer that shares this pass.
            if (grad := weight.grad) is not None and new_version != version and new_mark in (None, mark):
                marks.mark_scaled([grad])
                if new_mark is None:
                    _unmark_when_cleared(weight, grad)
