"""The directory form of a checkpoint, for state that is not the same on all ranks.

Each rank writes its own state, with its tensors taken out. A tensor, or a piece of a sharded one, is stored
once by the first rank that holds it. The index says where, and writing it completes the checkpoint.
"""

import functools
import logging
import math
import re
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_kit._files import fsync_path, leftover_of
from precision_kit._tensors import is_dtensor, local
from precision_kit.checkpoint import files
from precision_kit.checkpoint.capture import VERSION, VERSION_KEY, Experts
from precision_kit.checkpoint.digests import digest, is_dense, tensor_digest
from precision_kit.checkpoint.errors import DamagedError, Refusal, some
from precision_kit.checkpoint.pieces import Pieces, offsets_of
from precision_kit.checkpoint.plain import Place, describe, map_tensors

INDEX = "precision_kit-index.pt"
_FOLDER = re.compile(r"shards-[0-9a-f]{16}")

logger = logging.getLogger(__name__)


class Part(NamedTuple):
    """What one rank holds of a tensor. `mesh` lists the ranks that hold the rest of a DTensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    mesh: tuple[int, ...] | None
    offsets: tuple[int, ...] | None
    sizes: tuple[int, ...]
    digest: bytes


def part_of(tensor: Any, place: Place, meshes: dict[int, tuple[int, ...]]) -> Part | None:
    """None for a tensor that stays in its rank's state: a scalar, or one that is not dense."""
    mesh = None
    if is_dtensor(tensor):
        if (mesh := meshes.get(id(tensor.device_mesh))) is None:
            mesh = meshes[id(tensor.device_mesh)] = tuple(tensor.device_mesh.mesh.flatten().tolist())
    elif not is_dense(tensor) or not tensor.dim():
        return None
    held, offsets = local(tensor), offsets_of(tensor, describe(place))
    return Part(tuple(tensor.shape), tensor.dtype, mesh, offsets, tuple(held.shape), tensor_digest(held))


class Assignment(NamedTuple):
    """A rank's orders: which of its tensors to write, and each tensor's entry in the index."""

    folder: str
    writes: list[Place]
    links: dict[Place, int]


class Planner:
    """Rank 0's choice of who writes what."""

    def __init__(self, parts: list[dict[Place, Part]]) -> None:
        self.folder, self._parts = f"shards-{secrets.token_hex(8)}", parts
        self._slots: dict[tuple[Place, bytes], tuple[int, int]] = {}
        self._writes: list[list[Place]] = [[] for _ in parts]
        self._entries: dict[tuple[Any, ...], int] = {}
        self._by_mesh: dict[tuple[Place, tuple[int, ...]], int] = {}
        self._drifted: set[str] = set()
        self.links = [
            {place: self._link(rank, place, part) for place, part in held.items()}
            for rank, held in enumerate(parts)
        ]
        if self._drifted:
            logger.warning(
                "The replicas of %s differ between ranks. The first rank's are saved.", some(self._drifted)
            )

    def _row(self, rank: int, place: Place, part: Part) -> tuple[int, ...]:
        if (place, part.digest) not in self._slots:
            self._slots[place, part.digest] = rank, len(self._writes[rank])
            self._writes[rank].append(place)
        return (*self._slots[place, part.digest], *(part.offsets or ()), *part.sizes)

    def _entry(self, part: Part, rows: list[tuple[int, ...]]) -> int:
        entry = (part.shape, part.dtype, part.mesh is not None, tuple(rows))
        return self._entries.setdefault(entry, len(self._entries))

    def _link(self, rank: int, place: Place, part: Part) -> int:
        if part.mesh is None:
            return self._entry(part, [self._row(rank, place, part)])
        if (place, part.mesh) not in self._by_mesh:
            self._by_mesh[place, part.mesh] = self._entry(part, self._rows(place, part))
        return self._by_mesh[place, part.mesh]

    def _rows(self, place: Place, part: Part) -> list[tuple[int, ...]]:
        pieces: dict[tuple[int, ...], tuple[int, Part]] = {}
        for rank in part.mesh or ():
            other = self._parts[rank].get(place)
            if other is not None and other[:3] == part[:3] and other.offsets is not None:
                _, first = pieces.setdefault(other.offsets, (rank, other))
                if first.digest != other.digest:
                    self._drifted.add(describe(place))
        if sum(math.prod(piece.sizes) for _, piece in pieces.values()) != math.prod(part.shape):
            raise Refusal(
                f"the shards of {describe(place)} do not make up the whole tensor. Every rank of its mesh "
                "must pass it, under the same name."
            )
        return [self._row(rank, place, piece) for _, (rank, piece) in sorted(pieces.items())]

    def assignments(self) -> list[Assignment]:
        return [Assignment(self.folder, *own) for own in zip(self._writes, self.links, strict=True)]

    def index(self, experts: list[Experts], identities: dict[str, list[Any]]) -> dict[str, Any]:
        """`identities` has, for the model and the optimizer, a value by rank that is equal for replicas."""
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
            "tensors": tensors,
            "expert_layouts": list(layouts.values()),
            "layout_of_rank": layout_of_rank,
            "tied_to_ranks": tied,
        }


def rank_file(directory: Path, folder: str, rank: int) -> Path:
    return directory / folder / f"rank-{rank:05d}.pt"


def _compact(tensor: Tensor) -> Tensor:
    """torch.save writes all of a view's storage, and a shard can be a view of the whole tensor."""
    wasteful = is_dense(tensor) and tensor.untyped_storage().nbytes() >= 2 * tensor.nbytes
    return tensor.to("cpu", copy=True) if wasteful else tensor


def write_rank(directory: Path, rank: int, state: dict[str, Any], orders: Assignment) -> None:
    held: dict[Place, Tensor] = {}

    def take_out(tensor: Tensor, place: Place) -> Tensor:
        if place not in orders.links:
            return tensor
        held[place] = local(tensor)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    contents = {"state": map_tensors(state, take_out), "links": orders.links}
    contents["slots"] = [_compact(held[place]) for place in orders.writes]
    files.write(rank_file(directory, orders.folder, rank), contents)


def check_files(directory: Path, folder: str, world_size: int) -> None:
    if unseen := [rank for rank in range(world_size) if not rank_file(directory, folder, rank).is_file()]:
        raise Refusal(f"rank 0 cannot see the file of rank {some(unseen)}: save to a disk that all share.")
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


class Reader:
    """Opens the ranks' files as they are needed."""

    def __init__(self, directory: Path, index: dict[str, Any], trusted: bool) -> None:
        if not _FOLDER.fullmatch(str(index["folder"])):
            raise DamagedError(f"{directory / INDEX} is damaged: it names the folder {index['folder']!r}.")
        self.index, self.world_size = index, len(index["layout_of_rank"])
        self.paths = paths = [rank_file(directory, index["folder"], rank) for rank in range(self.world_size)]
        self._open: Callable[[int], Any] = functools.cache(lambda rank: files.read(paths[rank], trusted))

    def verify(self, rank: int) -> None:
        if not self.paths[rank].is_file():
            raise DamagedError(f"{self.paths[rank]} is missing: a sharded checkpoint needs all its files.")
        files.verify(self.paths[rank])

    def _fetch(self, rank: int, slot: int) -> Tensor:
        return self._open(rank)["slots"][slot]

    def state(self, rank: int) -> dict[str, Any]:
        """A rank's state, with `Pieces` for its DTensors."""
        contents = self._open(rank)

        def put_back(tensor: Tensor, place: Place) -> Any:
            if place not in contents["links"]:
                return tensor
            entry = self.index["tensors"][contents["links"][place]]
            if entry["sharded"]:
                return Pieces(torch.Size(entry["shape"]), entry["dtype"], entry["pieces"], self._fetch)
            return self._fetch(*entry["pieces"][0, :2].tolist())

        return map_tensors(contents["state"], put_back)
