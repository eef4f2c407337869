"""What can be wrong with a file."""

from collections.abc import Iterable


class FileError(ValueError):
    """A state cannot be saved or loaded.

    The message gives only the cause and the fix. The public function puts "Cannot load PATH:" before it.
    """


class DamagedFileError(FileError):
    """The stored bytes are not those that were written, so another copy is the remedy."""


class FileChangedError(FileError):
    """A writer changed or removed the file during the load, so a second try may work."""


def format_names(names: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` names for a message, as in "a, b and 7 more"."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
