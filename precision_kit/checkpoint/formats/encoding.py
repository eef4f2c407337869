"""Turning state into data that `torch.load(weights_only=True)` opens, and back.

A value of a harmless but foreign type is stored as its nearest plain value, and a table beside the
data says which type to give it again. A reader that ignores the table still sees sensible values.
"""

import argparse
import copy
import pathlib
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from precision_kit._files import FileError
from precision_kit._files.unpickling import user_allowed_types
from precision_kit._torch_private import set_state_metadata, state_metadata

KeyPath = tuple[Any, ...]  # The keys and indices that lead to a value.
TypeTable = dict[KeyPath, tuple[Any, ...]]

MAX_DEPTH = 100
MAX_VALUES = 50_000_000
MAX_REPEATED_VALUES = 200_000

_MAPPINGS = (dict, OrderedDict, Counter)
_CONTAINERS = frozenset((*_MAPPINGS, list, tuple))
_SCALARS = frozenset((type(None), bool, int, float, complex, str, torch.Size, torch.dtype, torch.device))
_LEAVES = (*_SCALARS, bytearray, bytes)
_FACTORIES: dict[str | None, Any] = {
    None: None,
    **{value_type.__name__: value_type for value_type in (dict, float, int, list, set)},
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


def _map_items(value: Any, key_path: KeyPath, visit: Callable[[Any, KeyPath], Any]) -> Any:
    """A copy of a plain container with `visit` applied to each item that is not a scalar."""

    def item_at(key: Any, item: Any) -> Any:
        return item if type(item) in _SCALARS else visit(item, (*key_path, key))

    if type(value) in (list, tuple):
        flat = _SCALARS.issuperset(map(type, value))
        return type(value)(value if flat else (item_at(*pair) for pair in enumerate(value)))
    result = type(value)({key: item_at(key, item) for key, item in value.items()})
    if (metadata := state_metadata(value)) is not None:
        set_state_metadata(result, metadata)
    return result


class _Walk:
    """Copies nested containers, and passes all else but scalars through `replace`.

    A container that has only scalars under it is copied once, however often it is referred to. Any other is
    copied for each reference, since each tensor and replaced value needs a key path of its own.
    """

    def __init__(self, replace: Callable[[Any, KeyPath], Any]) -> None:
        self._replace, self._replaced, self._deepest = replace, 0, 0
        self._copies: dict[int, tuple[Any, int]] = {}  # By id: the copy, and its height.

    def visit(self, value: Any, key_path: KeyPath) -> Any:
        if (identity := id(value)) in self._copies:
            result, height = self._copies[identity]
            self._reach(key_path, len(key_path) + height)
            return result
        original, replaced = value, self._replaced
        if type(value) not in _CONTAINERS:
            self._replaced += 1
            value = self._replace(value, key_path)
            if type(value) not in _CONTAINERS:
                return value
        deepest, self._deepest = self._deepest, 0
        self._reach(key_path, len(key_path))
        result = _map_items(self._enter(original, value, key_path), key_path, self.visit)
        if replaced == self._replaced:
            self._copies[identity] = result, self._deepest - len(key_path)
        self._deepest = max(deepest, self._deepest)
        return result

    def _reach(self, key_path: KeyPath, depth: int) -> None:
        self._deepest = max(self._deepest, depth)

    def _enter(self, original: Any, container: Any, key_path: KeyPath) -> Any:
        return container


class _LimitedWalk(_Walk):
    """A walk over the user's data, which enforces the limits and makes keys plain."""

    def __init__(self, replace: Callable[[Any, KeyPath], Any]) -> None:
        super().__init__(replace)
        self._seen: dict[int, Any] = {}  # It keeps the containers alive, so that their ids stay their own.
        self._value_count = self._repeated = 0

    def _reach(self, key_path: KeyPath, depth: int) -> None:
        super()._reach(key_path, depth)
        if depth > MAX_DEPTH:
            raise FileError(
                f"{describe(key_path[:3])} contains itself, or is nested more than {MAX_DEPTH} levels deep."
            )

    def _enter(self, original: Any, container: Any, key_path: KeyPath) -> Any:
        self._value_count += len(container)
        self._repeated += len(container) if id(original) in self._seen else 0
        self._seen[id(original)] = original
        if self._value_count > MAX_VALUES:
            raise FileError(
                f"with {describe(key_path[:3])}, its lists and dicts hold more than {MAX_VALUES:,} values. "
                "Store long sequences as tensors or NumPy arrays."
            )
        if self._repeated > MAX_REPEATED_VALUES:
            raise FileError(
                f"{describe(key_path[:3])} refers to the same containers of tensors or objects so often that "
                f"more than {MAX_REPEATED_VALUES:,} values would be repeated. Store each container once."
            )
        if type(container) in _MAPPINGS and not {str, int}.issuperset(map(type, container)):
            return type(container)({_plain_key(key, key_path): item for key, item in container.items()})
        return container


def map_leaves(tree: Any, function: Callable[[Any, KeyPath], Any]) -> Any:
    """Copy nested dicts, lists and tuples, applying `function` to all else but numbers, strings and None."""
    return _Walk(function).visit(tree, ())


def map_tensors(tree: Any, function: Callable[[Tensor, KeyPath], Any]) -> Any:
    """Copy nested dicts, lists and tuples, applying `function` to each tensor."""
    return map_leaves(tree, lambda value, at: function(value, at) if isinstance(value, Tensor) else value)


def find_tensors(tree: Any) -> dict[KeyPath, Tensor]:
    """Every tensor in nested dicts, lists and tuples, by its key path."""
    found: dict[KeyPath, Tensor] = {}
    map_tensors(tree, lambda tensor, key_path: found.setdefault(key_path, tensor))
    return found


def describe(key_path: KeyPath) -> str:
    """A key path as the user would write it, such as `extra['best']`."""
    return f"{key_path[0]}{''.join(f'[{key!r}]' for key in key_path[1:])}"


def _nearest_plain(value: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """The plain value to store, with the name and the arguments of its restorer."""
    value_type = type(value)
    if value_type is np.ndarray or isinstance(value, np.generic):
        dtype = value.dtype
        if dtype.kind not in "biufcU" or dtype.char in "gG":
            return None
        if value_type is not np.ndarray:
            return value.item(), ("numpy.scalar", dtype.str)
        if dtype.kind == "U":
            return value.tolist(), ("numpy.array", dtype.str, value.shape)
        native = np.array(value, dtype.name, order="C")
        return torch.from_numpy(native), ("numpy.array", dtype.str, value.shape)
    if value_type in (argparse.Namespace, types.SimpleNamespace):
        return vars(value), (value_type.__name__,)
    if isinstance(value, pathlib.PurePath):
        return str(value), ("Path",)
    if value_type is defaultdict and value.default_factory in _FACTORIES.values():
        return dict(value), ("defaultdict", getattr(value.default_factory, "__name__", None))
    if value_type is deque:
        return list(value), ("deque", value.maxlen)
    if value_type is bytes and not value:  # Only empty bytes are pickled as a call that torch refuses.
        return [], ("bytes",)
    return None


def _plain_key(key: Any, key_path: KeyPath) -> Any:
    """A dict's key or a set's member. NumPy's scalars equal their plain values, so they need no record."""
    if type(key) is tuple:
        return tuple(_plain_key(item, key_path) for item in key)
    key = key.item() if isinstance(key, np.generic) else key
    if type(key) not in _LEAVES:
        raise FileError(
            f"{describe(key_path)} has a key of type {type(key).__name__}: use strings or numbers."
        )
    return key


def encode(tree: dict[str, Any]) -> tuple[dict[str, Any], TypeTable]:
    """Return a plain copy of `tree` that shares its tensors, and the table of the replaced types."""
    table: TypeTable = {}
    allowed = {*_LEAVES, *user_allowed_types()}

    def replace(value: Any, key_path: KeyPath) -> Any:
        if isinstance(value, Tensor):
            return value.detach()
        if (replaced := _nearest_plain(value)) is not None:
            value, table[key_path] = replaced
            return value
        if type(value) is torch.torch_version.TorchVersion:
            return str(value)
        if type(value) is set:
            return {_plain_key(item, key_path) for item in value}
        if type(value) not in allowed:
            raise FileError(
                f"{describe(key_path)} is a {type(value).__module__}.{type(value).__qualname__}, which could "
                "be loaded only by running code from the file. Store tensors, numbers, strings, lists and "
                "dicts: for instance its state_dict(), dataclasses.asdict(it) or dict(it)."
            )
        return value

    return _LimitedWalk(replace).visit(tree, ()), table


def decode(tree: dict[str, Any], table: Mapping[KeyPath, tuple[Any, ...]]) -> dict[str, Any]:
    """Give the values that `encode` replaced their types again."""

    def restore(value: Any, key_path: KeyPath) -> Any:
        if key_path not in table:
            return value
        name, *arguments = table[key_path]
        return _RESTORERS[name](value, *arguments)

    children: dict[KeyPath, set[Any]] = defaultdict(set)
    for key_path in table:
        for length, key in enumerate(key_path):
            children[key_path[:length]].add(key)

    def visit(value: Any, key_path: KeyPath) -> Any:
        if key_path in children and type(value) in _CONTAINERS:
            items = list(value) if type(value) is tuple else copy.copy(value)
            for key in children[key_path]:
                if key in (items if type(value) in _MAPPINGS else range(len(items))):
                    items[key] = visit(items[key], (*key_path, key))
            value = tuple(items) if type(value) is tuple else items
        return restore(value, key_path)

    return visit(tree, ())
