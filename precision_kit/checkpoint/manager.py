"""A directory of numbered checkpoints."""

import contextlib
import datetime
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from precision_kit._files import FileError, FilePath, check_links, checked_path, format_names, leftover_of
from precision_kit._warnings import warn_caller
from precision_kit.checkpoint import shards
from precision_kit.checkpoint.background import HostBuffer, join_writer, start_writer
from precision_kit.checkpoint.coordinator import RankCoordinator
from precision_kit.checkpoint.errors import CheckpointError, DamagedError
from precision_kit.checkpoint.load import LoadRequest, LoadResult, load_with
from precision_kit.checkpoint.reader import stored_as_finite
from precision_kit.checkpoint.save import Save
from precision_kit.checkpoint.snapshot import SaveRequest, checked_counter

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.pt")

logger = logging.getLogger(__name__)


def _at_least(name: str, value: Any, least: int) -> int:
    if (number := checked_counter(name, value)) < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}.")
    return number


def _is_complete(path: Path) -> bool:
    """A link that leads nowhere counts, so that loading it is an error and not a fresh start."""
    return path.is_file() or (path / shards.INDEX).is_file() or (path.is_symlink() and not path.exists())


class CheckpointManager:
    """Keeps the newest checkpoints of one run in a directory, and resumes from the newest that is whole.

    Args:
        directory: Where the checkpoints go, as step-00000100.pt and so on. The first save creates it.
        keep: How many checkpoints to keep, or None for all. If all of those hold an inf or a NaN, the newest
            one that does not is kept too.

    Raises:
        ValueError: If `directory` is a file, or `keep` is less than 1.

    Example:
        >>> model, manager = nn.Linear(4, 2), pk.CheckpointManager("run", keep=2)
        >>> manager.load(model=model) is None
        True
        >>> for step in (100, 200, 300):
        ...     path = manager.save(step, model=model, background=True)
        >>> manager.load(model=model).step, manager.steps
        (300, [200, 300])
    """

    _buffer: HostBuffer | None = None
    _error: BaseException | None = None  # Of a background save, until a call raises it.
    _nonfinite: frozenset[int] = frozenset()  # Steps that are known not to be finite.

    def __init__(self, directory: FilePath, keep: int | None = 3) -> None:
        self.directory = checked_path(directory, "directory")
        if self.directory.is_file():
            raise ValueError(f"{self.directory} is a file: give a directory, or use load_checkpoint.")
        self.keep = None if keep is None else _at_least("keep", keep, 1)
        self._damaged: set[int] = set()

    def __repr__(self) -> str:
        return f"CheckpointManager({str(self.directory)!r}, keep={self.keep})"

    def path(self, step: int) -> Path:
        """Name the checkpoint of a step, whether or not it exists.

        Args:
            step: The step.

        Returns:
            The checkpoint's path.
        """
        return self.directory / f"step-{_at_least('step', step, 0):08d}.pt"

    def _entries(self) -> list[Path]:
        check_links(self.directory)
        return list(self.directory.iterdir()) if self.directory.exists() else []

    def _named_steps(self) -> list[int]:
        return sorted(int(match[1]) for path in self._entries() if (match := _NAME.fullmatch(path.name)))

    @property
    def steps(self) -> list[int]:
        """The steps whose saves finished, oldest first."""
        while True:
            named = self._named_steps()
            complete = [step for step in named if _is_complete(self.path(step))]
            if complete == named or named == self._named_steps():  # Else a writer has just pruned one.
                return complete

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
        stateful: Mapping[str, Any] | None = None,
        epoch: float | None = None,
        extra: Mapping[Any, Any] | None = None,
        background: bool = False,
        collective: bool = True,
        timeout: float | datetime.timedelta | None = None,
    ) -> Path:
        """Save a checkpoint as `save_checkpoint` does, and then delete the older ones beyond `keep`.

        If a background save is still running, this waits for it first, and raises any error that it met.

        Args:
            step: The step, which names the checkpoint.
            model: The model.
            optimizer: The optimizer.
            scheduler: The learning-rate scheduler.
            stateful: More objects that have `state_dict` and `load_state_dict`, by name.
            epoch: The epoch, for `load` to return.
            extra: Anything more to keep, as a dict of plain data.
            background: Return once the state is copied to the host, and write it on a thread. The manager
                keeps the memory of that copy for the next save.
            collective: Whether all ranks of the process group make this call together.
            timeout: How many seconds to wait for the other ranks.

        Returns:
            The checkpoint's path.

        Raises:
            CheckpointError: If the state cannot be stored, or the new file does not read back.
            TimeoutError: If a rank does not make the call in time.
        """
        self.wait()
        if not isinstance(background, bool):
            raise TypeError(f"background must be True or False, got {background!r}.")
        path, step = self.path(step), _at_least("step", step, 0)
        with contextlib.ExitStack() as stack:
            ranks = stack.enter_context(RankCoordinator(f"save {path}", collective, timeout))
            ranks.share(lambda: self._before_save(step))
            save = Save(ranks, path)
            save.prepare(SaveRequest(model, optimizer, scheduler, stateful, step, epoch, extra))
            if background:
                self._buffer = self._buffer or HostBuffer()
                save.copy_to_host(self._buffer)
                start_writer(lambda: self._finish_in_background(ranks, save, step))
                stack.pop_all()
            else:
                self._finish(ranks, save, step)
        return path

    def wait(self) -> None:
        """Wait until a background save is on the disk, and raise any error that it met.

        If no save is running, this returns at once.
        """
        join_writer()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _finish(self, ranks: RankCoordinator, save: Save, step: int) -> None:
        save.write()
        self._damaged.discard(step)
        self._nonfinite = self._nonfinite - {step} if save.finite else self._nonfinite | {step}
        ranks.share(lambda: self._prune(step, save.finite))

    def _finish_in_background(self, ranks: RankCoordinator, save: Save, step: int) -> None:
        try:
            with ranks:
                self._finish(ranks, save, step)
        except BaseException as error:
            self._error = error
            # The process may end without another call.
            logger.error("The background save of %s failed: %s", self.path(step), str(error))

    def _before_save(self, step: int) -> None:
        """Clear what killed saves left, and point out later steps."""
        for path in self._entries():
            if _NAME.fullmatch(leftover_of(path.name) or ""):
                path.unlink(missing_ok=True)
            elif _NAME.fullmatch(path.name) and path.is_dir() and not _is_complete(path):
                shards.remove(path)
        if later := [other for other in self.steps if other > step and other not in self._damaged]:
            warn_caller(
                f"Saving step {step}, but {self.directory} also holds step {format_names(later)}, from which "
                "load() would resume. Delete those, or give this run a directory of its own."
            )

    def _prune(self, saved: int, finite: bool) -> None:
        if self.keep is None:
            return
        older = [step for step in self.steps if step < saved]
        whole = [step for step in older if step not in self._damaged]
        kept = set([*whole, saved][-self.keep :])
        if not finite and not kept.issuperset(older):
            kept |= self._up_to_last_finite(saved, whole)
        for path in (self.path(step) for step in older if step not in kept):
            shards.remove(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)

    def _up_to_last_finite(self, saved: int, older: list[int]) -> set[int]:
        """The newest finite step that reads back, and any newer ones that do not say whether they are."""
        kept = set()
        for step in reversed(older):
            try:
                finite = step not in self._nonfinite and stored_as_finite(self.path(step))
            except (FileError, OSError):
                finite = None
            if finite is not False:
                kept.add(step)
            if finite:
                logger.warning(
                    "Step %d holds NaN or infinity. Step %d, the last finite one, is kept.", saved, step
                )
                break
        return kept

    def load(
        self,
        step: int | None = None,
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
    ) -> LoadResult | None:
        """Load a checkpoint as `load_checkpoint` does.

        If a background save is still running, this waits for it first, and raises any error that it met.

        Args:
            step: The step to load. By default it is the newest, and a damaged one is passed over with a
                warning.
            model: The model to load the weights into.
            optimizer: The optimizer to restore.
            scheduler: The learning-rate scheduler to restore.
            stateful: More objects to restore, under the names with which they were saved.
            mode: "resume", "eval" or "pretrain", as in `load_checkpoint`.
            strict: If False, keys that only the model or only the file has are reported, not refused.
            collective: Whether all ranks of the process group make this call together.
            trusted: Unpickle any object in the file, which lets the file run any code.
            timeout: How many seconds to wait for the other ranks.

        Returns:
            What `load_checkpoint` returns, or None if no step was asked for and none has been saved.

        Raises:
            FileNotFoundError: If `step` was given, and has no checkpoint.
            CheckpointError: If the checkpoint does not fit, or if every step that could serve is damaged.
            TimeoutError: If a rank does not make the call in time.
        """
        self.wait()
        request = LoadRequest(model, optimizer, scheduler, stateful, mode, strict, trusted)
        call = f"load {self.directory if step is None else self.path(step)}"
        with RankCoordinator(call, collective, timeout) as ranks:
            ranks.run(request.check)  # No rank looks before all are here: one may still be writing.
            steps = ranks.run(lambda: self.steps, self._common_steps)
            if step is None:
                return self._load_newest(ranks, request, steps)
            if step not in steps:
                raise FileNotFoundError(f"{self.directory} has no step {step}. It has {steps or 'none'}.")
            return load_with(ranks, self.path(step), request)

    def _common_steps(self, seen: list[list[int]]) -> list[list[int]]:
        """Rank 0's steps for every rank. It looks last, so a writer can only have added to theirs."""
        steps = self.steps if len(seen) > 1 else seen[0]
        for rank, theirs in enumerate(seen):
            if theirs[-1:] > steps[-1:]:
                raise FileError(
                    f"rank {rank} sees step {theirs[-1]} there, and rank 0 does not. Use a disk that all "
                    "ranks share, or copy the checkpoint to every machine."
                )
        return [steps] * len(seen)

    def _load_newest(
        self, ranks: RankCoordinator, request: LoadRequest, steps: list[int]
    ) -> LoadResult | None:
        while steps:
            step = steps.pop()
            ranks.call = f"load {self.path(step)}"
            try:
                return load_with(ranks, self.path(step), request)
            except TimeoutError:
                raise
            except (CheckpointError, OSError) as error:
                present = ranks.share(lambda: self.steps)
                if step not in present and present:  # A writer has pruned it since it was listed.
                    steps = list(present)
                    continue
                if not isinstance(error, DamagedError):
                    raise
                self._damaged.add(step)
                if not steps:
                    raise CheckpointError(
                        f"All steps in {self.directory} are damaged. Delete them to start afresh. {error}"
                    ) from error
                warn_caller(f"Step {step} is damaged, so an older step is loaded. {error}")
        return None
