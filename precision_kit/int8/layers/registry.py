"""Which modules have an int8 form, and how one takes it.

A kind is a registered subclass of `Int8Layer`. A module converts by changing its class to one that inherits
from its kind and from its float class. It stays the same object, so its Parameters, hooks, mode and every
reference to it stay as they were. A parent that may multiply by the layer's weight gets a subclass of its own
class in the same way, whose `forward` is scoped.
"""

import functools
import inspect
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
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.codes import SUFFIXES
from precision_kit.int8.layers.scope import is_plain, scoped
from precision_kit.int8.layers.weight_uses import ANY_WEIGHT, Use, calls_method_with_weights, uses_of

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
    return next((kind for kind in _kinds if kind.recognises(module)), None)


def why_weights_are_computed(module: nn.Module, matrices: tuple[str, ...]) -> str | None:
    """A reason, if the module makes its weights in each call from other tensors."""
    coded = isinstance(module, Int8Layer) and module.is_inference
    held = coded or all(name in module._parameters for name in matrices)
    return None if held and not is_parametrized(module) else "parametrized or pruned weight"


@_cached
def _added_attributes(kind: Any) -> list[str]:
    """The names that a module gains with this kind."""
    ours = [c for c in kind.__mro__ if c.__module__.startswith("precision_kit.") or issubclass(c, Int8Layer)]
    theirs = next(cls for cls in kind.__mro__ if cls not in ours)
    names = dict.fromkeys(name for cls in ours for name in vars(cls))
    return ["int8_config", *(name for name in names if not hasattr(theirs, name))]


def _bound_forwards(module: nn.Module) -> list[str]:
    """The attributes in which a wrapper of `forward`, such as accelerate's hook, keeps the class's method."""
    method = MethodType(type(module).forward, module)
    return [name for name, value in vars(module).items() if isinstance(value, MethodType) and value == method]


def change_class(module: nn.Module, cls: type[nn.Module]) -> None:
    names = _bound_forwards(module)
    module.__class__ = cls
    vars(module).update(dict.fromkeys(names, MethodType(cls.forward, module)))


def why_not_convertible(module: nn.Module, kind: Kind, matrices: tuple[str, ...]) -> str | None:
    """Why this float module cannot become a `kind` with these weights, or None if it can."""
    if reason := kind.why_unsupported(module):
        return reason
    if "forward" in vars(module) and not _bound_forwards(module):
        return "its forward has been replaced"
    if reason := why_weights_are_computed(module, matrices):
        return reason
    stored = (matrix + suffix for matrix in matrices for suffix in SUFFIXES)
    for name in (*_added_attributes(kind), *stored):
        if hasattr(module, name):
            return f"it has an attribute of its own named {name}"
    for weight in (getattr(module, name) for name in matrices):
        if is_lazy(weight):
            return "lazy layer that has not run yet"
        if not (is_plain(weight) or is_dtensor(weight)):
            return f"its weight is a {type(weight).__name__}"
        if weight.dtype not in kernels.FLOAT_DTYPES:
            return f"its weight is {weight.dtype}"
    return None


def why_not_restorable(layer: Int8Layer) -> str | None:
    """Why this int8 layer cannot take its float class, or None if it can."""
    forward = inspect.unwrap(type(layer).forward)
    known = any(forward is inspect.unwrap(cls.forward) for cls in (*_kinds, layer.float_class))
    if not known or ("forward" in vars(layer) and not _bound_forwards(layer)):
        return "it has its own forward"
    if is_parametrized(layer):
        return "it was parametrized after the conversion"
    sharded = isinstance(layer, imported_class("torch.distributed.fsdp", "FSDPModule"))
    if sharded and "float_class" not in vars(type(layer)):
        return "it was sharded after the conversion"
    return None


@_cached
def _int8_class(kind: Any, float_class: Any) -> Any:
    if vars(kind).get("float_class") is float_class:
        return kind

    def __reduce_ex__(self: Int8Layer, protocol: int) -> Any:  # Pickle cannot find this class by name.
        return new_layer, (kind, float_class), self.__getstate__()

    name = kind.__name__ if float_class is NonDynamicallyQuantizableLinear else "Int8" + float_class.__name__
    members = {"float_class": float_class, "__reduce_ex__": __reduce_ex__, "__module__": __name__}
    if kind.keeps_forward(float_class):
        members["forward"] = float_class.forward
    return type(name, (kind, float_class), members)


def new_layer(kind: Kind, float_class: type) -> Any:
    """An int8 layer with no state yet. Pickles refer to this function by its name."""
    return object.__new__(_int8_class(kind, float_class))


def to_int8(module: nn.Module, kind: Kind, config: Int8Config, name: str, matrices: tuple[str, ...]) -> None:
    """Make the module `name` an int8 training layer, in place. An int8 layer only takes the new config."""
    found = kind.find_matrices(module)  # A file may list them in another order.
    config = kind.fitted_config(module, config, matrices)
    if not isinstance(module, Int8Layer):
        cls = _int8_class(kind, vars(type(module)).get("_unscoped_class", type(module)))
        change_class(module, cls)
        vars(module)["lends_weights"] = cls.lends_weights
    matrices = found if set(found) == set(matrices) else matrices
    vars(module).update(int8_config=config, _layer_name=name, _weight_names=matrices)


def to_float(layer: Int8Layer) -> None:
    """Give an int8 layer its float class and float weights back, in place."""
    layer.restore_float_weights()
    for name in ("int8_config", "lends_weights", "_lends_everywhere", "_layer_name", "_weight_names"):
        vars(layer).pop(name, None)
    change_class(layer, layer.float_class)


@_cached
def _scoped_class(cls: Any) -> Any:
    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        return new_parent, (cls,), self.__getstate__()

    forward = functools.wraps(cls.forward)(lambda *args, **kwargs: cls.forward(*args, **kwargs))
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {"forward": scoped(forward), "_unscoped_class": cls, "__reduce_ex__": __reduce_ex__}
    return type(cls)(cls.__name__, (cls,), names | members)


def new_parent(cls: type) -> Any:
    """A module of a scoped class with no state yet. Pickles refer to this function by its name."""
    return object.__new__(_scoped_class(cls))


def _layers_lent_to(parent: nn.Module) -> list[Int8Layer]:
    """The int8 layers by whose weights the parent's forward pass may multiply."""
    # torch's own modules read weights only for their fused paths, which `fast_paths` closes.
    if str(getattr(type(parent).forward, "__module__", "")).startswith(("torch.", "precision_kit.")):
        return []
    owners = [parent] if isinstance(parent, Int8Layer) or uses_of(parent, ANY_WEIGHT) else []
    for name, child in parent.named_children():
        layer = getattr(child, "base_layer", child)  # Also inside peft's wrapper.
        uses = uses_of(parent, name)
        raw = isinstance(layer, Int8Layer) and layer.matrix_names != ("weight",) and Use.ATTRIBUTE in uses
        passed = isinstance(layer, Int8Layer) and Use.OTHER in uses
        method = Use.ATTRIBUTE in uses and calls_method_with_weights(parent, name, child)
        if uses_of(parent, name + ".weight") or raw or passed or method:
            owners.append(child)
    return [layer for owner in owners for layer in owner.modules() if isinstance(layer, Int8Layer)]


def scope_parents(model: nn.Module) -> bool:
    """Give a scoped class to just the modules that need one. Returns whether any is new."""
    changed = False
    for parent in model.modules():
        cls, layers = type(parent), _layers_lent_to(parent)
        for layer in layers:
            layer.lends_weights = True
        has_scope = isinstance(parent, Int8Layer) or hasattr(cls, "_unscoped_class")
        if not layers and "_unscoped_class" in vars(cls):
            change_class(parent, vars(cls)["_unscoped_class"])
        elif layers and not has_scope and not is_parametrized(parent):
            change_class(parent, _scoped_class(cls))
            changed = True
    return changed
