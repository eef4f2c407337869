"""Routes the methods of one optimizer object through a handler. Its class is left alone."""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from precision_kit._torch_private import SCHEDULER_MARK, not_compiled
from precision_kit.optim.compact.optimizer import CompactAdamW


class _Running(threading.local):
    """The ids of the optimizers that are running a method of their own, on the engine's behalf."""

    ids: frozenset[int] = frozenset()


_running = _Running()


@contextlib.contextmanager
def running(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """In this block the optimizers' methods, but for `zero_grad`, are their own and can call each other."""
    before = _running.ids
    _running.ids = before.union(map(id, optimizers))
    try:
        yield
    finally:
        _running.ids = before


def is_running(optimizer: Optimizer) -> bool:
    return id(optimizer) in _running.ids


def any_is_running() -> bool:
    return bool(_running.ids)


class InterceptedMethod:
    """Stands in for a bound method, and calls `handler(optimizer, own_method, *args, **kwargs)`.

    Unless told to, it keeps neither the optimizer nor the handler's object alive, so deleting them frees
    their memory at once. When that object is gone, and in a copy or a pickle of the optimizer, the method
    is the optimizer's own again.
    """

    def __init__(self, optimizer: Optimizer, name: str, handler: Callable[..., Any], keep: bool) -> None:
        self._kept = (optimizer, handler) if keep else None
        self._optimizer, self._handler = weakref.ref(optimizer), weakref.WeakMethod(handler)
        self.__name__, self._earlier = name, vars(optimizer).get(name)
        if isinstance(self._earlier, InterceptedMethod) and self._earlier._handler() is None:
            self._earlier = self._earlier._earlier
        if hasattr(self._earlier, SCHEDULER_MARK):
            setattr(self, SCHEDULER_MARK, True)

    @property
    def __self__(self) -> Any:
        if (optimizer := self._optimizer()) is None:
            raise ReferenceError(f"The optimizer of this {self.__name__} is gone: keep a reference to it.")
        return optimizer

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The optimizer's own method. `inspect.signature` follows this."""
        return self._earlier or MethodType(getattr(type(self.__self__), self.__name__), self.__self__)

    @property
    def __func__(self) -> Callable[..., Any]:
        """A scheduler wraps this, and binds it again."""

        @functools.wraps(getattr(type(self.__self__), self.__name__))
        def function(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        return function

    @not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer, handler = self.__self__, self._handler()
        if handler is None or (is_running(optimizer) and self.__name__ != "zero_grad"):
            return self.__wrapped__(*args, **kwargs)
        return handler(optimizer, self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__name__)


def intercept(optimizer: Optimizer, name: str, handler: Callable[..., Any], keep: bool = False) -> None:
    """Route `optimizer.<name>` through `handler`, a bound method. With `keep`, it keeps both alive."""
    vars(optimizer)[name] = InterceptedMethod(optimizer, name, handler, keep)


def extra_methods(optimizer: Optimizer) -> list[str]:
    """The public methods that this optimizer has and `Optimizer` has not, such as `eval`."""
    kind = type(optimizer)
    names = [name for name in dir(kind) if not name.startswith("_") and not hasattr(Optimizer, name)]
    return [name for name in names if inspect.isfunction(inspect.getattr_static(kind, name))]


def moving_methods(optimizer: Optimizer) -> list[str]:
    """Those of `extra_methods` that may read gradients or move weights. `CompactAdamW`'s do neither."""
    passive = vars(CompactAdamW) if isinstance(optimizer, CompactAdamW) else ()
    return [name for name in extra_methods(optimizer) if name not in passive]


def has_class_step(optimizer: Optimizer) -> bool:
    """Whether `optimizer.step` does what its class's does: nobody but a scheduler has wrapped it."""
    step = vars(optimizer).get("step")
    while isinstance(step, InterceptedMethod):
        step = step._earlier
    return step is None or getattr(step, "__globals__", {}).get("__name__") == "torch.optim.lr_scheduler"
