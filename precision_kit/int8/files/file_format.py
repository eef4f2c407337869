"""Reads and writes the int8 file: safetensors, with a JSON header. docs/int8-format.md defines it."""

import dataclasses
import json
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from precision_kit._files import DamagedFileError, FileError
from precision_kit._files.reader import FileReader
from precision_kit._files.safetensors_io import CHECKSUM_KEY, write_safetensors
from precision_kit._files.state_dicts import MODEL_KEYS, find_weights_file, is_state_dict, read_weights_file
from precision_kit._files.unpickling import UnsafePickleError
from precision_kit._values import view_key
from precision_kit.int8.files.comfy_file import pop_markers
from precision_kit.int8.files.description import Description, StoredLayer, is_ours
from precision_kit.int8.layers.codes import is_placeholder

VERSION = 2  # Version 1 is the same, without input scales and some kinds of layer.
_HEADER_KEY = "precision_kit.int8"


@dataclasses.dataclass
class Contents:
    state: dict[str, Any]  # As in the inference model's state dict.
    buffers: dict[str, Tensor]  # Those that a state dict leaves out, which a model built on meta lacks.
    layers: dict[str, StoredLayer]
    markers: dict[str, Any] = dataclasses.field(default_factory=dict)  # ComfyUI's. `state` is in its form.


def write(path: Path, contents: Contents) -> None:
    """Replace `path` atomically. A tensor that has several keys is stored once."""
    tensors, aliases = {}, {}
    first_names: dict[Hashable, str] = {}
    for name, tensor in (contents.state | contents.buffers).items():
        if (first := first_names.setdefault(view_key(tensor), name)) == name:
            tensors[name] = tensor
        else:
            aliases[name] = first
    header = {
        "version": VERSION,
        "layers": {name: layer.to_json() for name, layer in contents.layers.items()},
        "aliases": aliases,
        "buffers": list(contents.buffers),
        "has_checksums": True,
    }
    write_safetensors(path, tensors, {"format": "pt", _HEADER_KEY: json.dumps(header)})


def read(reader: FileReader) -> Contents:
    """Read the file or Hugging Face folder `reader.root`. Copy the tensors that you keep."""
    path = find_weights_file(reader.root) if reader.root.is_dir() else reader.root
    if path is None:
        raise FileError("it is a directory with no file of weights: name the file.")
    try:
        state, metadata = read_weights_file(reader, path)
    except UnsafePickleError as error:
        raise FileError(
            f"it holds Python objects ({error.what}): save model.state_dict(), not the model."
        ) from error
    if isinstance(state, Mapping):  # A training script keeps the weights under one of its keys.
        state = next(filter(is_state_dict, map(state.get, MODEL_KEYS)), state)
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise FileError(f"it holds a {type(state).__name__}, not a state dict.")
    if _HEADER_KEY not in metadata:
        markers = pop_markers(state := dict(state), metadata)
        return Contents(state, {}, {}, markers) if markers else _with_description(state, reader, path)
    try:
        header = json.loads(metadata[_HEADER_KEY])
        if header.get("has_checksums") and CHECKSUM_KEY not in metadata:
            raise DamagedFileError(
                "its checksums are gone, so it is damaged or was edited: use another copy."
            )
        return _with_header(dict(state), header)
    except (json.JSONDecodeError, RecursionError, AttributeError, KeyError, TypeError) as error:
        raise DamagedFileError(f"its metadata is damaged, or names a missing tensor ({error!r}).") from error


def _with_description(state: dict[str, Tensor], reader: FileReader, path: Path) -> Contents:
    """The contents of a folder that `save_pretrained` wrote, or else of a plain state dict."""
    coded = any(is_placeholder(value) and key + "_int8" in state for key, value in state.items())
    config = path.with_name("config.json")
    in_folder = coded and path.name.startswith("model.") and config.exists()
    stored = reader.read_json(config).get("quantization_config") if in_folder else None
    if not (stored and is_ours(stored) and "version" in stored):
        return Contents(state, {}, {})
    description = Description.from_json(stored)
    buffers = {name: state.pop(name) for name in description.buffers if name in state}
    return Contents(state, buffers, description.layers)


def _with_header(state: dict[str, Tensor], header: dict[str, Any]) -> Contents:
    if header["version"] not in range(1, VERSION + 1):
        raise FileError(
            f"it has format version {header['version']!r}, and this release reads up to {VERSION}: "
            "upgrade precision_kit."
        )
    state |= {name: state[first] for name, first in header["aliases"].items()}
    buffers = {name: state.pop(name) for name in header["buffers"]}
    return Contents(state, buffers, {name: StoredLayer.from_json(e) for name, e in header["layers"].items()})
