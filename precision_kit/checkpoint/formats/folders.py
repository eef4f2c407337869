"""The folders of Hugging Face's libraries: `save_pretrained`, the Trainer and accelerate's `save_state`."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from precision_kit._files import FileError
from precision_kit._files.reader import FileReader
from precision_kit._files.state_dicts import find_weights_file, read_weights_file
from precision_kit._messages import format_names
from precision_kit.checkpoint.formats.adapters import ADAPTER_STEM
from precision_kit.checkpoint.formats.contents import Contents
from precision_kit.checkpoint.formats.dcp import SHARDING_KEY
from precision_kit.checkpoint.formats.foreign import read_foreign

# The Trainer's name and accelerate's, under the key that `read_foreign` knows.
_STATE_FILES = {
    "optimizer": ("optimizer.pt", "optimizer.bin"),
    "scheduler": ("scheduler.pt", "scheduler.bin"),
    "scaler": ("scaler.pt",),
}
_TRAINER_STATE = "trainer_state.json"
# How the names of all their files of training state begin.
_TRAINING_STATE = (
    *("optimizer", "scheduler", "scaler", "rng_state", "random_states", "training_args", "sampler"),
    *("dl_state_dict", "custom_checkpoint", "global_step", "model_", "pytorch_model_", ADAPTER_STEM),
)


def read_folder(reader: FileReader, folder: Path, needed: Collection[str], adapter: Path | None) -> Contents:
    """Read the weights or else `adapter`, the counters, and the "optimizer" and "scheduler" if `needed`."""
    if (weights := adapter or find_weights_file(folder)) is None:
        entries = format_names(sorted(path.name for path in folder.iterdir())) or "nothing"
        raise FileError(
            f"it is a directory that holds no checkpoint under a usual name (it has {entries}). Name a file "
            "or a folder in it, or use CheckpointManager."
        )
    model, metadata = read_weights_file(reader, weights)
    stored: dict[str, Any] = {"model": model}
    used = {weights.name}
    for key, names in _STATE_FILES.items():
        name = next((name for name in names if (folder / name).is_file()), None)
        if name and (key if key != "scaler" else "optimizer") in needed:
            stored[key] = reader.read(folder / name).value
            used.add(name)
    if (folder / _TRAINER_STATE).is_file():
        stored["trainer_state"] = state = reader.read_json(folder / _TRAINER_STATE)
        stored |= {key: state[key] for key in ("global_step", "epoch") if state.get(key) is not None}
    contents = read_foreign(stored)
    contents.nested = SHARDING_KEY in metadata
    contents.source = weights
    present = [path.name for path in sorted(folder.iterdir()) if not path.name.endswith((".json", ".md"))]
    if left := [name for name in present if name.startswith(_TRAINING_STATE) and name not in used]:
        contents.notes.append(f"these files are not loaded: {format_names(left, 10)}")
    return contents
