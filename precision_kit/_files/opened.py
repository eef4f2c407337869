"""A file that is opened once, so that the bytes that are verified are the bytes that are loaded."""

import contextlib
import io
import mmap
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from precision_kit._files.errors import DamagedFileError, FileError

# A file up to this size is copied into memory, where no writer can reach it. A larger one is mapped.
COPY_BYTES = 64 << 20


@dataclass(frozen=True)
class OpenFile:
    """An open file as a stream, as memory and by name. All three still hold if its path is replaced.

    Attributes:
        name: What messages call the file.
        mapped_path: For libraries that map a file by name, a name of this very file. None for a copy.
        status: The file's `fstat` when it was opened.
    """

    name: str
    stream: BinaryIO
    data: memoryview
    mapped_path: str | None
    status: os.stat_result | None = None


@contextlib.contextmanager
def open_file(path: Path, name: str, copy_small: bool = True) -> Iterator[OpenFile]:
    """Open a regular file that is not empty."""
    if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for a writer.
        raise FileError(f"{name} is not a regular file: copy its contents into one.")
    with open(path, "rb") as stream:
        status, mapping = os.fstat(stream.fileno()), None
        if status.st_size > (COPY_BYTES if copy_small else 0):
            with contextlib.suppress(OSError):  # Some file systems cannot map a file.
                mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
        if mapping is not None:
            # Windows has no name for a descriptor, but lets nobody replace an open file.
            mapped_path = str(path) if os.name == "nt" else f"/dev/fd/{stream.fileno()}"
            yield OpenFile(name, stream, memoryview(mapping), mapped_path, status)
        elif data := stream.read():
            yield OpenFile(name, io.BytesIO(data), memoryview(data), None, status)
        else:
            raise DamagedFileError(f"{name} is empty: it was never written, or its copy failed.")
