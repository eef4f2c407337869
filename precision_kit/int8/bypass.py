"""Finds the layers whose parent computes with their weight and never calls them, by reading its bytecode."""

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from precision_kit.int8.layers.registry import kind_of

BYPASSED = "its parent uses its weight and never calls it"

_Chain = tuple[str, str | None, str | None]


def bypassed_layers(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """The layers that are bypassed by a parent among `modules`."""
    found = set()
    for parent in modules:
        for name, child in parent.named_children():
            if _is_bypassed(parent, name):  # A wrapper, such as peft's, hands out its inner layer's weight.
                found |= {layer for layer in child.modules() if kind_of(layer)}
    return found


def _is_bypassed(parent: Any, name: str) -> bool:
    if name == "qkv" and getattr(parent, "qkv_bias_separate", None) is False:  # timm's BEiT, EVA, Swin V2.
        return getattr(parent, "q_bias", None) is not None
    return not kind_of(parent) and name in _weights_read(parent.__class__)


@functools.cache
def _weights_read(cls: type) -> set[str]:
    """Each `x` whose `self.x.weight` the forward pass computes with, and that no method calls or passes."""
    methods: dict[str, list[_Chain]] = {}  # With those that each overrides, which `super()` may reach.
    for base in cls.__mro__:
        for name, member in vars(base).items() if base is not nn.Module else ():
            methods.setdefault(name, []).extend(_attribute_chains(member))
    reached, read = ["forward"], set()
    for method in reached:
        for name, first, second in methods.get(method, ()):
            if name in methods and name not in reached:
                reached.append(name)
            if first == "weight" and second not in ("dtype", "device", "shape", "size", "is_cuda"):
                read.add(name)
    return read - {
        name for chains in methods.values() for name, first, _ in chains if first in (None, "forward")
    }


def _attribute_chains(function: object) -> Iterator[_Chain]:
    """Each attribute that a function reads, with the next two that it reads from the result."""
    function = inspect.unwrap(function) if inspect.isfunction(function) else None
    codes = [function.__code__] if inspect.isfunction(function) else []
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        loads = [
            s.argval if s.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR") else None for s in steps
        ]
        for index, (name, first, second) in enumerate(zip(loads, loads[1:], loads[2:], strict=False)):
            # `isinstance(self.x, ...)` only looks at the layer.
            if name and (first or steps[index - 2].argval not in ("isinstance", "hasattr")):
                yield name, first, second
