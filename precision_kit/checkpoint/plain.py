"""Turning state into data that `torch.load(weights_only=True)` opens, and back.

A value of a harmless but foreign type is stored as its nearest plain value, and a table beside the
data says which type to give it again. A reader that ignores the table still sees sensible values.
"""

import argparse
import pathlib
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from precision_kit.checkpoint.errors import Refusal

Place = tuple[Any, ...]  # The keys and indices that lead to a value.
Kinds = dict[Place, tuple[Any, ...]]

_MAPPINGS = (dict, OrderedDict, Counter)
_LEAVES = (type(None), bool, int, float, complex, str, bytearray, torch.Size, torch.dtype, torch.device)
_FACTORIES: dict[str | None, Any] = {
    None: None,
    **{kind.__name__: kind for kind in (dict, float, int, list, set)},
}
_RESTORERS: dict[str, Callable[..., Any]] = {
    "bytes": bytes,
    "defaultdict": lambda value, factory: defaultdict(_FACTORIES[factory], value),
    "deque": deque,
    "Namespace": lambda value: argparse.Namespace(**value),
    "SimpleNamespace": lambda value: types.SimpleNamespace(**value),
    "Path": pathlib.Path,
    "numpy.scalar": lambda value, dtype: np.dtype(dtype).type(value),
    "numpy.array": lambda value, dtype, shape: np.asarray(value).astype(dtype).reshape(shape),
}


def map_items(value: Any, place: Place, visit: Callable[[Any, Place], Any]) -> Any:
    """A copy of a plain container with `visit` applied to its items. Anything else is returned as it is."""
    if type(value) in (list, tuple):
        return type(value)(visit(item, (*place, index)) for index, item in enumerate(value))
    if type(value) not in _MAPPINGS:
        return value
    result = type(value)({key: visit(item, (*place, key)) for key, item in value.items()})
    if hasattr(value, "_metadata"):
        result._metadata = value._metadata
    return result


def map_tensors(tree: Any, function: Callable[[Tensor, Place], Any], place: Place = ()) -> Any:
    def visit(value: Any, place: Place) -> Any:
        return function(value, place) if isinstance(value, Tensor) else map_items(value, place, visit)

    return visit(tree, place)


def describe(place: Place) -> str:
    return f"{place[0]}{''.join(f'[{key!r}]' for key in place[1:])}"


def _nearest_plain(value: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """A stand-in, with the name and the arguments of its restorer."""
    kind = type(value)
    if kind is np.ndarray or isinstance(value, np.generic):
        dtype = value.dtype
        if dtype.kind not in "biufcU" or dtype.char in "gG":
            return None
        if kind is not np.ndarray:
            return value.item(), ("numpy.scalar", dtype.str)
        if dtype.kind == "U":
            return value.tolist(), ("numpy.array", dtype.str, value.shape)
        native = np.array(value, dtype.name, order="C")
        return torch.from_numpy(native), ("numpy.array", dtype.str, value.shape)
    if kind in (argparse.Namespace, types.SimpleNamespace):
        return vars(value), (kind.__name__,)
    if isinstance(value, pathlib.PurePath):
        return str(value), ("Path",)
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return dict(value), ("defaultdict", getattr(value.default_factory, "__name__", None))
    if kind is deque:
        return list(value), ("deque", value.maxlen)
    if kind is bytes and not value:  # Only empty bytes are pickled as a call that torch refuses.
        return [], ("bytes",)
    return None


def _plain_key(key: Any, place: Place) -> Any:
    """A dict's key or a set's member. NumPy's scalars equal their plain values, so they need no record."""
    if type(key) is tuple:
        return tuple(_plain_key(item, place) for item in key)
    key = key.item() if isinstance(key, np.generic) else key
    if type(key) not in (*_LEAVES, bytes):
        raise Refusal(f"{describe(place)} has a key of type {type(key).__name__}: use strings or numbers.")
    return key


def encode(tree: dict[str, Any]) -> tuple[dict[str, Any], Kinds]:
    """A plain copy of `tree` that shares its tensors, and the table of the types that were replaced."""
    kinds: Kinds = {}
    allowed = {*_LEAVES, bytes, *torch.serialization.get_safe_globals()}

    def visit(value: Any, place: Place) -> Any:
        if len(place) > 100:
            raise Refusal(f"{describe(place[:3])} contains itself, or is nested too deeply to store.")
        if isinstance(value, Tensor):
            return value.detach()
        if (replaced := _nearest_plain(value)) is not None:
            value, kinds[place] = replaced
            return visit(value, place)
        if type(value) is torch.torch_version.TorchVersion:
            return str(value)
        if type(value) is set:
            return {_plain_key(item, place) for item in value}
        if type(value) in _MAPPINGS and not all(type(key) in (str, int) for key in value):
            value = type(value)({_plain_key(key, place): item for key, item in value.items()})
        if type(value) in (*_MAPPINGS, list, tuple):
            return map_items(value, place, visit)
        if type(value) not in allowed:
            raise Refusal(
                f"{describe(place)} is a {type(value).__module__}.{type(value).__qualname__}, which could "
                "be loaded only by running code from the file. Store tensors, numbers, strings, lists and "
                "dicts: for instance its state_dict(), dataclasses.asdict(it) or dict(it)."
            )
        return value

    return visit(tree, ()), kinds


def decode(tree: dict[str, Any], kinds: Mapping[Place, tuple[Any, ...]]) -> dict[str, Any]:
    on_the_way = {place[:length] for place in kinds for length in range(len(place) + 1)}

    def visit(value: Any, place: Place) -> Any:
        if place not in on_the_way:
            return value
        value = map_items(value, place, visit)
        if place not in kinds:
            return value
        name, *arguments = kinds[place]
        return _RESTORERS[name](value, *arguments)

    return visit(tree, ())
