"""Loading: everything is checked first, on every rank, and only then changed."""

import contextlib
import copy
import datetime
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from precision_kit._modules import check_module
from precision_kit.checkpoint.capture import check_stateful
from precision_kit.checkpoint.errors import Refusal
from precision_kit.checkpoint.names import ModelNames
from precision_kit.checkpoint.opening import open_checkpoint
from precision_kit.checkpoint.optimizer import OptimizerPlan, restore_masters
from precision_kit.checkpoint.save import checked_path
from precision_kit.checkpoint.scheduler import scheduler_state
from precision_kit.checkpoint.team import Team
from precision_kit.checkpoint.weights import WeightsPlan
from precision_kit.rng import check_rng_state, set_rng_state

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadResult:
    """What a checkpoint held besides the state that was loaded.

    Attributes:
        step, epoch: As they were stored, None if they were not, and 0 in "pretrain" mode.
        extra: What was saved as `extra`. For another tool's file, the entries that we do not know.
        missing_keys, unexpected_keys: What only the model has, and what only the file has.
    """

    step: Any
    epoch: Any
    extra: dict[Any, Any]
    missing_keys: list[str]
    unexpected_keys: list[str]


@dataclass
class Request:
    model: nn.Module
    optimizer: Optimizer | None
    scheduler: Any
    mode: str
    strict: bool
    trusted: bool

    def check(self) -> None:
        check_module(self.model)
        check_stateful(self.optimizer, self.scheduler)
        if self.mode not in ("resume", "eval", "pretrain"):
            raise ValueError(f"mode must be 'resume', 'eval' or 'pretrain', got {self.mode!r}.")
        for name in ("strict", "trusted"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, got {value!r}.")


def load_checkpoint(
    path: str | os.PathLike[str],
    *,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    mode: str = "resume",
    strict: bool = True,
    collective: bool = True,
    trusted: bool = False,
    timeout: float | datetime.timedelta | None = None,
) -> LoadResult:
    """Load our checkpoint, or one of apex's, timm's, open_clip's or Lightning's, or bare weights.

    Args:
        mode: "resume" loads everything, "eval" the weights and counters, "pretrain" only the weights.
        strict: If False, keys that only the model or only the file has are reported, not refused.
        collective: Under a process group every rank must call, unless this is False.
        trusted: Unpickle any object. The file can then run any code.
        timeout: Seconds to wait for other ranks. By default, a little less than the process group's limit.

    Raises:
        CheckpointError: If the file is damaged, unsafe or too new, or does not fit. Nothing has changed.
    """
    path = checked_path(path)
    request = Request(model, optimizer, scheduler, mode, strict, trusted)
    team = Team(f"load {path}", collective, timeout)
    team.run(request.check)  # No rank opens the file before all are here: one may still be writing it.
    return load_with(team, path, request)


def load_with(team: Team, path: Path, request: Request) -> LoadResult:
    loaders: list[_Loader] = []
    team.run(lambda: loaders.append(_Loader(team, path, request)))
    team.run(loaders[0].apply)
    if loaders[0].notes and not team.rank:
        logger.warning("Resumed from %s, but %s.", path, "; ".join(loaders[0].notes))
    return loaders[0].result


class _Loader:
    def __init__(self, team: Team, path: Path, request: Request) -> None:
        self._request, resume = request, request.mode == "resume"
        optimizer, scheduler = (request.optimizer, request.scheduler) if resume else (None, None)
        names = ModelNames(request.model)
        needed = ("model",) if optimizer is None else ("model", "optimizer")
        contents = open_checkpoint(path, team, names, needed, request.trusted)
        self.notes = contents.notes if resume else []
        self._weights = weights = WeightsPlan(names, contents, request.strict)
        self._optimizer: OptimizerPlan | None = None
        self._scheduler_state = None
        if optimizer is not None and contents.optimizer is not None:
            self._optimizer = OptimizerPlan(optimizer, names, weights, contents, request.strict)
            if self._optimizer.used_scalers and contents.scaler_key:
                del contents.extra[contents.scaler_key]
        elif optimizer is not None:
            self.notes.append("the optimizer starts afresh, as no state of one was loaded")
        if scheduler is not None and contents.scheduler is not None:
            groups = None if self._optimizer is None else self._optimizer.groups
            self._scheduler_state = scheduler_state(scheduler, contents, groups)
            if optimizer is None:
                self.notes.append("the learning rate is not restored, as no optimizer was passed")
        elif scheduler is not None:
            self.notes.append("the scheduler starts afresh, as no state of one was loaded")
        self._rng = copy.deepcopy(contents.rng) if resume else None
        if self._rng is not None:
            try:
                check_rng_state(self._rng)
            except ValueError as error:
                raise Refusal(f"its random generators cannot be restored ({error.__cause__!r}).") from error
        step, epoch = (0, 0) if request.mode == "pretrain" else (contents.step, contents.epoch)
        self.result = LoadResult(
            step, epoch, copy.deepcopy(contents.extra), weights.missing, weights.unexpected
        )

    def apply(self) -> None:
        """The optimizer and the scheduler come first: they run code that we cannot check, but can undo."""
        optimizer, scheduler = self._request.optimizer, self._request.scheduler
        with contextlib.ExitStack() as undo:
            try:
                if self._optimizer is not None:
                    undo.callback(self._optimizer.undo)
                    self._optimizer.apply()
                if self._scheduler_state is not None:
                    undo.callback(scheduler.load_state_dict, copy.copy(scheduler.state_dict()))
                    scheduler.load_state_dict(self._scheduler_state)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise Refusal(f"the optimizer or the scheduler refused its state ({error!r}).") from error
            self._weights.apply()
            undo.pop_all()
        if optimizer is not None and (self._optimizer is None or self._optimizer.is_standard):
            restore_masters(optimizer, self._weights)
        if self._optimizer is not None:
            self._optimizer.settle()
        if self._rng is not None:
            set_rng_state(self._rng)
