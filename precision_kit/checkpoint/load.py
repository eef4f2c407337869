"""Loading: everything is checked first, on every rank, and only then changed."""

import contextlib
import copy
import datetime
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from precision_kit._files import FileChangedError, FileError, FilePath, checked_path, format_names
from precision_kit._files.reader import FileReader
from precision_kit._modules import check_module
from precision_kit._wrappers import ModelNames
from precision_kit.checkpoint.contents import Contents
from precision_kit.checkpoint.coordinator import RankCoordinator
from precision_kit.checkpoint.errors import ChangedError
from precision_kit.checkpoint.optimizer import OptimizerPlan, fill_masters
from precision_kit.checkpoint.reader import open_checkpoint
from precision_kit.checkpoint.scheduler import scheduler_state
from precision_kit.checkpoint.snapshot import check_stateful
from precision_kit.checkpoint.stateful import StatefulPlan
from precision_kit.checkpoint.stored_shards import preload
from precision_kit.checkpoint.weights import WeightsPlan
from precision_kit.rng import check_rng_state, set_rng_state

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


@dataclass
class LoadRequest:
    """The arguments of a load."""

    model: nn.Module
    optimizer: Optimizer | None
    scheduler: Any
    stateful: Mapping[str, Any] | None
    mode: str
    strict: bool
    trusted: bool

    def check(self) -> None:
        check_module(self.model)
        check_stateful(self.optimizer, self.scheduler, self.stateful)
        if self.mode not in ("resume", "eval", "pretrain"):
            raise ValueError(f"mode must be 'resume', 'eval' or 'pretrain', got {self.mode!r}.")
        for name in ("strict", "trusted"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, got {value!r}.")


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
        strict: If False, keys that only the model or only the file has are reported, not refused.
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
    path = checked_path(path)
    request = LoadRequest(model, optimizer, scheduler, stateful, mode, strict, trusted)
    with RankCoordinator(f"load {path}", collective, timeout) as ranks:
        ranks.run(request.check)  # No rank opens the file before all are here: one may still be writing it.
        return load_with(ranks, path, request)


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
    if load.notes and not ranks.rank:
        verb = "Resumed from" if request.mode == "resume" else "Loaded"
        logger.warning("%s %s, but %s.", verb, path, "; ".join(load.notes))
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
        parts = ("optimizer", "scheduler") if request.mode == "resume" else ()
        needed = ["model", *(part for part in parts if getattr(request, part) is not None)]
        try:
            contents = open_checkpoint(self._reader, self._ranks, names, request.optimizer, needed)
            state = contents.optimizer if "optimizer" in needed else contents.masters
            preload([contents.model, state], names.state.values())
            self._plan(names, contents)
        except RecursionError as error:
            raise FileError("its data are nested too deeply to be copied.") from error
        self._reader.check_unchanged()
        return self._reader.fingerprints

    def _plan(self, names: ModelNames, contents: Contents) -> None:
        request, resume = self._request, self._request.mode == "resume"
        optimizer, scheduler = (request.optimizer, request.scheduler) if resume else (None, None)
        if not resume:
            contents.notes.clear()
        self.notes = contents.notes
        self._weights = weights = WeightsPlan(names, contents, request.strict)
        self._optimizer: OptimizerPlan | None = None
        self._scheduler_state = None
        if optimizer is not None and contents.optimizer is not None:
            self._optimizer = OptimizerPlan(optimizer, names, weights, contents, request.strict)
            if self._optimizer.used_scalers and contents.scaler_key:
                del contents.extra[contents.scaler_key]
        elif optimizer is not None:
            self.notes.append("the optimizer starts afresh, as no state of one was loaded")
        groups = None if self._optimizer is None else self._optimizer.groups
        if scheduler is not None and contents.scheduler is not None:
            self._scheduler_state = scheduler_state(scheduler, contents, groups)
            if optimizer is None:
                self.notes.append("the learning rate is not restored, as no optimizer was passed")
        elif scheduler is not None:
            self.notes.append("the scheduler starts afresh, as no state of one was loaded")
        stateful = request.stateful or {}
        if resume and (unused := [repr(name) for name in contents.stateful if name not in stateful]):
            self.notes.append(f"its {format_names(unused)} are not loaded, as stateful= does not name them")
        if stateful and request.mode == "pretrain":
            self.notes.append(f"mode='pretrain' leaves {format_names(map(repr, stateful))} as they were")
            stateful = {}
        self._stateful = StatefulPlan(stateful, contents, request.strict, optimizer, groups)
        self._rng = copy.deepcopy(contents.rng) if resume else None
        if self._rng is not None:
            try:
                check_rng_state(self._rng)
            except ValueError as error:
                raise FileError(f"its random generators cannot be restored ({error.__cause__!r}).") from error
        step, epoch = (0, 0) if request.mode == "pretrain" else (contents.step, contents.epoch)
        self.result = LoadResult(
            step, epoch, copy.deepcopy(contents.extra), weights.missing, weights.unexpected
        )

    def apply(self) -> None:
        """The weights come last: the others run code that we cannot check, but can undo."""
        optimizer, scheduler = self._request.optimizer, self._request.scheduler
        with contextlib.ExitStack() as undo:
            try:
                if self._optimizer is not None:
                    undo.callback(self._optimizer.undo)
                    self._optimizer.apply()
                if self._scheduler_state is not None:
                    undo.callback(scheduler.load_state_dict, copy.copy(scheduler.state_dict()))
                    scheduler.load_state_dict(self._scheduler_state)
            except FileError:
                raise
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise FileError(f"the optimizer or the scheduler refused its state ({error!r}).") from error
            self._stateful.apply_undoable(undo)
            self._weights.apply()
            self._stateful.apply_modules()
            undo.pop_all()
        if optimizer is not None and (self._optimizer is None or self._optimizer.is_standard):
            fill_masters(optimizer, self._weights)
        if self._optimizer is not None:
            self._optimizer.refresh_after_load()
        if self._rng is not None:
            set_rng_state(self._rng)
        self._reader.check_unchanged()
