"""Finding the weights in another tool's file or folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from precision_kit._files.errors import DamagedFileError, FileError
from precision_kit._files.reader import FileReader, Stored
from precision_kit._messages import format_names

# The keys under which training scripts keep a model's state dict.
MODEL_KEYS = ("model", "state_dict", "network_state", "model_state_dict", "model_state", "net", "module")
# In the order in which transformers looks for them. The patterns serve diffusers, peft and open_clip.
_WEIGHT_FILES = (
    *(
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ),
    *("*model.safetensors.index.json", "*model.safetensors", "*model.bin.index.json", "*model.bin"),
    *("*.safetensors.index.json", "*-of-*.safetensors"),
)


def is_state_dict(value: Any, tensor_types: Any = Tensor) -> bool:
    """Whether `value` maps names to values of which some are tensors."""
    named = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    return named and any(isinstance(item, tensor_types) for item in value.values())


def find_weights_file(folder: Path) -> Path | None:
    """The file with the weights of a Hugging Face folder, or with their index. None if there is none."""
    for pattern in _WEIGHT_FILES:
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1 or (found and found[0].match("*-of-*.safetensors")):
            raise FileError(
                f"it holds {format_names((path.name for path in found), 3)}, and no index that says "
                "which make up the model. Name a file in it, or restore model.safetensors.index.json."
            )
        if found:
            return found[0]
    return None


def read_weights_file(reader: FileReader, path: Path) -> Stored:
    """Read one file, or all the shards that a Hugging Face index names."""
    if not reader.is_json(path):
        return reader.read(path)
    weight_map = reader.read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise FileError(f"{path.name} has no 'weight_map', so it is no index of weights: name its folder.")
    shards: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    for name in dict.fromkeys(weight_map.values()):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise FileError(f"{path.name} names {name!r}, which is outside its folder.")
        if not (path.parent / name).exists():
            raise DamagedFileError(f"{path.parent / name} is missing: a sharded model needs all its files.")
        shard = reader.read(path.parent / name)
        shards[name] = shard.value if is_state_dict(shard.value) else {}
        metadata |= shard.metadata
    if lost := [key for key, name in weight_map.items() if key not in shards[name]]:
        raise DamagedFileError(
            f"the shards lack {format_names(lost, 3)}, which {path.name} lists: are they of one save?"
        )
    return Stored({key: shards[name][key] for key, name in weight_map.items()}, metadata)
