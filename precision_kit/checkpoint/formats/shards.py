"""The directory form of a checkpoint, for state that is not the same on all ranks.

Each rank writes its own state, with its tensors taken out. A tensor, or a piece of a sharded one, is stored
once by the first rank that holds it. The index says where, and writing it completes the checkpoint.
"""

import logging
import math
import re
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_kit._files import DamagedFileError, FileChangedError, FileError, fsync_path, leftover_of
from precision_kit._files.reader import FileReader
from precision_kit._messages import format_names
from precision_kit._tensors import is_dtensor, local_shard
from precision_kit._values import is_dense
from precision_kit.checkpoint.formats.encoding import KeyPath, describe, map_tensors
from precision_kit.checkpoint.formats.experts import Experts
from precision_kit.checkpoint.formats.snapshot import VERSION, VERSION_KEY
from precision_kit.checkpoint.formats.stored_shards import StoredShards, meta_like, offsets_of
from precision_kit.checkpoint.ranks.digests import digest, tensor_digest

INDEX = "precision_kit-index.pt"
_FOLDER = re.compile(r"shards-[0-9a-f]{16}")

logger = logging.getLogger(__name__)


class LocalShard(NamedTuple):
    """What one rank holds of a tensor. `mesh` lists the ranks that hold the rest of a DTensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    mesh: tuple[int, ...] | None
    offsets: tuple[int, ...] | None
    sizes: tuple[int, ...]
    digest: bytes


def local_shard_of(tensor: Any, key_path: KeyPath, meshes: dict[int, tuple[int, ...]]) -> LocalShard | None:
    """Describe this rank's part of a tensor. A scalar or a tensor that is not dense gives None."""
    mesh = None
    if is_dtensor(tensor):
        if (mesh := meshes.get(id(tensor.device_mesh))) is None:
            mesh = meshes[id(tensor.device_mesh)] = tuple(tensor.device_mesh.mesh.flatten().tolist())
    elif not is_dense(tensor) or not tensor.dim():
        return None
    held, offsets = local_shard(tensor), offsets_of(tensor, describe(key_path))
    return LocalShard(
        tuple(tensor.shape), tensor.dtype, mesh, offsets, tuple(held.shape), tensor_digest(held)
    )


class WritePlan(NamedTuple):
    """Which of its tensors a rank writes, and each tensor's entry in the index."""

    folder: str
    writes: list[KeyPath]
    links: dict[KeyPath, int]


class Planner:
    """Rank 0's choice of who writes what."""

    def __init__(self, parts: list[dict[KeyPath, LocalShard]]) -> None:
        self.folder, self._parts = f"shards-{secrets.token_hex(8)}", parts
        self._slots: dict[tuple[KeyPath, bytes], tuple[int, int]] = {}
        self._writes: list[list[KeyPath]] = [[] for _ in parts]
        self._entries: dict[tuple[Any, ...], int] = {}
        self._by_mesh: dict[tuple[KeyPath, tuple[int, ...]], int] = {}
        self._drifted: set[str] = set()
        self.links = [
            {key_path: self._link(rank, key_path, part) for key_path, part in held.items()}
            for rank, held in enumerate(parts)
        ]
        if self._drifted:
            logger.warning(
                "The replicas of %s differ between ranks. The first rank's are saved.",
                format_names(self._drifted),
            )

    def _row(self, rank: int, key_path: KeyPath, part: LocalShard) -> tuple[int, ...]:
        if (key_path, part.digest) not in self._slots:
            self._slots[key_path, part.digest] = rank, len(self._writes[rank])
            self._writes[rank].append(key_path)
        return (*self._slots[key_path, part.digest], *(part.offsets or ()), *part.sizes)

    def _entry(self, part: LocalShard, rows: list[tuple[int, ...]]) -> int:
        entry = (part.shape, part.dtype, part.mesh is not None, tuple(rows))
        return self._entries.setdefault(entry, len(self._entries))

    def _link(self, rank: int, key_path: KeyPath, part: LocalShard) -> int:
        if part.mesh is None:
            return self._entry(part, [self._row(rank, key_path, part)])
        if (key_path, part.mesh) not in self._by_mesh:
            self._by_mesh[key_path, part.mesh] = self._entry(part, self._rows(key_path, part))
        return self._by_mesh[key_path, part.mesh]

    def _rows(self, key_path: KeyPath, part: LocalShard) -> list[tuple[int, ...]]:
        pieces: dict[tuple[int, ...], tuple[int, LocalShard]] = {}
        for rank in part.mesh or ():
            other = self._parts[rank].get(key_path)
            if other is not None and other[:3] == part[:3] and other.offsets is not None:
                _, first = pieces.setdefault(other.offsets, (rank, other))
                if first.digest != other.digest:
                    self._drifted.add(describe(key_path))
        if sum(math.prod(piece.sizes) for _, piece in pieces.values()) != math.prod(part.shape):
            raise FileError(
                f"the shards of {describe(key_path)} do not make up the whole tensor. Every rank of its mesh "
                "must pass it, under the same name."
            )
        return [self._row(rank, key_path, piece) for _, (rank, piece) in sorted(pieces.items())]

    def write_plans(self) -> list[WritePlan]:
        return [WritePlan(self.folder, *own) for own in zip(self._writes, self.links, strict=True)]

    def index(self, experts: list[Experts], identities: dict[str, list[Any]]) -> dict[str, Any]:
        """Build the contents of the directory's index file.

        Args:
            experts: Each rank's experts.
            identities: For "model" and for "optimizer", a checksum from each rank. Replicas have equal ones.
        """
        layouts = {digest(layout): layout for layout in experts}
        numbers = {key: number for number, key in enumerate(layouts)}
        layout_of_rank = [numbers[digest(layout)] for layout in experts]
        tensors = [
            {"shape": shape, "dtype": dtype, "sharded": sharded, "pieces": torch.tensor(rows, device="cpu")}
            for shape, dtype, sharded, rows in self._entries
        ]
        tied = [
            part
            for part, values in identities.items()
            if len(set(zip(layout_of_rank, values, strict=True))) > len(layouts)
        ]
        return {
            VERSION_KEY: VERSION,
            "folder": self.folder,
            "save_id": self.folder,
            "tensors": tensors,
            "expert_layouts": list(layouts.values()),
            "layout_of_rank": layout_of_rank,
            "tied_to_ranks": tied,
        }


def rank_file(directory: Path, folder: str, rank: int) -> Path:
    return directory / folder / f"rank-{rank:05d}.pt"


def _compact(tensor: Tensor) -> Tensor:
    """Copy a small view of a large storage, because `torch.save` would write all of that storage."""
    wasteful = is_dense(tensor) and tensor.untyped_storage().nbytes() >= 2 * tensor.nbytes
    return tensor.to("cpu", copy=True) if wasteful else tensor


def rank_contents(state: dict[str, Any], plan: WritePlan) -> dict[str, Any]:
    """What a rank's file holds: its state without the linked tensors, and the blocks that it stores."""
    held: dict[KeyPath, Tensor] = {}

    def take_out(tensor: Tensor, key_path: KeyPath) -> Tensor:
        if key_path not in plan.links:
            return tensor
        held[key_path] = local_shard(tensor)
        return meta_like(tensor)

    rest = map_tensors(state, take_out)
    slots = [_compact(held[at]) for at in plan.writes]
    return {"save_id": plan.folder, "state": rest, "links": plan.links, "slots": slots}


def check_files(directory: Path, folder: str, world_size: int) -> None:
    if unseen := [rank for rank in range(world_size) if not rank_file(directory, folder, rank).is_file()]:
        raise FileError(
            f"rank 0 cannot see the file of rank {format_names(unseen)}: save to a disk that all share."
        )
    fsync_path(directory)
    fsync_path(directory.parent)


def is_own(entry: Path) -> bool:
    """Whether saving made this entry of a checkpoint's directory."""
    return INDEX in (entry.name, leftover_of(entry.name)) or bool(_FOLDER.fullmatch(entry.name))


def remove(directory: Path, keep: tuple[str, ...] = ()) -> None:
    """Delete what saving made, the index first, and then the directory if that leaves it empty."""
    for entry in sorted(filter(is_own, directory.iterdir()), key=lambda entry: entry.name != INDEX):
        if entry.name not in keep:
            shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink(missing_ok=True)
    if not any(directory.iterdir()):
        directory.rmdir()


class _RankFiles(dict[int, Any]):
    """The contents of each rank's file, read when it is first asked for."""

    def __init__(self, reader: FileReader, directory: Path, index: dict[str, Any]) -> None:
        self._reader, self._directory, self._index = reader, directory, index

    def __missing__(self, rank: int) -> Any:
        path = rank_file(self._directory, self._index["folder"], rank)
        try:
            contents = self._reader.read(path).value
        except FileNotFoundError:
            if self._reader.was_replaced(self._directory / INDEX):
                raise FileChangedError("another process replaced or deleted it during the load.") from None
            raise DamagedFileError(f"{path} is missing: a sharded checkpoint needs all its files.") from None
        of_this_save = isinstance(contents, dict) and contents.get("save_id") == self._index.get("save_id")
        if not (of_this_save and contents.get("state", {}).get("rank") == rank):
            raise DamagedFileError(f"{path} is of another save or another rank: use another copy.")
        self[rank] = contents
        return contents


class DirectoryReader:
    """Opens and verifies the ranks' files as they are needed, each once."""

    def __init__(self, reader: FileReader, directory: Path, index: dict[str, Any]) -> None:
        if not _FOLDER.fullmatch(str(index["folder"])):
            raise DamagedFileError(
                f"{directory / INDEX} is damaged: it names the folder {index['folder']!r}."
            )
        self.index, self.world_size = index, len(index["layout_of_rank"])
        self._files = _RankFiles(reader, directory, index)

    def verify(self, ranks: Iterable[int]) -> None:
        """Raise if the file of one of these ranks is missing or damaged."""
        for rank in ranks:
            self._files[rank]

    def _fetch(self, rank: int, slot: int) -> Tensor:
        return self._files[rank]["slots"][slot]

    def state(self, rank: int) -> dict[str, Any]:
        """A rank's state, with `StoredShards` for its DTensors."""
        contents = self._files[rank]

        def put_back(tensor: Tensor, key_path: KeyPath) -> Any:
            if key_path not in contents["links"]:
                return tensor
            entry = self.index["tensors"][contents["links"][key_path]]
            if entry["sharded"]:
                return StoredShards(torch.Size(entry["shape"]), entry["dtype"], entry["pieces"], self._fetch)
            return self._fetch(*entry["pieces"][0, :2].tolist())

        return map_tensors(contents["state"], put_back)
