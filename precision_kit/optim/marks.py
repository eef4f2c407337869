"""Marks on gradients, which say whose backward pass left them and whether they carry a loss scale.

A mark holds the gradient's version, so it also shows whether anyone has changed the gradient since. It
lives on the gradient, so that no reference keeps a cleared one in memory. It is a tuple of plain numbers,
so that a saved gradient still loads with `weights_only=True`.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from precision_kit._tensors import is_capturing, local_shard
from precision_kit._torch_private import not_compiled, step_hooks, version_of
from precision_kit._warnings import warn_caller
from precision_kit.clipping.norms import tensor_norms
from precision_kit.clipping.parameters import weight_of
from precision_kit.optim.masters import optimizer_params

_MARK = "_precision_kit_mark"

_NOBODY, APEX = 0, 1  # The owners of a gradient outside the optimizer, and of all that `amp` unscales.
new_owner: Callable[[], int] = itertools.count(2).__next__

# By id: the optimizers that a step engine runs, and the others that have been seen to step.
_managed: "weakref.WeakValueDictionary[int, Optimizer]" = weakref.WeakValueDictionary()
_unmanaged: "weakref.WeakValueDictionary[int, Optimizer]" = weakref.WeakValueDictionary()


def gradients_of(params: Iterable[Tensor]) -> list[Tensor]:
    return [grad for param in params if (grad := param.grad) is not None]


def weight_gradients(params: Iterable[Tensor]) -> list[Tensor]:
    return gradients_of(map(weight_of, params))


def all_zero(params: Iterable[Tensor]) -> bool:
    """Return True if no gradient of these parameters' weights has an element other than zero.

    This waits for the device, unless there are no gradients.
    """
    grads = weight_gradients(params)
    return not grads or not tensor_norms(grads, 1.0, grads[0].device).any()


def mark(grads: Iterable[Tensor], owner: int = _NOBODY, scaled: bool = False) -> None:
    for grad in grads:
        setattr(grad, _MARK, (owner, version_of(grad), scaled))


def has_mark(grad: Tensor) -> bool:
    return hasattr(grad, _MARK)


def is_unchanged(grad: Tensor, owner: int) -> bool:
    """Whether this gradient is as `owner` left it."""
    return getattr(grad, _MARK, ())[:2] == (owner, version_of(grad))


def scaled_by_others(params: Iterable[Tensor], owner: int | None, edited_too: bool = False) -> list[Tensor]:
    """The parameters whose gradient on the model carries a loss scale that is not `owner`'s."""
    found = []
    for param in params:
        if (grad := weight_of(param).grad) is not None:
            marked_by, version, scaled = getattr(grad, _MARK, (None, None, False))
            if scaled and marked_by != owner and (edited_too or version == version_of(grad)):
                found.append(param)
    return found


def any_nonzero(params: Sequence[Tensor]) -> bool:
    """`not all_zero(params)`, except that a CUDA graph's capture, which cannot read, gets False."""
    return bool(params) and not is_capturing(params[0].device) and not all_zero(params)


def add_managed(optimizer: Optimizer) -> None:
    _managed[id(optimizer)] = optimizer


@not_compiled
def warn_if_scaled(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Warn if a plain optimizer is about to step on gradients that carry another one's loss scale.

    This is a hook before every optimizer's step. An optimizer that shares its groups with one of ours is
    taken to be part of that one.
    """
    managed = {id(group["params"]) for each in list(_managed.values()) for group in each.param_groups}
    if any(id(group["params"]) in managed for group in optimizer.param_groups):
        return
    _unmanaged[id(optimizer)] = optimizer
    if any(map(callable, (*args[1:], *kwargs.values()))):  # A closure makes the gradients anew.
        return
    if any_nonzero(scaled_by_others(optimizer_params(optimizer), None)):
        warn_caller(
            f"{type(optimizer).__name__}.step() is about to use gradients that are multiplied by another "
            "optimizer's loss scale. Wrap both, as in AmpOptimizer([first, second], model), or pass both to "
            "amp.initialize and amp.scale_loss. If the gradients are not wanted, call zero_grad() first."
        )


@torch.no_grad()
def _versions(param: Tensor) -> tuple[int, ...]:
    """Return numbers that change when the gradient does. FSDP2 writes only to its local shard."""
    return () if (grad := param.grad) is None else (id(grad), version_of(grad), version_of(local_shard(grad)))


@contextlib.contextmanager
def marking_others(optimizer: Optimizer, model: nn.Module | None, own: Sequence[Tensor]) -> Iterator[None]:
    """After the scaled backward pass in this block, mark the gradients that it left outside `own`.

    It looks at the parameters of `model` and of every known optimizer. The first use registers
    `warn_if_scaled`.
    """
    if warn_if_scaled not in step_hooks(optimizer):
        register_optimizer_step_pre_hook(warn_if_scaled)
    known = [each for each in (*_managed.values(), *_unmanaged.values()) if each is not optimizer]
    params = itertools.chain(() if model is None else model.parameters(), *map(optimizer_params, known))
    others = {id(weight): weight for weight in map(weight_of, params) if weight.requires_grad}
    for param in own:
        others.pop(id(weight_of(param)), None)
    before = [(weight, _versions(weight), getattr(weight.grad, _MARK, None)) for weight in others.values()]
    try:
        yield
    finally:
        for weight, versions, old in before:
            new = getattr(weight.grad, _MARK, None)
            claimed = new is not None and new is not old  # By an optimizer that shares this pass.
            if _versions(weight) != versions and not claimed:
                mark(gradients_of([weight]), scaled=True)
