"""Writes that leave either the old file or the whole new one, whenever the process dies."""

import contextlib
import errno
import io
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{16}\.partial")
_FLUSH_BYTES = 16 << 20


def leftover_of(name: str) -> str | None:
    """If `name` is a temporary file of `atomic_path`, the name that it was to be given."""
    match = _TEMPORARY.fullmatch(name)
    return match[1] if match else None


def fsync_path(path: Path) -> None:
    """Flush a file's bytes, or a directory's entries, to the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a directory.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # Some network file systems cannot flush a directory.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


class EarlyWriter(io.BufferedWriter):
    """A new file whose bytes start for the disk while more are written, so that `fsync` has little left."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._started = 0

    def write(self, data: Any) -> int:
        count = super().write(data)
        if (waiting := self.tell() - self._started) >= _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):  # Only a hint. On dirty pages it starts their write-back.
                os.posix_fadvise(self.fileno(), self._started, waiting, os.POSIX_FADV_DONTNEED)
            self._started += waiting
        return count


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write to. It becomes `path` only if the block finishes."""
    target = Path(os.path.realpath(path))  # Write through a symbolic link, as open() does.
    if target.is_dir():
        raise IsADirectoryError(f"{os.fspath(path)} is a directory: give the name of a file.")
    if target.exists() and not target.is_file():
        raise OSError(f"{os.fspath(path)} is not a regular file, and would be replaced by one: name another.")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.{secrets.token_hex(8)}.partial")
    try:
        yield temporary
        fsync_path(temporary)
        with contextlib.suppress(OSError):  # There may be no earlier file, or no modes on this disk.
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    fsync_path(target.parent)
