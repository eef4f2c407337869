"""Safetensors files. Ours carry checksums in their metadata, which other readers pass over."""

import json
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from precision_kit._files.atomic import atomic_path
from precision_kit._files.checksums import crc32_each
from precision_kit._files.errors import DamagedFileError, FileError
from precision_kit._files.opened import OpenFile, open_file
from precision_kit._messages import format_names

CHECKSUM_KEY = "precision_kit.crc32"
MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors itself.


def _checksums(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> dict[str, Any]:
    """One checksum for each tensor's bytes, and one for the names, dtypes, shapes and other metadata."""
    layout = {name: [str(t.dtype).removeprefix("torch."), list(t.shape)] for name, t in tensors.items()}
    others = {key: value for key, value in metadata.items() if key != CHECKSUM_KEY}
    blocks = [
        t.as_strided((t.numel(),), (1,)).view(torch.uint8).numpy() if t.numel() else b""
        for t in tensors.values()
    ]
    return {
        "header": zlib.crc32(json.dumps([layout, others], sort_keys=True).encode()),
        "tensors": dict(zip(tensors, crc32_each(blocks), strict=True)),
    }


def _verify(name: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    found = _checksums(tensors, metadata)
    try:
        stored = json.loads(metadata[CHECKSUM_KEY])
        wrong = [key for key, value in found["tensors"].items() if stored["tensors"][key] != value]
        wrong = wrong if stored["header"] == found["header"] else ["its header"]
    except (ValueError, LookupError, TypeError, RecursionError):
        wrong = ["its header"]
    if wrong:
        raise DamagedFileError(
            f"{name} is damaged, or was edited after it was saved (the checksum of {format_names(wrong, 3)} "
            "does not match): use another copy."
        )


def _from_bytes(data: bytes) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(data)
    except KeyError:  # It knows fewer dtypes than `load_file` does: it lacks F8_E8M0, for one.
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "copy")).write_bytes(data)
            return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


def load_safetensors(file: OpenFile) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata, verified if the file has our checksums."""
    length = int.from_bytes(file.data[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise DamagedFileError(
            f"{file.name} is damaged, or its header is too large: {length:,} bytes, and the limit is "
            f"{MAX_HEADER_BYTES:,}."
        )
    try:
        if file.mapped_path is None:
            tensors = _from_bytes(file.data.obj)  # type: ignore[arg-type]
        else:
            tensors = safetensors.torch.load_file(file.mapped_path)
        metadata = json.loads(bytes(file.data[8 : 8 + length])).get("__metadata__") or {}
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise DamagedFileError(
            f"{file.name} is truncated, damaged or not a file of tensors ({error!s:.200}): use another copy."
        ) from error
    if CHECKSUM_KEY in metadata:
        _verify(file.name, tensors, metadata)
    return dict(sorted(tensors.items())), metadata


def write_safetensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Replace `path`, but only by a file that is on the disk and has been read back.

    Args:
        tensors: Dense tensors of any shape, dtype and device. They may share memory.
    """
    separate, storages = {}, set()
    for name, tensor in tensors.items():  # safetensors takes only contiguous tensors that do not overlap.
        shared = (storage := (tensor.device, tensor.untyped_storage().data_ptr())) in storages
        storages.add(storage)
        separate[name] = tensor.detach().to("cpu", copy=shared).resolve_conj().resolve_neg().contiguous()
    metadata = {**metadata, CHECKSUM_KEY: json.dumps(_checksums(separate, metadata))}
    with atomic_path(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # What the umask allows. safetensors makes its files private.
        try:
            safetensors.torch.save_file(separate, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error
        temporary.chmod(mode)
        try:
            with open_file(temporary, "the new file", copy_small=False) as file:
                load_safetensors(file)
        except DamagedFileError as error:
            raise FileError(
                "the new file does not read back, so it was dropped. No other thread may change the model "
                f"during a save. Reading it gave: {error}"
            ) from error
