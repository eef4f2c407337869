"""A directory of numbered checkpoints."""

import contextlib
import datetime
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.optim import Optimizer

from precision_kit._files import FileError, FilePath
from precision_kit._warnings import warn_caller
from precision_kit.checkpoint.arguments import LoadRequest, SaveRequest, checked_counter
from precision_kit.checkpoint.background import HostBuffer
from precision_kit.checkpoint.errors import CheckpointError, DamagedError, NotFiniteError
from precision_kit.checkpoint.formats.opening import stored_as_finite
from precision_kit.checkpoint.load import LoadResult, load_with
from precision_kit.checkpoint.origins import identity, take_origin
from precision_kit.checkpoint.ranks.coordinator import RankCoordinator
from precision_kit.checkpoint.ranks.writer import Writer, join_writer
from precision_kit.checkpoint.save import Save
from precision_kit.checkpoint.steps import StepDirectory

logger = logging.getLogger(__name__)


def _at_least(name: str, value: Any, least: int) -> int:
    if (number := checked_counter(name, value)) < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}.")
    return number


class CheckpointManager:
    """Keeps the newest checkpoints of one run in a directory, and resumes from the newest that is sound.

    A save after the run has gone back moves the later steps into a subfolder, such as abandoned-1.

    Args:
        directory: Where the checkpoints go, as step-00000100.pt and so on. The first save creates it.
        keep: How many checkpoints to keep, or None for all. If all of those hold an inf or a NaN, the newest
            one that does not is kept too.

    Raises:
        ValueError: If `directory` is a file or a checkpoint, or `keep` is less than 1.
        FileNotFoundError: If `directory` lies behind a link that leads nowhere.

    Example:
        >>> model, manager = nn.Linear(4, 2), pk.CheckpointManager("run", keep=2)
        >>> manager.load(model=model) is None
        True
        >>> for step in (100, 200, 300):
        ...     path = manager.save(step, model=model, background=True)
        >>> manager.load(model=model).step, manager.steps
        (300, [200, 300])
    """

    def __init__(self, directory: FilePath, keep: int | None = 3) -> None:
        self._folder = StepDirectory(directory)
        self._label = Path(directory)  # Ranks compare this, as they may reach one disk by different paths.
        self.keep = None if keep is None else _at_least("keep", keep, 1)
        self._buffer = HostBuffer()
        self._writer: Writer | None = None
        self._resumed_from: Path | None = None  # Since the last save.
        self._saved_models: WeakSet[nn.Module] = WeakSet()
        self._passed_over: set[int] = set()
        self._nonfinite: set[int] = set()  # Steps that this manager saved with NaN or infinity.

    def __getstate__(self) -> dict[str, Any]:
        return {"directory": self.directory, "keep": self.keep}

    def __setstate__(self, state: dict[str, Any]) -> None:
        CheckpointManager.__init__(self, state["directory"], state["keep"])

    @property
    def directory(self) -> Path:
        """The directory, as an absolute path without links."""
        return self._folder.root

    def __repr__(self) -> str:
        return f"CheckpointManager({str(self.directory)!r}, keep={self.keep})"

    def path(self, step: int) -> Path:
        """Name the checkpoint of a step, whether or not it exists.

        Args:
            step: The step.

        Returns:
            The checkpoint's path.
        """
        return self._folder.path(_at_least("step", step, 0))

    @property
    def steps(self) -> list[int]:
        """The steps whose saves finished, oldest first."""
        return self._folder.steps()

    @property
    def latest_step(self) -> int | None:
        """The newest step that `load` has not passed over, or None if there is none."""
        return max(set(self.steps) - self._passed_over, default=None)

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

        Steps after this one, or after the one that the run has just loaded, are set aside.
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
            CheckpointError: If the state cannot be stored, or is not finite and would replace a step that
                is, or if the new file does not read back.
            TimeoutError: If a rank does not make the call in time.
        """
        self.wait()
        if not isinstance(background, bool):
            raise TypeError(f"background must be True or False, got {background!r}.")
        path, step = self.path(step), _at_least("step", step, 0)
        with contextlib.ExitStack() as stack:
            call = f"save {self._label / path.name}"
            ranks = stack.enter_context(RankCoordinator(call, collective, timeout))
            ranks.share(self._folder.clear_leftovers)
            save = Save(ranks, path)
            save.prepare(SaveRequest(model, optimizer, scheduler, stateful, step, epoch, extra))
            if background:
                save.copy_to_host(self._buffer)
            origin = self._take_origin(model)
            aside = ranks.share(lambda: self._make_way(step, origin))

            def finish() -> None:
                with ranks:
                    save.write(lambda: self._refuse_to_replace_finite(step))
                    ranks.share(lambda: self._after_save(step, save.finite, aside))
                    self._passed_over = {other for other in self._passed_over if other < step}

            if background:
                self._writer = Writer(path, finish)
                self._writer.start()
                stack.pop_all()
            else:
                finish()
        return path

    def wait(self) -> None:
        """Wait until a background save is on the disk, and raise any error that it met.

        If no save is running, this returns at once.
        """
        join_writer()
        if self._writer is not None:
            self._writer.wait()

    def _take_origin(self, model: nn.Module) -> Path | None:
        """The checkpoint here that the run has loaded since its last save, if any."""
        origin, resumed_from = take_origin(model, self.directory), self._resumed_from
        is_new = identity(model) not in self._saved_models  # It may be a copy of the one that was loaded.
        self._resumed_from = None
        self._saved_models.add(identity(model))
        return origin or (resumed_from if is_new else None)

    def _make_way(self, step: int, loaded: Path | None) -> Path:
        """Set aside what must go before the write, and return the folder for it.

        A run that has resumed can be restarted from that step again, so all later ones go now. Any other
        has nothing to fall back on until its save is on the disk, so only a step in its way goes.
        """
        steps, aside = self.steps, self._folder.unused_folder()
        origin = next((other for other in steps if self.path(other) == loaded), None)
        abandoned = {other for other in steps if origin is not None and other > origin}
        if step in steps[:-1] and step != origin:
            abandoned.add(step)
        self._folder.set_aside(sorted(abandoned), aside)
        return aside

    def _is_finite(self, step: int) -> bool | None:
        """Whether a saved step is finite, or None if it does not say or cannot be read."""
        try:
            return step not in self._nonfinite and stored_as_finite(self.path(step))
        except (FileError, OSError):
            return None

    def _refuse_to_replace_finite(self, step: int) -> None:
        if self._is_finite(step):
            raise FileError(
                f"this state holds NaN or infinity, and would replace the finite step {step}. To keep both, "
                "save it as a later step."
            )

    def _after_save(self, saved: int, finite: bool, aside: Path) -> None:
        self._folder.set_aside([step for step in self.steps if step > saved], aside)
        self._nonfinite = {step for step in self._nonfinite if step < saved} | (set() if finite else {saved})
        if self.keep is None:
            return
        older = [step for step in self.steps if step < saved]
        sound = [step for step in older if step not in self._passed_over]
        kept = set([*sound, saved][-self.keep :])
        if not finite and not kept.issuperset(older):
            kept |= self._up_to_last_finite(saved, sound)
        for step in older:
            if step not in kept:
                self._folder.delete(step)

    def _up_to_last_finite(self, saved: int, older: list[int]) -> set[int]:
        """The newest finite step that reads back, and any newer ones that do not say whether they are."""
        kept = set()
        for step in reversed(older):
            if (finite := self._is_finite(step)) is not False:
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
            step: The step to load. By default it is the newest, and one that is damaged or holds NaN or
                infinity is passed over with a warning.
            model: The model to load the weights into.
            optimizer: The optimizer to restore.
            scheduler: The learning-rate scheduler to restore.
            stateful: More objects to restore, under the names with which they were saved.
            mode: "resume", "eval" or "pretrain", as in `load_checkpoint`.
            strict: If False, state that only the run or only the file has is reported, not refused.
            collective: Whether all ranks of the process group make this call together.
            trusted: Unpickle any object in the file, which lets the file run any code.
            timeout: How many seconds to wait for the other ranks.

        Returns:
            What `load_checkpoint` returns, or None if no step was asked for and none has been saved.

        Raises:
            FileNotFoundError: If `step` was given, and has no checkpoint.
            CheckpointError: If the checkpoint does not fit, or if every step was passed over.
            TimeoutError: If a rank does not make the call in time.
        """
        self.wait()
        request = LoadRequest(model, optimizer, scheduler, stateful, mode, strict, trusted, step is None)
        call = f"load {self._label if step is None else self._label / self.path(step).name}"
        with RankCoordinator(call, collective, timeout) as ranks:
            ranks.run(request.check)  # No rank looks before all are here: one may still be writing.
            steps = ranks.run(lambda: self.steps, self._common_steps)
            if step is None:
                return self._load_newest(ranks, request, steps)
            if step not in steps:
                raise FileNotFoundError(f"{self.directory} has no step {step}. It has {steps or 'none'}.")
            return self._load_step(ranks, request, _at_least("step", step, 0))

    def _load_step(self, ranks: RankCoordinator, request: LoadRequest, step: int) -> LoadResult:
        ranks.call = f"load {self._label / self.path(step).name}"
        result = load_with(ranks, self.path(step), request)
        self._passed_over.discard(step)
        if request.mode == "resume":
            self._resumed_from = self.path(step)
        return result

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
            try:
                return self._load_step(ranks, request, step)
            except TimeoutError:
                raise
            except (CheckpointError, OSError) as error:
                present = ranks.share(lambda: self.steps)
                if step not in present and present:  # A writer has pruned it since it was listed.
                    steps = list(present)
                    continue
                if not isinstance(error, (DamagedError, NotFiniteError)):
                    raise
                self._passed_over.add(step)
                fault = "is damaged" if isinstance(error, DamagedError) else "is not finite"
                if not steps:
                    raise CheckpointError(
                        f"All steps in {self.directory} are damaged or not finite. If the model holds NaN or "
                        "infinity on purpose, name a step with load(step). To start afresh, use another "
                        f"directory. Step {step} {fault}. {error}"
                    ) from error
                warn_caller(f"Step {step} {fault}, so an older step is loaded. {error}")
        return None
