"""Loading: everything is checked first, on every rank, and only then changed."""

import copy
import datetime
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from precision_kit._files import FileChangedError, FileError, FilePath, checked_path
from precision_kit._files.reader import FileReader
from precision_kit._wrappers import ModelNames
from precision_kit.checkpoint.arguments import LoadRequest
from precision_kit.checkpoint.errors import ChangedError, NotFiniteError
from precision_kit.checkpoint.formats.opening import open_checkpoint
from precision_kit.checkpoint.origins import note_origin
from precision_kit.checkpoint.ranks.coordinator import RankCoordinator
from precision_kit.checkpoint.restore.run import RunPlan

_ATTEMPTS = 5  # To open a checkpoint that a writer keeps replacing.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadResult:
    """What `load_checkpoint` returns: the counters and other data that the checkpoint held.

    Attributes:
        step: The saved step. It is None if none was saved, and 0 in "pretrain" mode.
        epoch: The saved epoch, likewise.
        extra: What was saved as `extra`. For another tool's file, it has the entries that were not
            recognised.
        missing_keys: The state-dict keys that only the model has.
        unexpected_keys: The state-dict keys that only the file has.
    """

    step: Any
    epoch: Any
    extra: dict[Any, Any]
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_checkpoint(
    path: FilePath,
    *,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    stateful: Mapping[str, Any] | None = None,
    mode: str = "resume",
    strict: bool = True,
    collective: bool = True,
    trusted: bool = False,
    timeout: float | datetime.timedelta | None = None,
) -> LoadResult:
    """Load a checkpoint into a run, in place. It may be ours, another tool's, or bare weights.

    Everything is read and checked first, on every rank, and only then is anything changed. Wrappers such as
    DDP and `torch.compile` may differ between the saved run and this one.

    Args:
        path: A file, or a folder written by `save_checkpoint`, Hugging Face or
            `torch.distributed.checkpoint`.
        model: The model to load the weights into.
        optimizer: The optimizer to restore, with its loss scale and fp32 masters if it has them.
        scheduler: The learning-rate scheduler to restore.
        stateful: More objects to restore, under the names with which they were saved.
        mode: "resume" loads everything, the random generators included. "eval" loads the weights, the
            counters and `stateful`. "pretrain" loads only the weights, to start a new run from them.
        strict: If False, keys that only the model or only the file has are reported, not refused, and an
            optimizer, a scheduler or another object whose state the file lacks starts afresh.
        collective: Whether all ranks of the process group make this call together. Pass False to load on
            one rank alone.
        trusted: Unpickle any object in the file, which lets the file run any code.
        timeout: How many seconds to wait for the other ranks. By default it is a little less than the
            process group's limit.

    Returns:
        The saved step, epoch and `extra`, and any keys that did not match.

    Raises:
        CheckpointError: If the file is damaged, unsafe or too new, or does not fit. Nothing has changed.
        FileNotFoundError: If there is nothing at `path`.
        TimeoutError: If a rank does not make the call in time.

    Example:
        >>> pk.save_checkpoint("last.pt", model=nn.Linear(4, 2), step=100, extra={"best": 0.9})
        >>> result = pk.load_checkpoint("last.pt", model=nn.Linear(4, 2), mode="eval")
        >>> result.step, result.extra
        (100, {'best': 0.9})
    """
    place = checked_path(path)
    request = LoadRequest(model, optimizer, scheduler, stateful, mode, strict, trusted)
    with RankCoordinator(f"load {Path(path)}", collective, timeout) as ranks:
        ranks.run(request.check)  # No rank opens the file before all are here: one may still be writing it.
        return load_with(ranks, place, request)


def load_with(ranks: RankCoordinator, path: Path, request: LoadRequest) -> LoadResult:
    """Load a checked request on ranks that have all arrived."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        load = _Load(ranks, path, request)
        try:
            ranks.run(load.prepare, _check_same_files)
            break
        except ChangedError:
            if not attempts_left:
                raise
    ranks.run(load.apply)
    note_origin(request.model, path)
    if load.plan.notes and not ranks.rank:
        verb = "Resumed from" if request.mode == "resume" else "Loaded"
        logger.warning("%s %s, but %s.", verb, path, "; ".join(load.plan.notes))
    return load.result


def _check_same_files(fingerprints: list[dict[Path, int]]) -> list[None]:
    """Each rank lists the files that it has read, the main one first."""
    seen: dict[Path | None, tuple[int, int]] = {}
    for rank, own in enumerate(fingerprints):
        for path, value in [(None, next(iter(own.values()), 0)), *own.items()]:
            first_rank, first_value = seen.setdefault(path, (rank, value))
            if value != first_value:
                raise FileChangedError(
                    f"ranks {first_rank} and {rank} see different files at {path or 'that path'}. Use a disk "
                    "that all ranks share, or the same copy on each. If each rank has a file of its own, "
                    "pass collective=False."
                )
    return [None] * len(fingerprints)


class _Load:
    """One load, in two stages: `prepare` reads and checks, and `apply` changes the run."""

    def __init__(self, ranks: RankCoordinator, path: Path, request: LoadRequest) -> None:
        self._ranks, self._request = ranks, request
        self._reader = FileReader(path, request.trusted, fingerprint=ranks.size > 1)

    def prepare(self) -> dict[Path, int]:
        """Return the fingerprints of the files that were read."""
        request, names = self._request, ModelNames(self._request.model)
        resume = request.mode == "resume"
        parts = [part for part in ("optimizer", "scheduler") if resume and getattr(request, part) is not None]
        try:
            contents = open_checkpoint(self._reader, self._ranks, names, request, ["model", *parts])
            if request.finite_only and contents.finite is False:
                raise NotFiniteError("Its weights or its optimizer's state hold NaN or infinity.")
            self.plan = RunPlan(request, names, contents)
            step, epoch = (0, 0) if request.mode == "pretrain" else (contents.step, contents.epoch)
            extra = copy.deepcopy(contents.extra)
            self.result = LoadResult(step, epoch, extra, self.plan.missing, self.plan.unexpected)
        except RecursionError as error:
            raise FileError("its data are nested too deeply to be copied.") from error
        self._reader.check_unchanged()
        return self._reader.fingerprints

    def apply(self) -> None:
        self.plan.apply()
        self._reader.check_unchanged()
