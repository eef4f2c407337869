"""Which modules have an int8 form, and how one takes it.

A kind is a registered subclass of `Int8Layer`. A module converts by changing its class to one that inherits
from its kind and from its float class. It stays the same object, so its Parameters, hooks, mode and every
reference to it stay as they were.
"""

import functools
from types import MethodType
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from precision_kit import kernels
from precision_kit._modules import imported_class
from precision_kit._tensors import is_dtensor
from precision_kit.int8.config import Int8Config
from precision_kit.int8.layers.base import Int8Layer, is_plain
from precision_kit.int8.state_dict import SUFFIXES

Kind = type[Int8Layer]
_Registered = TypeVar("_Registered", bound=Kind)

_kinds: list[Kind] = []
_cached: Any = functools.cache  # mypy takes a class of modules for unhashable.


def register(kind: _Registered) -> _Registered:
    """A class decorator that makes `convert_to_int8` and `load_int8` know a kind of layer."""
    _kinds.append(kind)
    return kind


def kind_of(module: nn.Module) -> Kind | None:
    """The int8 class for modules like this one, whether or not it has been converted."""
    if isinstance(module, Int8Layer):
        return next((kind for kind in _kinds if isinstance(module, kind)), None)
    return next((kind for kind in _kinds if kind._recognises(module)), None)


def why_weights_are_computed(module: nn.Module, kind: Kind) -> str | None:
    """A reason, if the module makes its weights in each call from other tensors."""
    held = {*module._parameters, *(module._inference_weights if isinstance(module, Int8Layer) else ())}
    if is_parametrized(module) or not held.issuperset(kind._matrix_names(module)):
        return "parametrized or pruned weight"
    return None


@_cached
def _added_attributes(kind: Any) -> list[str]:
    """The names that a module gains with this kind."""
    ours = [cls for cls in kind.__mro__ if issubclass(cls, Int8Layer)]
    theirs = next(cls for cls in kind.__mro__ if cls not in ours)
    names = dict.fromkeys(name for cls in ours for name in vars(cls))
    return ["int8_config", *(name for name in names if not hasattr(theirs, name))]


def _bound_forwards(module: nn.Module) -> list[str]:
    """The attributes in which a wrapper of `forward`, such as accelerate's hook, keeps the class's method."""
    method = MethodType(type(module).forward, module)
    return [name for name, value in vars(module).items() if isinstance(value, MethodType) and value == method]


def _change_class(module: nn.Module, cls: type[nn.Module]) -> None:
    names = _bound_forwards(module)
    module.__class__ = cls
    vars(module).update(dict.fromkeys(names, MethodType(cls.forward, module)))


def why_not_convertible(module: nn.Module, kind: Kind) -> str | None:
    """Why this float module cannot become a `kind`, or None if it can."""
    if reason := kind._why_unsupported(module):
        return reason
    if "forward" in vars(module) and not _bound_forwards(module):
        return "its forward has been replaced"
    if reason := why_weights_are_computed(module, kind):
        return reason
    stored = (matrix + suffix for matrix in kind._matrix_names(module) for suffix in SUFFIXES)
    for name in (*_added_attributes(kind), *stored):
        if hasattr(module, name):
            return f"it has an attribute of its own named {name}"
    for weight in (getattr(module, name) for name in kind._matrix_names(module)):
        if is_lazy(weight):
            return "lazy layer that has not run yet"
        if not (is_plain(weight) or is_dtensor(weight)):
            return f"its weight is a {type(weight).__name__}"
        if weight.dtype not in kernels.FLOAT_DTYPES:
            return f"its weight is {weight.dtype}"
    return None


def why_not_restorable(layer: Int8Layer) -> str | None:
    """Why this int8 layer cannot take its float class, or None if it can."""
    forward = type(layer).forward
    known = any(forward is cls.forward for cls in (*_kinds, layer._float_class))
    if not known or ("forward" in vars(layer) and not _bound_forwards(layer)):
        return "it has its own forward"
    if is_parametrized(layer):
        return "it was parametrized after the conversion"
    sharded = isinstance(layer, imported_class("torch.distributed.fsdp", "FSDPModule"))
    if sharded and "_float_class" not in vars(type(layer)):
        return "it was sharded after the conversion"
    return None


@_cached
def _int8_class(kind: Any, float_class: Any) -> Any:
    if vars(kind).get("_float_class") is float_class:
        return kind

    def __reduce_ex__(self: Int8Layer, protocol: int) -> Any:  # Pickle cannot find this class by name.
        return new_layer, (kind, float_class), self.__getstate__()

    name = kind.__name__ if float_class is NonDynamicallyQuantizableLinear else "Int8" + float_class.__name__
    members = {"_float_class": float_class, "__reduce_ex__": __reduce_ex__, "__module__": __name__}
    if kind._keeps_forward(float_class):
        members["forward"] = float_class.forward
    return type(name, (kind, float_class), members)


def new_layer(kind: Kind, float_class: type) -> Any:
    """An int8 layer with no state yet. Pickles refer to this function by its name."""
    return object.__new__(_int8_class(kind, float_class))


def to_int8(module: nn.Module, kind: Kind, config: Int8Config, name: str) -> None:
    """Make the module `name` an int8 training layer, in place. An int8 layer only takes the new config."""
    vars(module).update(int8_config=config, _layer_name=name, _weight_names=kind._matrix_names(module))
    if not isinstance(module, Int8Layer):
        _change_class(module, _int8_class(kind, module.__class__))


def to_float(layer: Int8Layer) -> None:
    """Give an int8 layer its float class and float weights back, in place."""
    layer._restore_float_weights()
    for name in ("int8_config", "_layer_name", "_weight_names"):
        vars(layer).pop(name, None)
    _change_class(layer, layer._float_class)
