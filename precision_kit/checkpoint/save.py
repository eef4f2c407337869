"""Saving, in one process or on all ranks."""

import contextlib
import datetime
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from precision_kit._tensors import is_dtensor
from precision_kit._warnings import warn_caller
from precision_kit.checkpoint import files, shards
from precision_kit.checkpoint.capture import Experts, capture, expert_positions
from precision_kit.checkpoint.digests import digest, tensor_digest
from precision_kit.checkpoint.errors import Refusal, some
from precision_kit.checkpoint.names import ModelNames
from precision_kit.checkpoint.plain import Place, describe, map_tensors
from precision_kit.checkpoint.team import Team


def checked_path(path: object, argument: str = "path") -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{argument} must be a string or a Path, got {type(path).__name__}.")
    if "://" in os.fspath(path) or not os.fspath(path):
        raise ValueError(f"{argument} must be a place on a mounted disk, got {path!r}.")
    return Path(path).expanduser()


def save_checkpoint(
    path: str | os.PathLike[str],
    *,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    step: int | None = None,
    epoch: float | None = None,
    extra: Mapping[Any, Any] | None = None,
    collective: bool = True,
    timeout: float | datetime.timedelta | None = None,
) -> None:
    """Save all that an exact resume needs. Whatever fails, a checkpoint already at `path` stays whole.

    Args:
        path: A file is written, or a directory if the state is sharded or has rank-local experts.
        extra: Anything more to keep, as a dict of plain data. Each rank gets its own back.
        collective: Under a process group every rank must call, unless this is False.
        timeout: Seconds to wait for other ranks. By default, a little less than the process group's limit.
    """
    path = checked_path(path)
    save_with(
        Team(f"save {path}", collective, timeout), path, model, optimizer, scheduler, step, epoch, extra
    )


def save_with(team: Team, path: Path, model: nn.Module, *others: Any) -> None:
    """`others` are `capture`'s arguments."""
    saver = _Saver(team, path)
    try:
        orders = team.run(lambda: saver.survey(model, others), saver.plan)
        team.run(lambda: saver.contribute(orders), saver.commit)
    finally:
        saver.abandon()


class _Survey(NamedTuple):
    """What a rank holds. `entries` has a checksum for the optimizer, each model key and each extra."""

    experts: Experts
    parameters: frozenset[str]
    parts: dict[Place, shards.Part]
    entries: dict[Place, bytes]


class _Saver:
    """Two steps: the ranks say what they hold and get their orders; then they write, and rank 0 commits."""

    def __init__(self, team: Team, path: Path) -> None:
        self._team, self._path = team, path
        self._state: dict[str, Any] = {}
        self._index: dict[str, Any] | None = None  # On rank 0, from the plan until the commit begins.

    def survey(self, model: nn.Module, others: tuple[Any, ...]) -> _Survey | None:
        names = ModelNames(model)
        self._state, experts = capture(names, *others), expert_positions(names)
        tensors: dict[Place, Tensor] = {}
        map_tensors(self._state, lambda tensor, place: tensors.setdefault(place, tensor))
        spread = [*experts, *(describe(place) for place, tensor in tensors.items() if is_dtensor(tensor))]
        if spread and not self._team.collective:
            raise Refusal(
                f"this rank holds only its own part of {some(spread, 3)}. Sharded and expert state must be "
                "saved by all ranks together, without collective=False."
            )
        if self._team.size == 1 and not spread:
            return None
        meshes: dict[int, tuple[int, ...]] = {}
        found = {place: shards.part_of(tensor, place, meshes) for place, tensor in tensors.items()}

        def summarize(tensor: Tensor, place: Place) -> bytes | None:
            part = found[place]
            return tensor_digest(tensor) if part is None else None if part.mesh else part.digest

        summary = map_tensors(self._state, summarize)
        entries: dict[Place, bytes] = {("model", key): digest(item) for key, item in summary["model"].items()}
        # An extra may be of a class whose repr hides its values.
        entries |= {("extra", key): digest(pickle.dumps(item)) for key, item in summary["extra"].items()}
        entries["optimizer",] = digest((summary["optimizer"], summary["parameter_names"]))
        parts = {place: part for place, part in found.items() if part is not None}
        return _Survey(experts, frozenset(names.parameters), parts, entries)

    def plan(self, surveys: list[Any]) -> list[Any]:
        """For a directory, each rank's `Assignment`. For one file, the entries that it must send."""
        if surveys[0] is None:
            self._check_target(directory=False)
            return [[]]
        identities = {top: [_identity(survey, top) for survey in surveys] for top in ("model", "optimizer")}
        spread = any(s.experts or any(part.mesh for part in s.parts.values()) for s in surveys)
        if not spread and all(len(set(values)) == 1 for values in identities.values()):
            self._check_target(directory=False)
            first = surveys[0].entries
            return [[place for place, own in s.entries.items() if first.get(place) != own] for s in surveys]
        self._check_target(directory=True)
        planner = shards.Planner([survey.parts for survey in surveys])
        for top, values in identities.items():  # A DTensor is known by its entry in the index.
            for rank, (survey, links) in enumerate(zip(surveys, planner.links, strict=True)):
                sharded = [
                    links[place] for place, part in survey.parts.items() if part.mesh and place[0] == top
                ]
                values[rank] = digest((values[rank], sharded))
        self._index = planner.index([survey.experts for survey in surveys], identities)
        if tied := self._index["tied_to_ranks"]:
            warn_caller(
                f"The state of the {' and the '.join(tied)} differs between ranks in ways that neither "
                "DTensors nor mark_experts explain. Every rank's is saved, but only "
                f"{len(surveys)} ranks can load it."
            )
        return planner.assignments()

    def _check_target(self, directory: bool) -> None:
        path = self._path
        if path.suffix == ".safetensors":
            raise Refusal("a checkpoint is in torch's format, not safetensors: end its name in .pt.")
        if path.is_dir():
            entries = list(path.iterdir())
            if not any(map(shards.is_own, entries)) and (entries or not directory):
                raise Refusal("it is a directory that holds no checkpoint. Name a new file inside it.")
        elif directory and path.exists():
            raise Refusal(
                "it is a file, and this state differs between ranks, so it is saved as a directory. The one "
                "cannot safely replace the other: choose another name."
            )

    def contribute(self, orders: Any) -> dict[str, Any] | None:
        state = self._state
        if isinstance(orders, shards.Assignment):
            shards.write_rank(self._path, self._team.rank, state, orders)
            return None
        if not self._team.rank:
            return None
        own = {top: {key: state[top][key] for at, key in orders if at == top} for top in ("model", "extra")}
        return {
            **own,
            "extra_keys": list(state["extra"]),
            **{k: state[k] for k in ("rng", "scheduler", "types")},
        }

    def commit(self, contributions: list[Any]) -> list[None]:
        path, keep = self._path, (shards.INDEX,)
        if self._index is None:
            contents = {**self._state, "other_ranks": contributions[1:]}
        else:
            shards.check_files(path, self._index["folder"], self._team.size)
            contents, self._index = self._index, None
        files.write(path / shards.INDEX if path.is_dir() else path, contents)
        if path.is_dir():
            shards.remove(path, (*keep, contents.get("folder", "")))
        return [None] * self._team.size

    def abandon(self) -> None:
        """Delete the shards of a save that will not be committed."""
        if self._index is not None:
            with contextlib.suppress(OSError):
                others = tuple(e.name for e in self._path.iterdir() if e.name != self._index["folder"])
                shards.remove(self._path, others)


def _identity(survey: _Survey, top: str) -> bytes:
    """Equal on ranks that are replicas. Buffers may differ among those, as BatchNorm's do under DDP."""
    if top == "optimizer":
        return survey.entries["optimizer",]
    model = [(place[1], own) for place, own in survey.entries.items() if place[0] == "model"]
    return digest([(key, own if key in survey.parameters else None) for key, own in model])
