"""Reading one file without running code from it, and writing one that is sure to open again."""

import argparse
import contextlib
import mmap
import os
import pathlib
import pickle
import re
import struct
import types
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from precision_kit._files import atomic_path
from precision_kit.checkpoint.errors import DamagedError, Refusal

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_THREADS = min(8, os.cpu_count() or 1)


def _numpy_dtype(code: str, *_: object) -> np.dtype:
    dtype = np.dtype(code)
    if dtype.kind not in "biufcSUMm":
        raise pickle.UnpicklingError(f"GLOBAL numpy.dtype({code!r}) can hold any object")
    return dtype


def _numpy_array(*_: object) -> np.ndarray:
    return np.empty(0)  # The pickle fills it next.


def _harmless_types() -> list[Any]:
    """What real checkpoints hold besides tensors, under the names that pickles use.

    NumPy's own constructors can make an array of pointers out of bytes, so narrower ones answer to their
    names. The array class must be listed for its instances to be filled, but no pickle can spell its name.
    """
    scalar = np.float32(0).__reduce__()[0]
    paths: list[type] = [pathlib.PurePosixPath, pathlib.PureWindowsPath, type(Path())]
    return [
        *(argparse.Namespace, types.SimpleNamespace, torch.torch_version.TorchVersion, bytes, range, slice),
        *((kind, f"{home}.{kind.__name__}") for kind in paths for home in ("pathlib", "pathlib._local")),
        *{type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"},
        (np.ndarray, "\n\n"),
        (_numpy_array, "numpy.ndarray"),
        (_numpy_dtype, "numpy.dtype"),
        *((_numpy_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
        *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    ]


def _allowing_harmless_types() -> contextlib.AbstractContextManager[None]:
    already = torch.serialization.get_safe_globals()  # torch would withdraw these too on leaving.
    return torch.serialization.safe_globals([kind for kind in _harmless_types() if kind not in already])


def _refused_name(error: Exception) -> str:
    found = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>|(\S+ must be imported to load \w+)", str(error))
    return next(filter(None, found.groups())) if found else ""


def _first_bytes(path: Path) -> bytes:
    with open(path, "rb") as file:
        head = file.read(9)
    if not head:
        raise DamagedError(f"{path} is empty: it was never written, or its copy failed.")
    return head


def _bytes_of(file: BinaryIO) -> mmap.mmap | memoryview:
    try:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:  # Some file systems cannot map a file.
        return memoryview(file.read())


def verify(path: Path) -> None:
    """Compare a `torch.save` archive with its own checksums, which `torch.load` does not."""
    if not _first_bytes(path).startswith(_ZIP):
        return
    with open(path, "rb") as file, _bytes_of(file) as data:

        def is_whole(record: zipfile.ZipInfo) -> bool:
            if record.external_attr & 0x10 and record.file_size:  # torch would skip it as a directory.
                return False
            if not record.CRC or record.compress_type != zipfile.ZIP_STORED:  # No checksum of these bytes.
                return True
            start = record.header_offset + 30
            start += sum(struct.unpack("<HH", data[start - 4 : start]))
            with memoryview(data) as view:
                return zlib.crc32(view[start : start + record.file_size]) == record.CRC

        try:
            with zipfile.ZipFile(file) as archive, ThreadPoolExecutor(_THREADS) as pool:
                whole = all(pool.map(is_whole, archive.infolist()))
        except (zipfile.BadZipFile, struct.error, NotImplementedError, ValueError) as error:
            raise DamagedError(f"{path} is truncated or damaged ({error}): use another copy.") from error
    if not whole:
        raise DamagedError(f"{path} is damaged (its data do not match their checksum): use another copy.")


def _is_flat(path: Path) -> bool:
    """torch would map the compressed bytes of an archive that was packed again as if they were values."""
    with zipfile.ZipFile(path) as archive:
        return all(record.compress_type == zipfile.ZIP_STORED for record in archive.infolist())


def _load(path: Path, weights_only: bool, mapped: bool) -> Any:
    """Where the file system or a limit on memory forbids mapping the file, it is read."""
    try:
        return torch.load(path, "cpu", weights_only=weights_only, mmap=mapped)
    except RuntimeError as error:
        if not mapped or "unable to mmap" not in str(error):
            raise
    return torch.load(path, "cpu", weights_only=weights_only)


def read(path: Path, trusted: bool) -> Any:
    """The file's contents on the CPU. Tensors are mapped where the format allows, so copy those you keep."""
    head = _first_bytes(path)
    is_safetensors = head[8:] == b"{" and not head.startswith(_ZIP)
    if not is_safetensors and not head.startswith((_ZIP, _PICKLE)):
        raise DamagedError(f"{path} is not a file of torch.save or safetensors: it begins with {head!r}.")
    try:
        if is_safetensors:
            from safetensors.torch import load_file

            return load_file(path)
        with _allowing_harmless_types():
            return _load(path, not trusted, head.startswith(_ZIP) and _is_flat(path))
    except (MemoryError, OSError):
        raise
    except Exception as error:
        if re.search("allocate memory|not enough memory|unable to (open|mmap)", str(error)):
            raise  # The machine's fault, not the file's.
        unpickling = isinstance(error, pickle.UnpicklingError) and not trusted
        name = "TorchScript code" if "TorchScript" in str(error) else unpickling and _refused_name(error)
        if name or (unpickling and head.startswith(_ZIP)):
            raise Refusal(
                f"it holds {name or 'a pickle that torch cannot check'}, and loading that can run code. "
                "If you trust where the file came from, pass trusted=True."
            ) from error
        if trusted and isinstance(error, (AttributeError, ImportError)):
            raise Refusal(f"it needs code that is not installed here ({error}).") from error
        raise DamagedError(f"{path} is truncated, damaged or not a checkpoint ({error!r:.200}).") from error


def write(path: Path, contents: dict[str, Any]) -> None:
    """Replace `path`, but only by a file that is on the disk and has been opened once."""
    with atomic_path(path) as temporary:
        try:
            with open(temporary, "wb") as file:
                torch.save(contents, file)
        except (OSError, RuntimeError) as error:
            # torch's writer hides a full disk behind its own failure to close the archive.
            cause = error if isinstance(error, OSError) else error.__context__
            if isinstance(cause, OSError):
                raise OSError(cause.errno, cause.strerror, str(path)) from error
            raise
        try:
            _load(temporary, weights_only=True, mapped=True)
        except pickle.UnpicklingError as error:
            raise Refusal(
                f"the state holds {_refused_name(error) or 'a value'}, which torch.load(weights_only=True) "
                "refuses. Store plain tensors, numbers and strings."
            ) from error
