"""Files of `torch.save`: zip archives with a checksum for each record, and the bare pickles of old."""

import contextlib
import io
import pickle
import struct
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from precision_kit._files.atomic import atomic_path
from precision_kit._files.checksums import crc32_each
from precision_kit._files.errors import DamagedFileError, FileError
from precision_kit._files.opened import OpenFile, open_file
from precision_kit._files.unpickling import TRUSTING_PICKLE, UnsafePickleError, allowing
from precision_kit._messages import format_names
from precision_kit._torch_private import archive_offsets

ZIP_SIGNATURE, PICKLE_SIGNATURE = b"PK\x03\x04", b"\x80"
MAX_PICKLE_BYTES = 2 << 30

_DIRECTORY_ATTRIBUTE = 0x10
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    OverflowError,
    RuntimeError,
    ValueError,
)


def _records(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """The archive's files by torch's names for them, which leave out the top folder."""
    return {info.filename.partition("/")[2]: info for info in archive.infolist() if info.filename[-1:] != "/"}


def _is_intact(file: OpenFile, archive: zipfile.ZipFile) -> bool:
    """Compare the bytes that torch will read with the archive's checksums, which `torch.load` does not."""
    records, offsets, stored = _records(archive), archive_offsets(file.stream), {}
    names = archive.namelist()
    if not records.keys() <= offsets.keys() or not len(offsets) <= len(set(names)) == len(names):
        return False
    for name, info in records.items():
        compressed = info.compress_type != zipfile.ZIP_STORED
        if info.external_attr & _DIRECTORY_ATTRIBUTE:  # torch would leave its tensor unfilled.
            return False
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or info.header_offset < 0:
            return False
        with archive.open(info) as record:  # This compares the record's header with the directory.
            while compressed and record.read(1 << 20):  # And this, at its end, the checksum.
                pass
        if not compressed:
            stored[info] = file.data[offsets[name] : offsets[name] + info.file_size]
            if not len(stored[info]) == info.file_size == info.compress_size:
                return False
    if not any(info.CRC for info in records.values()):  # torch.serialization.set_crc32_options(False)
        return True
    return crc32_each(list(stored.values())) == [info.CRC for info in stored]


def _verified_archive(file: OpenFile) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(file.stream)
        size = getattr(_records(archive).get("data.pkl"), "file_size", 0)
        intact = size <= MAX_PICKLE_BYTES and _is_intact(file, archive)
    except _ZIP_ERRORS as error:
        raise DamagedFileError(
            f"{file.name} is truncated, damaged or not from torch.save ({error!s:.200}): use another copy."
        ) from error
    if size > MAX_PICKLE_BYTES:
        raise DamagedFileError(
            f"{file.name} is damaged, or has too much data outside tensors: {size:,} bytes, and the limit is "
            f"{MAX_PICKLE_BYTES:,}. Store large data as tensors."
        )
    if not intact:
        raise DamagedFileError(
            f"{file.name} is damaged (its data do not match their checksum): use another copy."
        )
    return archive


def _refused_part(file: OpenFile, is_archive: bool, error: pickle.UnpicklingError) -> str:
    """What `torch.load(weights_only=True)` refused. torch can list the classes only of an archive."""
    names = []
    if is_archive:
        file.stream.seek(0)
        with contextlib.suppress(pickle.UnpicklingError, EOFError, ValueError):
            names = torch.serialization.get_unsafe_globals_in_checkpoint(file.stream)
    reason = str(error.__context__ or error).partition(". ")[0]
    return format_names(sorted(names)) or f"a pickle that torch refuses ({reason:.200})"


def load_archive(file: OpenFile, allowed: Sequence[Any], trusted: bool = False) -> Any:
    """Verify a file of `torch.save` and return its object, with tensors on the CPU.

    Args:
        allowed: Types to allow beyond those of `torch.load(weights_only=True)`.
        trusted: Allow every type.
    """
    archive = _verified_archive(file) if file.data[:4] == ZIP_SIGNATURE else None
    records = {} if archive is None else _records(archive)
    if "constants.pkl" in records and not trusted:
        raise UnsafePickleError("TorchScript code")
    # torch would map the bytes of an archive that was compressed later as if they were values.
    flat = bool(records) and all(info.compress_type == zipfile.ZIP_STORED for info in records.values())
    mapped = flat and file.mapped_path is not None and "constants.pkl" not in records
    source: Any = file.mapped_path if mapped else file.stream
    file.stream.seek(0)
    try:
        if trusted:
            return torch.load(source, "cpu", TRUSTING_PICKLE, weights_only=False, mmap=mapped)
        with allowing(allowed):
            return torch.load(source, "cpu", weights_only=True, mmap=mapped)
    except (FileError, MemoryError, OSError):
        raise
    except Exception as error:
        if "data.pkl" in records and type(error) is RuntimeError:
            raise  # The checksums hold, so the fault is the machine's, such as a lack of memory.
        if trusted and isinstance(error, (AttributeError, ImportError)):
            raise FileError(f"it needs code that is not installed here ({error}).") from error
        if not trusted and isinstance(error, pickle.UnpicklingError):
            with allowing(allowed):
                raise UnsafePickleError(_refused_part(file, archive is not None, error)) from error
        raise DamagedFileError(
            f"{file.name} is truncated, damaged or not a checkpoint ({error!r:.200})."
        ) from error


def load_archive_bytes(name: str, data: bytes, allowed: Sequence[Any], trusted: bool) -> Any:
    """`load_archive` for an archive that is a part of a larger file."""
    return load_archive(OpenFile(name, io.BytesIO(data), memoryview(data), None), allowed, trusted)


def write_archive(path: Path, contents: object, allowed: Sequence[Any] = ()) -> None:
    """Replace `path`, but only by a file that is on the disk and has been read back.

    Args:
        allowed: Types that `contents` may hold beyond those of `torch.load(weights_only=True)`.
    """
    with atomic_path(path) as temporary:
        try:
            with open(temporary, "wb") as stream:
                torch.save(contents, stream)
        except (OSError, RuntimeError) as error:
            # torch's writer hides a full disk behind its own failure to close the archive.
            cause = error if isinstance(error, OSError) else error.__context__
            if isinstance(cause, OSError):
                raise OSError(cause.errno, cause.strerror, str(path)) from error
            raise
        try:
            with open_file(temporary, "the new file", copy_small=False) as file:
                load_archive(file, allowed)
        except UnsafePickleError as error:
            raise FileError(
                f"the state holds {error.what}, which torch.load(weights_only=True) refuses. Store plain "
                "tensors, numbers and strings."
            ) from error
        except DamagedFileError as error:
            raise FileError(
                "the new file does not read back, so it was dropped. If another thread changed the tensors "
                "meanwhile, save between steps, with CheckpointManager's background=True. Reading it gave: "
                f"{error}"
            ) from error
