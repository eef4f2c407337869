"""timm's convention for choosing features by index. Everything here can be compiled and scripted."""

from collections.abc import Iterable
from typing import Any

import torch


def feature_take_indices(
    num_features: int, indices: int | list[int] | None = None, as_set: bool = False
) -> tuple[list[int], int]:
    """Work out which of a model's features `indices` selects, by timm's convention.

    Args:
        num_features: How many features there are to choose from.
        indices: None selects all, and an int `n` selects the last `n`. A sequence selects its members, in
            order, and negative ones count from the end.
        as_set: Return a set in place of the list. TorchScript has no sets, so there it stays a list.

    Returns:
        The selected indices, counted from the start, and the largest of them.

    Raises:
        ValueError: If nothing is selected, or an index is out of range.

    Example:
        >>> pk.feature_take_indices(12, 2), pk.feature_take_indices(12, [0, -1])
        (([10, 11], 11), ([0, 11], 11))
    """
    if not torch.jit.is_scripting():
        num_features = _integer(num_features, "num_features must be an integer, 1 or more")
    if num_features < 1:
        raise ValueError(f"num_features is {num_features}, so there is nothing to select: pass 1 or more.")
    if indices is None:
        return _result(list(range(num_features)), as_set)

    if not torch.jit.is_scripting():
        indices = _integers(indices, num_features)
    if isinstance(indices, int):
        if indices < 1 or indices > num_features:
            raise ValueError(
                f"indices={indices} asks for the last n features, and n must be from 1 to {num_features}. "
                f"To select one feature by its position, pass a list: [{indices}]."
            )
        return _result(list(range(num_features - indices, num_features)), as_set)

    if len(indices) == 0:
        raise ValueError(f"indices=[] selects nothing: pass {_valid_range(num_features)}, or None for all.")
    for index in indices:
        if index < -num_features or index >= num_features:
            raise ValueError(f"Feature index {index} is out of range: pass {_valid_range(num_features)}.")
    return _result([index % num_features for index in indices], as_set)


def out_indices_as_tuple(indices: int | Iterable[int]) -> tuple[int, ...]:
    """Turn timm's `out_indices` argument into a tuple of indices.

    Args:
        indices: A sequence of indices, or an int `n` for the last `n`.

    Returns:
        The indices. In TorchScript, where a tuple's length is part of its type, they are a list.

    Raises:
        ValueError: If nothing is selected.

    Example:
        >>> pk.out_indices_as_tuple(3)
        (-3, -2, -1)
    """
    return tuple(_out_indices(_integers(indices, 0)))


def _out_indices(indices: int | list[int]) -> list[int]:
    result = list(range(-indices, 0)) if isinstance(indices, int) else indices
    if len(result) == 0:
        raise ValueError(
            f"indices={indices} selects nothing: pass 1 or more for the last n, or some indices."
        )
    return result


out_indices_as_tuple.__prepare_scriptable__ = lambda: _out_indices  # type: ignore[attr-defined]


def _result(indices: list[int], as_set: bool) -> tuple[list[int], int]:
    if not torch.jit.is_scripting() and as_set:
        return set(indices), max(indices)  # type: ignore[return-value]
    return indices, max(indices)


def _valid_range(num_features: int) -> str:
    return f"indices from {-num_features} to {num_features - 1}"


def _integers(indices: Any, num_features: int) -> int | list[int]:
    """Plain ints from whatever the caller gave. `num_features` is for the message, and 0 if unknown."""
    if isinstance(indices, Iterable) and not isinstance(indices, str) and getattr(indices, "ndim", 1) > 0:
        return [_integer(index, "Each index must be an integer", num_features) for index in indices]
    return _integer(indices, "indices must be an integer (the last n) or a list of integers", num_features)


def _integer(value: Any, requirement: str, num_features: int = 0) -> int:
    number = value if isinstance(value, int) or not hasattr(value, "tolist") else value.tolist()
    if isinstance(number, bool) or not isinstance(number, int):
        advice = f": pass {_valid_range(num_features)}" if num_features else ""
        raise TypeError(f"{requirement}, got {value!r}{advice}.")
    return number
