"""When a weight's products are taken over: while a `forward` runs that may compute them.

Such a `forward` is wrapped by `scoped`. A layer whose weight is read meanwhile is on *loan* until it returns.
A lent Parameter stays the same object, and only has another class for that time.
"""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from precision_kit._torch_private import saved_tensors_hooks


class LentParameter(nn.Parameter):
    """The base of a lent Parameter's class. Code that builds its like, as `deepcopy`, gets a plain one."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)


def is_plain(tensor: object) -> bool:
    """Whether this is a Parameter that holds all of its own values."""
    return type(tensor) is nn.Parameter or isinstance(tensor, LentParameter)


class Loan:
    """One loan of a layer's weight. Threads and nested scopes each have their own."""

    running: ClassVar[dict[int, list["Loan"]]] = collections.defaultdict(list)  # By id of layer and weight.
    _lock = threading.RLock()

    def __init__(self, layer: Any, name: str, cls: type[LentParameter]) -> None:
        self.layer, self.name, self.weight, self.cls = layer, name, layer._parameters.get(name), cls
        with self._lock:
            for owner in (layer, self.weight):
                self.running[id(owner)].append(self)
            if is_plain(self.weight):
                self.weight.__class__ = cls

    def end(self) -> None:
        with self._lock:
            for owner in (self.layer, self.weight):
                self.running[id(owner)].remove(self)
                if not self.running[id(owner)]:
                    del self.running[id(owner)]
                    if isinstance(owner, LentParameter):
                        owner.__class__ = nn.Parameter  # type: ignore[assignment]


class _Scope(threading.local):
    loans: dict[tuple[int, int, str], Loan] | None = None  # None outside any scope.
    hooks: Any = None  # The saved-tensors hooks under which the scope began.


scope = _Scope()


def scoped(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a `forward` so that the int8 layers whose weights it reads are on loan while it runs."""

    @functools.wraps(forward)
    def scoped_forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # The compiler gets operands that need no loan.
            return forward(*args, **kwargs)
        outer, loans = (scope.loans, scope.hooks), dict[Any, Loan]()
        try:
            scope.loans, scope.hooks = loans, saved_tensors_hooks()
            return forward(*args, **kwargs)
        finally:
            scope.loans, scope.hooks = outer
            for loan in loans.values():
                loan.end()

    return scoped_forward


def last_through_recomputation(layer: Any, name: str, cls: type[LentParameter]) -> None:
    """A checkpoint that began inside the scope repeats a product outside it: lend until it is freed."""
    if scope.loans is not None and (hooks := saved_tensors_hooks()) not in (None, scope.hooks):
        with contextlib.suppress(TypeError):  # No checkpoint has a hook that takes no weak reference.
            weakref.ref(hooks[1])
            weakref.finalize(hooks[1], Loan(layer, name, cls).end)
