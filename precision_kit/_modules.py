"""The one way this package walks a model and swaps its modules."""

import difflib
import sys
from collections.abc import Iterable, Mapping

from torch import nn


def check_module(value: object, argument: str = "model") -> None:
    if not isinstance(value, nn.Module):
        raise TypeError(
            f"{argument} must be a torch.nn.Module, got {type(value).__name__}: pass the model itself."
        )


def imported_class(module: str, name: str) -> tuple[type, ...]:
    """A class for `isinstance`, without importing it. Until someone else does, it has no instances."""
    found = getattr(sys.modules.get(module), name, None)
    return () if found is None else (found,)


def names_by_module(root: nn.Module, prefix: str = "") -> dict[nn.Module, list[str]]:
    """Each module under `root`, itself first, with every name that it goes by."""
    names: dict[nn.Module, list[str]] = {}
    for name, module in root.named_modules(prefix=prefix, remove_duplicate=False):
        names.setdefault(module, []).append(name)
    return names


def replace_modules(root: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Swap modules in place, under all their names. Returns `root`, or its own replacement."""
    for name, module in reversed(list(root.named_modules(remove_duplicate=False))):
        if name and module in replacements:
            parent, _, child = name.rpartition(".")
            setattr(root.get_submodule(parent), child, replacements[module])
    return replacements.get(root, root)


def suggest_names(wanted: str, names: Iterable[str]) -> str:
    """A sentence for an error message that offers the names nearest to a mistyped one."""
    names = [name for name in names if name]
    near = [name for name in names if wanted.strip("*") in name][:3] or difflib.get_close_matches(
        wanted, names
    )
    if near:
        return f"Did you mean {', '.join(map(repr, near))}?"
    return f"The names begin {', '.join(map(repr, names[:3]))}." if names else "There are none."
