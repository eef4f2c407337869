"""A directory of numbered checkpoints."""

import datetime
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from precision_kit._files import leftover_of
from precision_kit._warnings import warn_caller
from precision_kit.checkpoint import shards
from precision_kit.checkpoint.capture import checked_counter
from precision_kit.checkpoint.errors import CheckpointError, DamagedError, some
from precision_kit.checkpoint.load import LoadResult, Request, load_with
from precision_kit.checkpoint.save import checked_path, save_with
from precision_kit.checkpoint.team import Team

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.pt")


def _at_least(name: str, value: Any, least: int) -> int:
    if (number := checked_counter(name, value)) < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}.")
    return number


def _is_complete(path: Path) -> bool:
    return path.is_file() or (path / shards.INDEX).is_file()


class CheckpointManager:
    """Keeps the newest checkpoints of one run in `directory`, as step-00000100.pt and so on.

    Args:
        keep: How many to keep, or None for all.
    """

    def __init__(self, directory: str | os.PathLike[str], keep: int | None = 3) -> None:
        self.directory = checked_path(directory, "directory")
        if self.directory.is_file():
            raise ValueError(f"{self.directory} is a file: give a directory, or use load_checkpoint.")
        self.keep = None if keep is None else _at_least("keep", keep, 1)
        self._damaged: set[int] = set()

    def __repr__(self) -> str:
        return f"CheckpointManager({str(self.directory)!r}, keep={self.keep})"

    def path(self, step: int) -> Path:
        """Where the checkpoint of `step` is, or would be."""
        return self.directory / f"step-{_at_least('step', step, 0):08d}.pt"

    def _entries(self) -> list[Path]:
        return list(self.directory.iterdir()) if self.directory.exists() else []

    @property
    def steps(self) -> list[int]:
        """The steps whose saves finished, oldest first."""
        matches = [(_NAME.fullmatch(path.name), path) for path in self._entries()]
        return sorted(int(match[1]) for match, path in matches if match and _is_complete(path))

    @property
    def latest_step(self) -> int | None:
        """The newest step that is not known to be damaged, or None if there is none."""
        return max(set(self.steps) - self._damaged, default=None)

    def save(
        self,
        step: int,
        *,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        epoch: float | None = None,
        extra: Mapping[Any, Any] | None = None,
        collective: bool = True,
        timeout: float | datetime.timedelta | None = None,
    ) -> Path:
        """`save_checkpoint`, and only then delete the older steps beyond `keep`. Returns the path."""
        path, step = self.path(step), _at_least("step", step, 0)
        team = Team(f"save {path}", collective, timeout)
        team.share(self._clear_leftovers)
        save_with(team, path, model, optimizer, scheduler, step, epoch, extra)
        self._damaged.discard(step)
        team.share(lambda: self._prune(step))
        return path

    def _clear_leftovers(self) -> None:
        for path in self._entries():
            if _NAME.fullmatch(leftover_of(path.name) or ""):
                path.unlink(missing_ok=True)
            elif _NAME.fullmatch(path.name) and path.is_dir() and not _is_complete(path):
                shards.remove(path)

    def _prune(self, saved: int) -> None:
        whole = [step for step in self.steps if step not in self._damaged]
        if later := [step for step in whole if step > saved]:
            warn_caller(
                f"Saved step {saved}, but {self.directory} also holds step {some(later)}, from which load() "
                "would resume. Delete those, or give this run a directory of its own."
            )
        if self.keep is None:
            return
        kept = [step for step in whole if step <= saved][-self.keep :]
        for path in (self.path(step) for step in self.steps if step < saved and step not in kept):
            shards.remove(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)

    def load(
        self,
        step: int | None = None,
        *,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        mode: str = "resume",
        strict: bool = True,
        collective: bool = True,
        trusted: bool = False,
        timeout: float | datetime.timedelta | None = None,
    ) -> LoadResult | None:
        """`load_checkpoint` of `step`, or else of the newest that is not damaged.

        Returns:
            None if no step was asked for and none has been saved: the run starts afresh.
        """
        request = Request(model, optimizer, scheduler, mode, strict, trusted)
        team = Team(f"load {self.directory if step is None else self.path(step)}", collective, timeout)
        steps = team.run(request.check, lambda _: [self.steps] * team.size)
        if step is not None:
            if step not in steps:
                raise FileNotFoundError(f"{self.directory} has no step {step}. It has {steps or 'none'}.")
            return load_with(team, self.path(step), request)
        for number in reversed(steps):
            team.call = f"load {self.path(number)}"
            try:
                return load_with(team, self.path(number), request)
            except DamagedError as error:
                self._damaged.add(number)
                if number == steps[0]:
                    raise CheckpointError(
                        f"All steps in {self.directory} are damaged. Delete them to start afresh. {error}"
                    ) from error
                warn_caller(f"Step {number} is damaged, so an older step is loaded. {error}")
        return None
