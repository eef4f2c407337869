"""Notices two things that leave no other sign, by giving tensors a subclass for a while.

One is code that looks for gradients on masters while they are still on the model. The other is a foreach op
that writes to sharded gradients, as torch's clip does: torch counts no such write.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from precision_kit._tensors import is_dtensor
from precision_kit._torch_private import map_tensors


def _watched_class(base: type[Tensor], on_use: "weakref.WeakMethod[Callable[[], None]]") -> type[Tensor]:
    """A subclass that calls `on_use` before `.grad` is read or set."""
    plain: Any = base.grad

    def watched(access: Callable[..., Any]) -> Callable[..., Any]:
        def method(master: Tensor, *value: Any) -> Any:
            if (notify := on_use()) is not None:
                notify()
            return access(master, *value)

        return method

    def as_base(name: str) -> Callable[..., Any]:
        def method(master: Tensor, *args: Any) -> Any:
            master.__class__ = base
            return getattr(master, name)(*args)

        return method

    def dispatch(cls: type[Tensor], func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an operator on plain DTensors. torch 2.9 refuses a view whose class is not its base's."""
        with contextlib.ExitStack() as stack:

            def as_plain(master: Tensor) -> None:
                stack.callback(setattr, master, "__class__", cls)
                master.__class__ = base

            map_tensors(cls, as_plain, (args, kwargs))
            if (name := func.overloadpacket.__name__).startswith("_foreach") and name.endswith("_"):
                torch.autograd.graph.increment_version(args[0])
            return func(*args, **(kwargs or {}))

    members: dict[str, Any] = {name: as_base(name) for name in ("__reduce_ex__", "__deepcopy__")}
    if base is not Tensor:
        members["__torch_dispatch__"] = classmethod(dispatch)
    grad = property(watched(plain.__get__), watched(plain.__set__))
    functions = {"__torch_function__": torch.nn.Parameter.__torch_function__}  # Results stay plain.
    return type(base.__name__, (base,), {"__slots__": (), "grad": grad, **members, **functions})


class Watch:
    """Calls `on_use`, a bound method that it does not keep alive, when a watched master's `.grad` is used."""

    def __init__(self, on_use: Callable[[], None]) -> None:
        self._watched: list[tuple[weakref.ref[Tensor], type[Tensor]]] = []
        self._class = functools.cache(functools.partial(_watched_class, on_use=weakref.WeakMethod(on_use)))

    def watch(self, masters: Iterable[Tensor], grads: Iterable[Tensor] = ()) -> None:
        """Watch these masters, and those of the gradients that are sharded."""
        self.release()
        sharded = [grad for grad in grads if type(grad) is not Tensor and is_dtensor(grad)]
        for tensor in (*masters, *sharded):
            if (base := type(tensor)) is Tensor or is_dtensor(tensor):
                self._watched.append((weakref.ref(tensor), base))
                tensor.__class__ = self._class(base)

    def release(self) -> None:
        while self._watched:
            reference, base = self._watched.pop()
            if (tensor := reference()) is not None:
                tensor.__class__ = base

    def __del__(self) -> None:
        self.release()
