"""The folders of `torch.distributed.checkpoint`.

Its own loader checks no checksum and passes over a missing shard, so the blocks are read here.
"""

import copy
import functools
import json
import math
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from precision_kit._files import DamagedFileError, FileError
from precision_kit._files.archives import ZIP_SIGNATURE, load_archive_bytes
from precision_kit._files.reader import FileReader
from precision_kit._files.state_dicts import MODEL_KEYS, is_state_dict
from precision_kit._files.unpickling import UnsafePickleError
from precision_kit._values import same_values
from precision_kit.checkpoint.formats.contents import Contents
from precision_kit.checkpoint.formats.foreign import read_foreign
from precision_kit.checkpoint.formats.stored_shards import Saved, StoredShards

METADATA = ".metadata"
SAFETENSORS_SHARDS = "shard-*-model-*.safetensors"
SHARDING_KEY = "DCP_SHARDING_INFO"

Block = tuple[Sequence[int], Sequence[int], Callable[[], Tensor]]  # Offsets, sizes, and how to read it.


def _mixed(key: str) -> FileError:
    return DamagedFileError(
        f"its shards hold more than one version of {key}, so they are of different saves. A save on fewer "
        "ranks leaves the last files of an earlier one: delete those, or save to an empty folder."
    )


def _joined(key: str, shape: Sequence[int], dtype: torch.dtype, blocks: list[Block]) -> Saved:
    blocks = [block for block in blocks if math.prod(block[1])]
    if (count := sum(math.prod(sizes) for _, sizes, _ in blocks)) < math.prod(shape):
        raise DamagedFileError(f"the shards of {key} do not make up the whole tensor: a file is missing.")
    if count > math.prod(shape):
        raise _mixed(key)
    if len(blocks) < 2:
        return blocks[0][2]() if blocks else torch.empty(shape, dtype=dtype, device="cpu")
    rows = [(number, 0, *offsets, *sizes) for number, (offsets, sizes, _) in enumerate(blocks)]
    fetch = functools.cache(lambda number, _: blocks[number][2]())
    return StoredShards(torch.Size(shape), dtype, torch.tensor(rows, device="cpu"), fetch)


def _unflattened(values: Mapping[str, Any], key_paths: Mapping[str, Sequence[Any]]) -> Any:
    """Nest the values again. In a key path a number is a position in a list, and a string a dict's key."""
    root: dict[Any, Any] = {}
    for key, value in values.items():
        *parents, last = key_paths.get(key, (key,))
        functools.reduce(lambda node, part: node.setdefault(part, {}), parents, root)[last] = value

    def with_lists(node: Any) -> Any:
        if type(node) is not dict:
            return node
        if node and all(type(key) is int for key in node):
            return [with_lists(node.get(index)) for index in range(max(node) + 1)]
        return {key: with_lists(value) for key, value in node.items()}

    return with_lists(root)


def _as_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """Bring the layouts of torch's tutorial and of torchtitan into the one that `read_foreign` knows."""
    if not any(is_state_dict(state.get(key), Saved) for key in MODEL_KEYS):
        inner = [key for key, value in state.items() if isinstance(value, dict) and "model" in value]
        if len(inner) == 1:  # {"app": {"model": ..., "optim": ...}}
            state = {**state, **state[inner[0]]}
            del state[inner[0]]
        elif model := {key: value for key, value in state.items() if isinstance(value, Saved)}:
            state = {**{key: value for key, value in state.items() if key not in model}, "model": model}
    if "optim" in state and "optimizer" not in state:
        state["optimizer"] = state.pop("optim")
    if isinstance(counters := state.get("train_state"), dict) and "step" in counters:
        state.setdefault("step", counters["step"])
    for optimizer in state.values():
        if isinstance(optimizer, dict) and isinstance(optimizer.get("param_groups"), list):
            # The writer turns every key into a string, also the numbers of an optimizer's parameters.
            ids = {str(key): key for group in optimizer["param_groups"] for key in group["params"]}
            for parent, name in ((optimizer, "state"), (optimizer.get("amp", {}), "master_weights")):
                parent[name] = {ids.get(key, key): value for key, value in parent.get(name, {}).items()}
    return state


def with_live_keys(saved: Any, live: Any) -> Any:
    """Give the dicts in a saved state the class of the live ones, and the keys that became strings."""
    if isinstance(saved, list) and isinstance(live, (list, tuple)):
        return [with_live_keys(*pair) for pair in zip(saved, [*live, *[None] * len(saved)], strict=False)]
    if not (isinstance(saved, dict) and isinstance(live, dict)):
        return saved
    keys = {str(key): key for key in live}
    if live and {type(key) for key in live} == {int}:  # The saved ones may be others, as milestones may.
        keys |= {key: int(key) for key in saved if re.fullmatch(r"-?[0-9]+", str(key))}
    result = copy.copy(live)
    result.clear()
    for key, value in saved.items():
        result[keys.get(key, key)] = with_live_keys(value, live.get(keys.get(key, key)))
    return result


def read_dcp(reader: FileReader, folder: Path) -> Contents:
    """Read a folder of `torch.distributed.checkpoint.save` with its default writer."""
    if not reader.trusted:
        raise UnsafePickleError(f"the pickle {METADATA} of torch.distributed.checkpoint")
    with reader.open(folder / METADATA) as file:
        try:
            metadata = pickle.loads(file.data)
            entries, locations = metadata.state_dict_metadata, metadata.storage_data
        except Exception as error:
            raise DamagedFileError(f"{file.name} is truncated or damaged ({error!r:.200}).") from error
    by_offsets = {(index.fqn, index.offset): location for index, location in locations.items()}

    @functools.cache
    def bytes_of(name: str) -> memoryview:
        if not (folder / name).exists():
            raise DamagedFileError(f"{folder / name} is missing: a sharded checkpoint needs all its files.")
        with reader.open(folder / name) as file:
            return file.data

    def read(key: str, offsets: torch.Size | None) -> Any:
        at = by_offsets[key, offsets]
        data = bytes(bytes_of(at.relative_path)[at.offset : at.offset + at.length])
        if not data.startswith(ZIP_SIGNATURE):
            raise DamagedFileError(
                f"{key} in {at.relative_path} is damaged, or was not stored by torch.save. If it is "
                "compressed, convert it with torch.distributed.checkpoint.format_utils.dcp_to_torch_save."
            )
        return load_archive_bytes(f"{key} in {at.relative_path}", data, (), trusted=True)

    values = {}
    for key, entry in entries.items():
        if hasattr(entry, "chunks"):
            blocks: list[Block] = [
                (c.offsets, c.sizes, functools.partial(read, key, c.offsets)) for c in entry.chunks
            ]
            values[key] = _joined(key, entry.size, entry.properties.dtype, blocks)
        else:
            values[key] = read(key, None)
    contents = read_foreign(_as_checkpoint(_unflattened(values, metadata.planner_data or {})))
    contents.string_keys = True
    return contents


def read_dcp_safetensors(reader: FileReader, folder: Path) -> Contents:
    """Read the shards of `HuggingFaceStorageWriter(save_distributed=True)`, which writes no index."""
    found: dict[str, dict[tuple[int, ...], Tensor]] = defaultdict(dict)
    for path in sorted(folder.glob(SAFETENSORS_SHARDS)):
        tensors, metadata = reader.read(path)
        try:
            sharding = json.loads(metadata[SHARDING_KEY])
            offsets = {key: tuple(sharding[key]["saved_offsets"]) for key in tensors}
        except (KeyError, ValueError) as error:
            raise FileError(f"{path.name} does not say where its shards belong ({error!r}).") from error
        for key, tensor in tensors.items():
            first = found[key].setdefault(offsets[key], tensor)
            if not first.numel():
                found[key][offsets[key]] = tensor
            elif tensor.numel() and not (first.dtype == tensor.dtype and same_values(first, tensor)):
                raise _mixed(key)
    model = {}
    for key, shards in found.items():
        ends = [[start + size for start, size in zip(at, t.shape, strict=True)] for at, t in shards.items()]
        blocks: list[Block] = [(at, tensor.shape, tensor.detach) for at, tensor in shards.items()]
        model[key] = _joined(
            key, [max(end) for end in zip(*ends, strict=True)], next(iter(shards.values())).dtype, blocks
        )
    return Contents(model, nested=True)
