"""Writes that leave either the old file or the whole new one, whenever the process dies."""

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from precision_kit._files.paths import FilePath, check_links

_TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{16}\.partial")
_STEM_BYTES = 100  # Of the name that a temporary file repeats. Some file systems allow 143 bytes in all.


def leftover_of(name: str) -> str | None:
    """If `name` is a temporary file of `atomic_path`, the name that it was to be given.

    A long name comes back cut short.
    """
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


@contextlib.contextmanager
def atomic_path(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path to write to. It becomes `path` only if the block finishes."""
    check_links(Path(path).parent)
    target = Path(os.path.realpath(path))  # Write through a symbolic link, as open() does.
    if target.is_dir():
        raise IsADirectoryError(f"{os.fspath(path)} is a directory: give the name of a file.")
    if target.exists() and not target.is_file():
        raise OSError(f"{os.fspath(path)} is not a regular file, and would be replaced by one: name another.")
    target.parent.mkdir(parents=True, exist_ok=True)
    stem = os.fsencode(target.name)[:_STEM_BYTES].decode(errors="ignore")
    temporary = target.with_name(f".{stem}.{secrets.token_hex(8)}.partial")
    try:
        yield temporary
        fsync_path(temporary)
        with contextlib.suppress(OSError):  # There may be no earlier file, or no modes on this disk.
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    fsync_path(target.parent)
