"""Checks that saved values survive the copy into a model. They run before anything is changed."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from precision_kit._tensors import PLAIN_TYPES

_COMMON_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def is_dense(tensor: Tensor) -> bool:
    """Whether this is an ordinary tensor or parameter, with its values in one block of memory."""
    plain = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
    return plain and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def view_key(tensor: Tensor) -> Hashable:
    """A key that is equal for tensors that are the same view of the same memory."""
    if not (is_dense(tensor) and tensor.numel()):
        return id(tensor)
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags


def same_values(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are equal, counting NaN as equal to NaN, and a meta tensor as equal to any."""
    if view_key(a) == view_key(b) or a.is_meta or b.is_meta:
        return True
    a, b = a.to_dense(), b.to_dense()
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def fill_ties(
    live: Mapping[str, Any], values: dict[str, Any], same: Callable[[Any, Any], bool] = same_values
) -> list[str]:
    """Give each tied tensor's value to all its keys: safetensors files hold it under only one.

    Args:
        live: The model's own tensor objects by key. Tied keys have the same object.
        values: The saved values by key. It is completed in place.

    Returns:
        "a and b" for each pair of keys that are tied in the model and have different saved values.
    """
    first_keys: dict[int, str] = {}
    conflicts = []
    for key in filter(values.__contains__, live):
        first = first_keys.setdefault(id(live[key]), key)
        comparable = hasattr(values[first], "shape") and hasattr(values[key], "shape")
        if first != key and comparable and not same(values[first], values[key]):
            conflicts.append(f"{first} and {key}")
    for key, tensor in live.items():
        if id(tensor) in first_keys:
            values.setdefault(key, values[first_keys[id(tensor)]])
    return conflicts


def cast_may_lose(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether some value of `source` would overflow or be cut off in `target`. Rounding does not count."""
    if source == target or source not in (*_COMMON_FLOATS, *_INTEGERS):
        return False
    if target in _COMMON_FLOATS:
        return target == torch.float16 or source == torch.float64
    return target in _INTEGERS


def cast_problem(key: str, value: Tensor, target: Tensor) -> str | None:
    """Describe a value that would overflow or be cut off in the dtype of `target`. None if there is none."""
    dtype = target.dtype
    if not (is_dense(value) and value.numel() and cast_may_lose(value.dtype, dtype)):
        return None
    if dtype.is_floating_point:
        if torch.stack(value.aminmax()).to(dtype).isfinite().all():
            return None
        if is_dense(target) and same_values(value.to(target.device, dtype), target):
            return None  # The model was built so, as where a mask of -1e9 is cast to fp16.
        lost = value.to(dtype).isinf() & value.isfinite()
    else:
        lost = value.to(dtype).to(value.dtype) != value
    return f"{key} holds {value[lost][0].item():g}, which {dtype} cannot hold" if lost.any() else None


def is_finite(tensor: Tensor, allow_infinity: bool = False) -> bool:
    """Whether a dense floating-point tensor has no NaN or infinity. True for any other tensor."""
    if not (is_dense(tensor) and tensor.numel() and tensor.dtype in _COMMON_FLOATS):
        return True
    extremes = torch.stack(tensor.aminmax())
    return not extremes.isnan().any() if allow_infinity else bool(extremes.isfinite().all())
