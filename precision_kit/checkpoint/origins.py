"""From which checkpoint a model's weights came, by which a manager knows that its run has gone back."""

from pathlib import Path
from weakref import WeakKeyDictionary

from torch import nn

_origins: WeakKeyDictionary[nn.Module, Path] = WeakKeyDictionary()


def identity(model: nn.Module) -> nn.Module:
    """A module by which to know a model again, with or without wrappers."""
    return list(model.modules())[-1]


def note_origin(model: nn.Module, path: Path) -> None:
    _origins[identity(model)] = path


def take_origin(model: nn.Module, directory: Path) -> Path | None:
    """The checkpoint in `directory` that was last loaded into the model, if any. It is given only once."""
    path = _origins.get(key := identity(model))
    return _origins.pop(key) if path is not None and path.parent == directory else None
