"""The one save that a process may have in flight, and the end of a process whose save has failed."""

import atexit
import contextlib
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)


class Writer:
    """A background save. It runs on a thread that the process waits for before it exits."""

    def __init__(self, path: Path, write: Callable[[], None]) -> None:
        self.path, self._done = path, threading.Event()
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._run, args=(write,), name="precision_kit checkpoint writer", daemon=False
        )

    def start(self) -> None:
        _watch_forked_process()
        _unsettled[self] = None
        try:
            self._thread.start()
        except RuntimeError:
            del _unsettled[self]
            raise

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
            del _unsettled[self]
        except BaseException as error:
            self._error = error
            logger.error("The background save of %s failed: %s", self.path, str(error))
        finally:
            self._done.set()

    def join(self) -> None:
        # Not `Thread.join`: if Ctrl-C interrupts that, Python takes the thread for finished.
        while self in _unsettled and self._thread in threading.enumerate() and not self._done.wait(1):
            pass

    def wait(self) -> None:
        """Wait for the end, and raise the save's error if no call has yet."""
        self.join()
        if self._error is not None and self in _unsettled:
            del _unsettled[self]
            raise self._error


# The saves that are in flight, or have failed with an error that no call has raised.
_unsettled: dict[Writer, None] = {}
_watched_process: int | None = None


def join_writer() -> None:
    """Wait until no save is in flight."""
    for writer in list(_unsettled):
        writer.join()


def _lost_at_exit() -> bool:
    """Wait for the last save, unless Ctrl-C ends that. Report any that is lost."""
    with contextlib.suppress(KeyboardInterrupt):
        join_writer()
    lost = list(_unsettled)
    for writer in lost:
        logger.error("The background save of %s did not finish, so this process fails.", writer.path)
    return bool(lost)


class _FailingOutput:
    """Standard output whose last flush fails, for which Python exits with status 120.

    An exit handler has no other way to set the status but `os._exit`, which would skip the other handlers
    and lose what the program's open files have buffered.
    """

    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __repr__(self) -> str:
        return "the exit of the process"

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("A background save did not finish.")


@atexit.register
def _at_exit() -> None:
    if _lost_at_exit():
        sys.stdout = _FailingOutput(sys.stdout)


def _at_exit_of_forked_process() -> None:
    if _lost_at_exit():
        try:
            sys.stdout.flush()
        finally:
            os._exit(120)


def _watch_forked_process() -> None:
    """A process that `multiprocessing` forks ends with `os._exit`, and runs only that module's finalizers."""
    global _watched_process
    forked = multiprocessing.parent_process() and multiprocessing.get_start_method(True) != "spawn"
    if forked and _watched_process != os.getpid():
        _watched_process = os.getpid()
        multiprocessing.util.Finalize(None, _at_exit_of_forked_process, exitpriority=-1000)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unsettled.clear)
