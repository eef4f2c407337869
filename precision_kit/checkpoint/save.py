"""Saving, in one process or on all ranks."""

import contextlib
import datetime
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from precision_kit._files import FileError, FilePath, checked_path
from precision_kit._files.archives import write_archive
from precision_kit._files.unpickling import user_allowed_types
from precision_kit._messages import format_names
from precision_kit._tensors import is_dtensor, local_shard
from precision_kit._values import is_finite
from precision_kit._warnings import warn_caller
from precision_kit._wrappers import ModelNames
from precision_kit.checkpoint.arguments import SaveRequest, is_optimizer
from precision_kit.checkpoint.background import HostBuffer
from precision_kit.checkpoint.formats import shards
from precision_kit.checkpoint.formats.encoding import KeyPath, describe, find_tensors, map_tensors
from precision_kit.checkpoint.formats.experts import Experts, expert_positions
from precision_kit.checkpoint.formats.snapshot import capture
from precision_kit.checkpoint.formats.stored_shards import meta_like
from precision_kit.checkpoint.ranks.coordinator import RankCoordinator
from precision_kit.checkpoint.ranks.digests import digest, tensor_digest


def save_checkpoint(
    path: FilePath,
    *,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    stateful: Mapping[str, Any] | None = None,
    step: int | None = None,
    epoch: float | None = None,
    extra: Mapping[Any, Any] | None = None,
    collective: bool = True,
    timeout: float | datetime.timedelta | None = None,
) -> None:
    """Save all that is needed to resume a run exactly, the states of the random generators included.

    If the save fails or is killed, a checkpoint that was already at `path` stays whole.

    Args:
        path: Where to write. The checkpoint is one file, or a directory if the ranks hold different parts
            of the state, as with FSDP2 or experts.
        model: The model. It may be inside DDP or `torch.compile`, or be sharded.
        optimizer: The optimizer. An `AmpOptimizer` is saved with its loss scale and fp32 masters.
        scheduler: The learning-rate scheduler.
        stateful: More objects that have `state_dict` and `load_state_dict`, by name, such as a moving
            average of the model or a data loader.
        step: The step, for `load_checkpoint` to return.
        epoch: The epoch, likewise.
        extra: Anything more to keep, as a dict of plain data. Each rank gets its own back.
        collective: Whether all ranks of the process group make this call together. Pass False to save from
            one rank alone, which must then hold the whole state.
        timeout: How many seconds to wait for the other ranks. By default it is a little less than the
            process group's limit.

    Raises:
        CheckpointError: If the state cannot be stored, or the new file does not read back.
        TimeoutError: If a rank does not make the call in time.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> optimizer = pk.AmpOptimizer(torch.optim.AdamW(model.parameters()), model)
        >>> pk.save_checkpoint("last.pt", model=model, optimizer=optimizer, step=100)
        >>> pk.load_checkpoint("last.pt", model=model, optimizer=optimizer).step
        100
    """
    place = checked_path(path)
    with RankCoordinator(f"save {Path(path)}", collective, timeout) as ranks:
        save = Save(ranks, place)
        save.prepare(SaveRequest(model, optimizer, scheduler, stateful, step, epoch, extra))
        save.write()


class RankManifest(NamedTuple):
    """What a rank holds.

    Attributes:
        entries: A checksum for the optimizer, and for each key of `model`, `extra` and `stateful`.
    """

    experts: Experts
    parameters: frozenset[str]
    shards: dict[KeyPath, shards.LocalShard]
    entries: dict[KeyPath, bytes]


class _Differences(NamedTuple):
    """What a rank adds to the one file that rank 0 writes.

    Attributes:
        entries: The entries that are not the same as rank 0's.
        shared: The tensors of `stateful` that are the same as rank 0's.
    """

    entries: list[KeyPath]
    shared: frozenset[KeyPath]


class Save:
    """One save, in two stages. All ranks call `prepare`, perhaps `copy_to_host`, and then `write`.

    Attributes:
        finite: After `write`, on rank 0: whether no weight or optimizer state was NaN or infinite.
    """

    def __init__(self, ranks: RankCoordinator, path: Path) -> None:
        self._ranks, self._path, self._allowed = ranks, path, user_allowed_types()
        self.finite = True
        self._state: dict[str, Any] = {}
        self._trained: set[str] = set()  # The model's keys that need gradients.
        self._folder: str | None = None  # Of the shards, if a directory is written.
        self._payload: dict[str, Any] = {}  # What this rank writes or sends, and the tensors to check.
        self._by_rank: list[str] = []  # The keys of `stateful` whose states differ between ranks.
        self._index: dict[str, Any] | None = None  # On rank 0, from the plan until the commit begins.

    def prepare(self, request: SaveRequest) -> None:
        """Check the state, and agree on which rank writes what."""
        plan = self._ranks.run(lambda: self._manifest(request), self._plan)
        state, tensors = self._state, find_tensors(self._state)
        if isinstance(plan, shards.WritePlan):
            self._folder, contents = plan.folder, shards.rank_contents(state, plan)
            own = [*plan.writes, *(key_path for key_path in tensors if key_path not in plan.links)]
        elif self._ranks.rank:
            contents, differing = _contribution(state, plan), set(plan.entries)
            own = [key_path for key_path in tensors if key_path[:2] in differing]
        else:
            contents, own = state, list(tensors)
        checked = [
            (local_shard(tensors[key_path]), may_be_infinite)
            for key_path in own
            if (may_be_infinite := self._may_be_infinite(key_path, request)) is not None
        ]
        self._state, self._payload = {}, {"contents": contents, "checked": checked}

    def _may_be_infinite(self, key_path: KeyPath, request: SaveRequest) -> bool | None:
        """Whether only NaN in this tensor means that the run has diverged. None if no value does.

        A buffer or a frozen parameter may be a mask of infinities.
        """
        if key_path[0] == "stateful":
            owner = (request.stateful or {})[key_path[1]]
            return True if isinstance(owner, nn.Module) else False if is_optimizer(owner) else None
        if key_path[0] == "model":
            return key_path[1] not in self._trained
        return False if key_path[0] in ("optimizer", "outside") else None

    def copy_to_host(self, buffer: HostBuffer) -> None:
        """Copy what this rank writes, so that training may go on during `write`."""
        self._ranks.run(lambda: self._payload.update(buffer.copy(self._payload)))

    def write(self, if_not_finite: Callable[[], None] = lambda: None) -> None:
        """Write this rank's part. When all ranks have, rank 0 completes the checkpoint.

        Args:
            if_not_finite: Rank 0 calls this before it completes such a checkpoint. It may raise to stop that.
        """
        try:
            self._ranks.run(self._write_local, lambda results: self._commit(results, if_not_finite))
        finally:
            self._payload.clear()
            if self._index is not None:  # Delete the shards of a save that will not be committed.
                with contextlib.suppress(OSError):
                    others = tuple(e.name for e in self._path.iterdir() if e.name != self._folder)
                    shards.remove(self._path, others)

    def _manifest(self, request: SaveRequest) -> RankManifest | None:
        names = ModelNames(request.model)
        self._state, experts = capture(names, request), expert_positions(names, request.optimizer)
        self._trained = {key for key, param in names.parameters.items() if param.requires_grad}
        tensors = find_tensors(self._state)
        spread = [*experts, *(describe(path) for path, tensor in tensors.items() if is_dtensor(tensor))]
        if spread and not self._ranks.collective:
            raise FileError(
                f"this rank holds only its own part of {format_names(spread, 3)}. Sharded and expert state "
                "must be saved by all ranks together, without collective=False."
            )
        if self._ranks.size == 1 and not spread:
            return None
        meshes: dict[int, tuple[int, ...]] = {}
        found = {path: shards.local_shard_of(tensor, path, meshes) for path, tensor in tensors.items()}

        def summarize(tensor: Tensor, key_path: KeyPath) -> bytes | None:
            shard = found[key_path]
            return tensor_digest(tensor) if shard is None else None if shard.mesh else shard.digest

        summary = map_tensors(self._state, summarize)
        entries: dict[KeyPath, bytes] = {
            (top, key): digest(pickle.dumps(item))  # An item may be of a class whose repr hides its values.
            for top in ("model", "extra", "stateful")
            for key, item in summary[top].items()
        }
        entries["optimizer",] = digest((summary["optimizer"], summary["parameter_names"], summary["outside"]))
        held = {key_path: shard for key_path, shard in found.items() if shard is not None}
        return RankManifest(experts, frozenset(names.parameters), held, entries)

    def _plan(self, manifests: list[Any]) -> list[Any]:
        """For a directory, each rank's `WritePlan`. For one file, its `_Differences`."""
        first = manifests[0]
        if first is None:
            self._check_target(directory=False)
            return [None]
        differences = [_differences(manifest, first) for manifest in manifests]
        self._by_rank = sorted({at[1] for own in differences for at in own.entries if at[0] == "stateful"})
        identities = {top: [_identity(own, top) for own in manifests] for top in ("model", "optimizer")}
        spread = any(own.experts or any(shard.mesh for shard in own.shards.values()) for own in manifests)
        if not spread and all(len(set(values)) == 1 for values in identities.values()):
            self._check_target(directory=False)
            return differences
        self._check_target(directory=True)
        planner = shards.Planner([manifest.shards for manifest in manifests])
        for top, values in identities.items():  # A DTensor is known by its entry in the index.
            for rank, (manifest, links) in enumerate(zip(manifests, planner.links, strict=True)):
                sharded = [links[at] for at, shard in manifest.shards.items() if shard.mesh and at[0] == top]
                values[rank] = digest((values[rank], sharded))
        self._index = planner.index([manifest.experts for manifest in manifests], identities)
        if tied := self._index["tied_to_ranks"]:
            warn_caller(
                f"The state of the {' and the '.join(tied)} differs between ranks in ways that neither "
                "DTensors nor mark_experts explain. Every rank's is saved, but only "
                f"{len(manifests)} ranks can load it."
            )
        return planner.write_plans()

    def _check_target(self, directory: bool) -> None:
        path = self._path
        if path.suffix == ".safetensors":
            raise FileError("a checkpoint is in torch's format, not safetensors: end its name in .pt.")
        if path.is_dir():
            entries = list(path.iterdir())
            if not any(map(shards.is_own, entries)) and (entries or not directory):
                raise FileError("it is a directory that holds no checkpoint. Name a new file inside it.")
        elif directory and path.exists():
            raise FileError(
                "it is a file, and this state differs between ranks, so it is saved as a directory. The one "
                "cannot safely replace the other: choose another name."
            )

    def _write_local(self) -> tuple[bool, dict[str, Any] | None]:
        """Return whether this rank's tensors are finite, and what it sends to rank 0."""
        contents, rank = self._payload["contents"], self._ranks.rank
        finite = all(is_finite(*checked) for checked in self._payload["checked"])
        if self._folder is not None:
            write_archive(shards.rank_file(self._path, self._folder, rank), contents, self._allowed)
        return finite, contents if rank and self._folder is None else None

    def _commit(self, results: list[Any], if_not_finite: Callable[[], None]) -> list[None]:
        path, self.finite = self._path, all(finite for finite, _ in results)
        if not self.finite:
            if_not_finite()
        if self._index is None:
            contents = {**self._payload["contents"], "other_ranks": [sent for _, sent in results[1:]]}
        else:
            shards.check_files(path, self._index["folder"], self._ranks.size)
            contents, self._index = self._index, None
        contents |= {"finite": self.finite, "stateful_by_rank": self._by_rank}
        write_archive(path / shards.INDEX if path.is_dir() else path, contents, self._allowed)
        if path.is_dir():
            shards.remove(path, (shards.INDEX, self._folder or ""))
        return [None] * self._ranks.size


def _identity(manifest: RankManifest, top: str) -> bytes:
    """A checksum that is equal on replicas. Buffers may differ among those, as BatchNorm's do under DDP."""
    if top == "optimizer":
        return manifest.entries["optimizer",]
    model = [(key_path[1], own) for key_path, own in manifest.entries.items() if key_path[0] == "model"]
    return digest([(key, own if key in manifest.parameters else None) for key, own in model])


def _differences(own: RankManifest, first: RankManifest) -> _Differences:
    entries = [key_path for key_path, value in own.entries.items() if first.entries.get(key_path) != value]
    shared = (at for at, shard in own.shards.items() if at[0] == "stateful" and first.shards.get(at) == shard)
    return _Differences(entries, frozenset(shared))


def _contribution(state: dict[str, Any], plan: _Differences) -> dict[str, Any]:
    """A rank's entry of `other_ranks`."""
    own = {
        top: {at[1]: state[top][at[1]] for at in plan.entries if at[0] == top} for top in ("model", "extra")
    }
    stateful = map_tensors(
        {"stateful": state["stateful"]}, lambda tensor, at: meta_like(tensor) if at in plan.shared else tensor
    )
    rest = {key: state[key] for key in ("rng", "scheduler", "types")}
    return {**own, **stateful, "extra_keys": list(state["extra"]), **rest}
