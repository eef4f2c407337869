"""What `.weight` is on an inference layer: a read-only tensor that is dequantized only when used."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_METADATA = frozenset({
    "__hash__", "__len__", "device", "dim", "dtype", "element_size", "get_device", "grad", "grad_fn",
    "is_complex", "is_cpu", "is_cuda", "is_floating_point", "is_leaf", "is_meta", "is_nested", "is_sparse",
    "layout", "ndim", "nelement", "numel", "requires_grad", "shape", "size",
})  # fmt: skip

READ_ONLY = (
    "The weight of an int8 inference layer is read-only, as only its codes are stored. "
    "Call convert_to_float(model) before changing it or merging adapters into it."
)


class WeightView(Tensor):
    """Answers `.dtype`, `.device` and `.shape` at no cost, and gives every operation real values.

    A write would reach only a temporary copy, so it raises, also through a view such as `.data`.
    """

    _compute: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: type["WeightView"],
        compute: Callable[[], Tensor],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "WeightView":
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        view._compute = compute
        return view

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (func.__self__.__name__ if name == "__get__" else name) in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if name == "data_ptr":  # It would point into a copy that has been freed.
            raise RuntimeError("The weight of an int8 inference layer has no address: use weight.clone().")
        return _on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(func, args, kwargs)


def _state(tensor: Tensor) -> tuple[object, ...]:
    return tensor._version, tensor.untyped_storage(), tensor.requires_grad


def _on_values(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    used: list[Tensor] = []

    def values(view: WeightView) -> Tensor:
        with torch.inference_mode(False):  # Inference tensors do not count their writes.
            used.append(view._compute())
        return used[-1]

    def protected(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse and any(tensor.untyped_storage() is t.untyped_storage() for t in used):
            return WeightView(tensor.clone, tensor.shape, tensor.dtype, tensor.device)
        return tensor

    args, kwargs = tree_map_only(WeightView, values, (args, kwargs or {}))
    before = [_state(tensor) for tensor in used]
    result = func(*args, **kwargs)
    if before != [_state(tensor) for tensor in used]:
        raise RuntimeError(READ_ONLY)
    return result if func is Tensor.__reduce_ex__ else tree_map_only(Tensor, protected, result)
