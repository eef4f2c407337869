"""Reads and writes the int8 file: safetensors, with a JSON header. docs/int8-format.md defines it."""

import dataclasses
import json
import os
import pickle
from collections.abc import Hashable, Mapping
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from precision_kit._files import atomic_path
from precision_kit.int8.config import Int8Config
from precision_kit.int8.selection import identity

VERSION = 1
_HEADER_KEY = "precision_kit.int8"
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_ZIP_SIGNATURE = b"PK\x03\x04"  # How torch.save's files begin.

FilePath = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Recipe:
    config: Int8Config
    dtype: torch.dtype
    shapes: dict[str, tuple[int, int]]


@dataclasses.dataclass
class Contents:
    state: dict[str, Any]  # As in the inference model's state dict.
    buffers: dict[str, Tensor]  # Those that a state dict leaves out, which a model built on meta lacks.
    recipes: dict[str, Recipe]  # By layer.


def view_key(tensor: Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory."""
    return identity(tensor), tensor.dtype, tensor.shape, tensor.stride()


def write(path: FilePath, contents: Contents) -> None:
    tensors, aliases, storages = {}, {}, set()
    first_names: dict[Hashable, str] = {}
    for name, tensor in (contents.state | contents.buffers).items():
        if (first := first_names.setdefault(view_key(tensor), name)) != name:
            aliases[name] = first
            continue
        # safetensors takes only contiguous tensors that do not overlap.
        shared = (storage := (tensor.device, tensor.untyped_storage().data_ptr())) in storages
        storages.add(storage)
        tensors[name] = (tensor.detach().to("cpu", copy=True) if shared else tensor.detach()).contiguous()
    layers = {
        name: {
            "config": dataclasses.asdict(recipe.config),
            "dtype": str(recipe.dtype).removeprefix("torch."),
            "shapes": recipe.shapes,
        }
        for name, recipe in contents.recipes.items()
    }
    header = {"version": VERSION, "layers": layers, "aliases": aliases, "buffers": list(contents.buffers)}
    with atomic_path(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # What the umask allows. safetensors makes its files private.
        safetensors.torch.save_file(tensors, temporary, {"format": "pt", _HEADER_KEY: json.dumps(header)})
        temporary.chmod(mode)


def read(path: FilePath) -> Contents:
    """The tensors may be mapped from the file: copy those that you keep."""
    with open(path, "rb") as file:
        start = file.read(len(_ZIP_SIGNATURE))
    metadata: dict[str, str] = {}
    try:
        if start == _ZIP_SIGNATURE:
            state = torch.load(os.fspath(path), "cpu", weights_only=True, mmap=True)
        else:
            with safetensors.safe_open(path, "pt") as opened:
                state = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
                metadata = opened.metadata() or {}
    except pickle.UnpicklingError as error:
        raise ValueError("it holds Python objects: save model.state_dict(), not the model.") from error
    except (safetensors.SafetensorError, RuntimeError, OSError) as error:
        raise ValueError(f"it is truncated, damaged or not a file of tensors ({error}).") from error
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise ValueError(f"it holds a {type(state).__name__}, not a state dict.")
    if _HEADER_KEY not in metadata:
        return Contents(dict(state), {}, {})
    try:
        return _with_header(dict(state), json.loads(metadata[_HEADER_KEY]))
    except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"its metadata is damaged, or names a missing tensor ({error!r}).") from error


def _with_header(state: dict[str, Tensor], header: dict[str, Any]) -> Contents:
    if header["version"] != VERSION:
        raise ValueError(
            f"it has format version {header['version']!r}, and this release reads version {VERSION}: "
            "upgrade precision_kit."
        )
    state |= {name: state[first] for name, first in header["aliases"].items()}
    buffers = {name: state.pop(name) for name in header["buffers"]}
    recipes = {
        name: Recipe(
            Int8Config(**layer["config"]),
            _DTYPES[layer["dtype"]],
            {matrix: tuple(shape) for matrix, shape in layer["shapes"].items()},
        )
        for name, layer in header["layers"].items()
    }
    return Contents(state, buffers, recipes)
