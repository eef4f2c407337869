"""What goes wrong with a checkpoint, and how it is put into words."""

from collections.abc import Iterable


class CheckpointError(ValueError):
    """A checkpoint cannot be saved or loaded. The message names the file and the cause."""


class DamagedError(CheckpointError):
    """The stored bytes are not what was written, so an older checkpoint is the remedy."""


class Refusal(Exception):
    """A cause alone. `Team.run` makes it a `CheckpointError` that names the call and the file."""


def some(names: Iterable[object], limit: int = 5) -> str:
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
