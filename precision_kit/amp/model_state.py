"""The state dict of a model whose weights `initialize` has cast."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit._tensors import HALF_DTYPES, take_changes_, widen
from precision_kit._torch_private import map_tensors, versions_of, without_subclass_overrides

# For each model, by key: the fp32 values that were last written through its state dict. A moving average
# takes steps that are too small for half precision, so the next state dict starts from these.
_written: "weakref.WeakKeyDictionary[nn.Module, dict[str, Tensor]]" = weakref.WeakKeyDictionary()


class WideCopy(Tensor):
    """An fp32 copy of a model's half tensor, or a view of one. A write to it is rounded into the model.

    So the state dict is fp32, as apex's was, and can still be written to, as torch's can. Results, copies
    and pickles are plain tensors.
    """

    _write_back: Callable[[], None]

    @classmethod
    def _of(cls, values: Tensor, write_back: Callable[[], None]) -> Tensor:
        copy = values.as_subclass(cls)
        copy._write_back = write_back
        return copy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        copies: list[WideCopy] = []
        map_tensors(cls, copies.append, (args, kwargs))
        name = getattr(func, "__name__", "")
        # Not every foreach kernel counts its writes.
        targets = set(map(id, args[0])) if name.startswith("_foreach") and name.endswith("_") else ()
        with without_subclass_overrides():
            before = versions_of(copies)
            result = func(*args, **(kwargs or {}))
            for copy, old, new in zip(copies, before, versions_of(copies), strict=True):
                if old != new or id(copy) in targets:
                    copy._write_back()
            dense = copies and type(result) is Tensor and result.layout == torch.strided
            if dense and result.untyped_storage() is copies[0].untyped_storage():
                return cls._of(result, copies[0]._write_back)
        return result

    def _plain(self) -> Tensor:
        with without_subclass_overrides():
            return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain().clone()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self._plain())


@torch.no_grad()
def _write_back(source: Tensor, values: Tensor, written: dict[str, Tensor], key: str) -> None:
    source.copy_(values)
    written[key] = values


def widen_state(model: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """A state-dict hook that gives fp32 copies of half tensors, as apex did, unless `keep_vars=True`."""
    own = set(map(id, itertools.chain(model.parameters(), model.buffers())))
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    written = {} if traced else _written.setdefault(model, {})
    for key, value in state.items():
        if not key.startswith(prefix) or not isinstance(value, Tensor) or id(value) in own:
            continue
        if traced or value.dtype not in HALF_DTYPES or type(value) is not Tensor or value.is_sparse:
            state[key] = widen(value)
            continue
        name = key.removeprefix(prefix)
        with torch.inference_mode(False):  # An inference tensor does not count its writes.
            last = written.get(name)
            if last is not None and (last.shape, last.device) == (value.shape, value.device):
                take_changes_([values := last.clone()], [value])
            else:
                values = value.float()
            state[key] = WideCopy._of(values, functools.partial(_write_back, value, values, written, name))
