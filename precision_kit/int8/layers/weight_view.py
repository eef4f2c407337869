"""What `.weight` is on an inference layer: a read-only tensor that is dequantized only when used."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from precision_kit._torch_private import (
    make_wrapper_subclass,
    map_tensors,
    version_of,
    without_subclass_overrides,
)
from precision_kit.int8.layers.calls import function_name

METADATA = frozenset({
    "__hash__", "__len__", "device", "dim", "dtype", "element_size", "get_device", "grad", "grad_fn",
    "is_complex", "is_cpu", "is_cuda", "is_floating_point", "is_leaf", "is_meta", "is_nested", "is_sparse",
    "layout", "ndim", "nelement", "numel", "requires_grad", "shape", "size",
})  # fmt: skip


def read_only_error(label: str) -> RuntimeError:
    """The error for a write to the inference weight that `label` names."""
    return RuntimeError(
        f"{label.lstrip('.')} is read-only, as an int8 inference layer stores only its codes. Call "
        "convert_to_float(model) before changing it, sharding it or merging adapters into it, or leave the "
        "layer out with convert_to_int8(model, exclude=...)."
    )


class WeightView(Tensor):
    """Answers `.dtype`, `.device` and `.shape` at no cost, and gives every operation real values.

    A write would reach only a temporary copy, so it raises, also through a view such as `.data`.
    """

    _compute: Callable[[], Tensor]
    shape: Any = None  # These three hide the properties, which would go through `__torch_function__`.
    dtype: Any = None
    device: Any = None
    _label: str  # The weight's name, for errors.
    _is_hf_initialized = True  # Or else transformers would initialize it after loading the codes.

    @staticmethod
    def __new__(cls: Any, compute: Any, shape: Any, dtype: Any, device: Any, label: str) -> Any:
        view = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        vars(view).update(_compute=compute, _label=label, shape=torch.Size(shape), dtype=dtype, device=device)
        return view

    def set_(self, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        """`register_parametrization` sets the tensor to itself, which is no write."""
        return self if len(arguments) == 1 and arguments[0] is self else super().set_(*arguments, **options)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(func)
        if name in METADATA:
            with without_subclass_overrides():
                return func(*args, **(kwargs or {}))
        if name == "data_ptr":  # It would point into a copy that has been freed.
            raise RuntimeError("The weight of an int8 inference layer has no address: use weight.clone().")
        return _on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(func, args, kwargs)


def _state(tensor: Tensor) -> tuple[object, ...]:
    return version_of(tensor), tensor.untyped_storage(), tensor.requires_grad


def _on_values(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    used: list[Tensor] = []
    labels: list[str] = []

    def values(view: WeightView) -> Tensor:
        with torch.inference_mode(False):  # Inference tensors do not count their writes.
            used.append(view._compute())
        labels.append(view._label)
        return used[-1]

    def protected(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse and any(tensor.untyped_storage() is t.untyped_storage() for t in used):
            same = functools.partial(copy.deepcopy, tensor)  # Unlike a clone, it has the same strides.
            return WeightView(same, tensor.shape, tensor.dtype, tensor.device, labels[0])
        return tensor

    args, kwargs = map_tensors(WeightView, values, (args, kwargs or {}))
    before = [_state(tensor) for tensor in used]
    result = func(*args, **kwargs)
    for tensor, state, label in zip(used, before, labels, strict=True):
        if _state(tensor) != state:
            raise read_only_error(label)
    if function_name(func) in ("numpy", "__array__"):  # No version counts the writes to an array.
        result.flags.writeable = False
    return result if func is Tensor.__reduce_ex__ else map_tensors(Tensor, protected, result)
