"""Which modules have an int8 form, and how one takes it.

A module converts by changing its class. It stays the same object, so its Parameters, hooks, mode
and every reference to it stay as they were.
"""

import functools
import sys
from typing import Any

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from precision_kit import kernels
from precision_kit.int8.attention import Int8MultiheadAttention
from precision_kit.int8.config import Int8Config
from precision_kit.int8.layer import Int8Layer, is_plain
from precision_kit.int8.linear import Int8Conv1D, Int8Linear
from precision_kit.int8.stored import SUFFIXES

_LAYER_ATTRIBUTES = ("config", *(name for name in vars(Int8Layer) if not hasattr(nn.Linear, name)))


def _instance_of(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a class that has no instances unless someone else has imported it."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def kind_of(module: nn.Module) -> type[Int8Layer] | None:
    """The int8 class for modules like this one, whether or not it has been converted."""
    if isinstance(module, nn.Linear):
        return Int8Linear
    if isinstance(module, nn.MultiheadAttention):
        return Int8MultiheadAttention
    return Int8Conv1D if _instance_of(module, "transformers.pytorch_utils", "Conv1D") else None


def _has_own_forward(module: nn.Module) -> bool:
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    known = owner in (nn.Linear, nn.MultiheadAttention, kind_of(module))
    return not known and (owner.__module__, owner.__name__) != ("transformers.pytorch_utils", "Conv1D")


def own_behaviour(module: nn.Module, kind: type[Int8Layer]) -> str | None:
    """What this module does that another class, given its weights, would not."""
    if _has_own_forward(module):
        return f"{type(module).__name__} has its own forward"
    if "forward" in vars(module):
        return "its forward has been replaced"
    held = {*module._parameters, *(module._frozen if isinstance(module, Int8Layer) else ())}
    if is_parametrized(module) or not held.issuperset(kind._matrix_names(module)):
        return "parametrized or pruned weight"
    return None


def obstacle(module: nn.Module, kind: type[Int8Layer]) -> str | None:
    """Why this float module cannot become a `kind`, if it cannot."""
    if reason := own_behaviour(module, kind):
        return reason
    stored = (matrix + suffix for matrix in kind._matrix_names(module) for suffix in SUFFIXES)
    for name in (*_LAYER_ATTRIBUTES, *stored):
        if hasattr(module, name):
            return f"it has an attribute of its own named {name}"
    for weight in (getattr(module, name) for name in kind._matrix_names(module)):
        if is_lazy(weight):
            return "lazy layer that has not run yet"
        if not is_plain(weight) and not _instance_of(weight, "torch.distributed.tensor", "DTensor"):
            return f"its weight is a {type(weight).__name__}"
        if weight.dtype not in kernels.FLOAT_DTYPES:
            return f"its weight is {weight.dtype}"
    return None


def obstacle_to_float(layer: Int8Layer) -> str | None:
    """Why this int8 layer cannot take its float class, if it cannot."""
    if _has_own_forward(layer) or "forward" in vars(layer):
        return "it has its own forward"
    if is_parametrized(layer):
        return "it was parametrized after the conversion"
    sharded = _instance_of(layer, "torch.distributed.fsdp", "FSDPModule")
    if sharded and "_float_class" not in vars(type(layer)):
        return "it was sharded after the conversion"
    return None


@functools.cache
def _int8_class(kind: type, float_class: type) -> type:
    if float_class in (nn.Linear, nn.MultiheadAttention):
        return kind

    def __reduce_ex__(self: Int8Layer, protocol: int) -> Any:  # Pickle cannot find this class by name.
        return _blank_layer, (kind, float_class), self.__getstate__()

    name = kind.__name__ if float_class is NonDynamicallyQuantizableLinear else "Int8" + float_class.__name__
    members = {"_float_class": float_class, "__reduce_ex__": __reduce_ex__, "__module__": __name__}
    return type(name, (kind, float_class), members)


def _blank_layer(kind: type, float_class: type) -> Any:
    return object.__new__(_int8_class(kind, float_class))


def to_int8(module: Any, kind: type, config: Int8Config) -> None:
    if not isinstance(module, Int8Layer):
        module.__class__ = _int8_class(kind, module.__class__)
    vars(module)["config"] = config


def to_float(layer: Any) -> None:
    layer._thaw()
    del layer.config
    layer.__class__ = layer._float_class
