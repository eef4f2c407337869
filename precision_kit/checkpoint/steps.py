"""The steps in a manager's directory: finding them, setting them aside and deleting them."""

import itertools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from precision_kit._files import FilePath, check_links, checked_path, fsync_path, leftover_of
from precision_kit._messages import format_names
from precision_kit.checkpoint.formats import shards

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.pt")

logger = logging.getLogger(__name__)


def _is_complete(path: Path) -> bool:
    """A link that leads nowhere counts, so that loading it is an error and not a fresh start."""
    return path.is_file() or (path / shards.INDEX).is_file() or (path.is_symlink() and not path.exists())


class StepDirectory:
    """The place that `directory` names when this is made. Nothing in it with another name is touched."""

    def __init__(self, directory: FilePath) -> None:
        self.root = checked_path(directory, "directory")
        self._through_links = Path(os.path.expanduser(directory)).absolute()
        if self.root.is_file():
            raise ValueError(f"{directory} is a file: give a directory, or use load_checkpoint.")
        if (self.root / shards.INDEX).is_file():
            raise ValueError(
                f"{directory} is one checkpoint: give the run's directory, or use load_checkpoint."
            )

    def path(self, step: int) -> Path:
        return self.root / f"step-{step:08d}.pt"

    def _entries(self) -> list[Path]:
        if self.root.exists():
            return list(self.root.iterdir())
        check_links(self._through_links)  # A disk that has gone is no fresh start.
        return []

    def _named_steps(self) -> list[int]:
        return sorted(int(match[1]) for path in self._entries() if (match := _NAME.fullmatch(path.name)))

    def steps(self) -> list[int]:
        """The steps whose saves finished, oldest first."""
        while True:
            named = self._named_steps()
            complete = [step for step in named if _is_complete(self.path(step))]
            if complete == named or named == self._named_steps():  # Else a writer has just pruned one.
                return complete

    def clear_leftovers(self) -> None:
        """Delete what killed saves left."""
        for path in self._entries():
            if _NAME.fullmatch(leftover_of(path.name) or ""):
                path.unlink(missing_ok=True)
            elif _NAME.fullmatch(path.name) and path.is_dir() and not _is_complete(path):
                shards.remove(path)

    def delete(self, step: int) -> None:
        path = self.path(step)
        shards.remove(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)

    def unused_folder(self) -> Path:
        """A name for a folder of abandoned steps."""
        folders = (self.root / f"abandoned-{number}" for number in itertools.count(1))
        return next(folder for folder in folders if not os.path.lexists(folder))

    def set_aside(self, steps: Sequence[int], folder: Path) -> None:
        """Move steps into `folder`. The newest goes last, so that a kill makes no other the newest."""
        if not steps:
            return
        folder.mkdir(exist_ok=True)
        for path in map(self.path, sorted(steps)):
            if path.is_symlink():  # It may be relative.
                (folder / path.name).symlink_to(os.path.realpath(path))
                path.unlink()
            else:
                path.rename(folder / path.name)
        fsync_path(folder)
        fsync_path(self.root)
        logger.warning("The run has gone back, so step %s now lies in %s.", format_names(steps), folder)
