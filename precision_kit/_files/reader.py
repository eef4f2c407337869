"""Reading the files of one load."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from precision_kit._files.archives import PICKLE_SIGNATURE, ZIP_SIGNATURE, load_archive
from precision_kit._files.errors import DamagedFileError, FileChangedError, FileError
from precision_kit._files.opened import OpenFile, open_file
from precision_kit._files.safetensors_io import MAX_HEADER_BYTES, load_safetensors
from precision_kit._files.unpickling import harmless_types

_DIRECTORY_BYTES = 16 << 20  # The end of an archive, where the checksums of all its records lie.


class Stored(NamedTuple):
    """A file's object, with tensors on the CPU, and its metadata if it is a safetensors file."""

    value: Any
    metadata: dict[str, str]


def _was_overwritten(before: os.stat_result, path: Path) -> bool:
    try:
        now = path.stat()
    except FileNotFoundError:
        return False
    same_file = os.path.samestat(before, now)
    return same_file and (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns)


class FileReader:
    """Opens, verifies and parses files. Tensors may be mapped from them, so copy those that you keep.

    Args:
        root: The path that the user gave. Messages call it "the file", and name the files under it.
        trusted: Unpickle any object.
        fingerprint: Compute `fingerprints`.

    Attributes:
        fingerprints: For each file that was read, a number that differs if its contents do.
    """

    def __init__(self, root: Path, trusted: bool = False, fingerprint: bool = False) -> None:
        self.root, self.trusted, self._fingerprint = root, trusted, fingerprint
        self.fingerprints: dict[Path, int] = {}
        self._statuses: dict[Path, os.stat_result] = {}
        self._mapped: list[Path] = []

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[OpenFile]:
        """Open a file to parse it yourself."""
        with open_file(path, "the file" if path == self.root else str(path)) as file:
            self._statuses[path] = file.status  # type: ignore[assignment]
            if self._fingerprint:
                data = file.data[-_DIRECTORY_BYTES:] if file.data[:4] == ZIP_SIGNATURE else file.data
                self.fingerprints[path] = zlib.crc32(data)
            try:
                yield file
            finally:
                self._check(path)
            if file.mapped_path is not None:
                self._mapped.append(path)

    def read(self, path: Path) -> Stored:
        """Read a file of `torch.save` or safetensors, whatever its name ends in."""
        with self.open(path) as file:
            head = bytes(file.data[:9])
            if head[8:] == b"{" and not head.startswith(ZIP_SIGNATURE):
                return Stored(*load_safetensors(file))
            if head.startswith((ZIP_SIGNATURE, PICKLE_SIGNATURE)):
                return Stored(load_archive(file, harmless_types(), self.trusted), {})
            lfs = file.data[:23] == b"version https://git-lfs"
            hint = " It is a pointer of Git LFS: run `git lfs pull`." if lfs else ""
            raise DamagedFileError(
                f"{file.name} is not a file of torch.save or safetensors: it begins with {head!r}.{hint}"
            )

    def is_json(self, path: Path) -> bool:
        """Whether a file is named as JSON, and is not a file of tensors under such a name."""
        if path.suffix != ".json":
            return False
        with self.open(path) as file:
            head = bytes(file.data[:9])
        return head[7:] != b"\0{" and not head.startswith((ZIP_SIGNATURE, PICKLE_SIGNATURE))

    def read_json(self, path: Path) -> dict[str, Any]:
        """Read a JSON object."""
        with self.open(path) as file:
            if len(file.data) > MAX_HEADER_BYTES:
                raise FileError(
                    f"{file.name} has {len(file.data):,} bytes. The limit is {MAX_HEADER_BYTES:,}."
                )
            try:
                value = json.loads(bytes(file.data))
            except (ValueError, RecursionError) as error:
                raise DamagedFileError(f"{file.name} is not valid JSON ({error}).") from error
            if not isinstance(value, dict):
                raise FileError(f"{file.name} holds a {type(value).__name__}, not a JSON object.")
            return value

    def was_replaced(self, path: Path) -> bool:
        """Whether a file that was read is gone from its path, or another has taken its place."""
        try:
            before, now = self._statuses[path], path.stat()
        except FileNotFoundError:
            return True
        return not os.path.samestat(before, now) or before.st_mtime_ns != now.st_mtime_ns

    def _check(self, path: Path) -> None:
        if _was_overwritten(self._statuses[path], path):
            raise FileChangedError(
                f"another program wrote into {path} during the load, so the loaded values cannot be trusted. "
                "Load again when it has finished, or have it write a new file and rename that."
            )

    def check_unchanged(self) -> None:
        """Call this after copying the tensors: writing into a mapped file changes them under the reader."""
        for path in self._mapped:
            self._check(path)
