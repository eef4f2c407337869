"""Choosing the fastest correct candidate, and remembering the choice on disk.

Only a wrong result or a compile error is a verdict on a kernel. Anything else that goes wrong, such as a
lack of memory or a full disk, says nothing about it: the work is put off, and nothing is stored.
"""

import collections
import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch

from precision_kit._files import atomic_path
from precision_kit._warnings import FallbackWarning, warn_caller
from precision_kit.kernels.checks import MismatchError

_MARGIN = 0.97  # A later candidate must win by more than the noise. The earlier ones cost the host less.


class CompileError(RuntimeError):
    """A kernel does not compile for this card, or asks for more than the card has."""


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def failure_of(work: Callable[[], object]) -> str | None:
    """Why `work` raises, or None if it does not."""
    try:
        work()
    except Exception as error:  # The compiler, the assembler and the driver each have their own kinds.
        return _describe(error)
    return None


def verdict_of(check: Callable[[], object]) -> str | None:
    """What `check` finds wrong with a kernel, or None. An error that is no verdict is raised."""
    try:
        check()
    except (MismatchError, CompileError) as error:
        return _describe(error)
    return None


def cache_directory() -> Path:
    """Where tuning results are kept."""
    if chosen := os.environ.get("PRECISION_KIT_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "precision_kit")


def record_path(*key: object) -> Path:
    """The file in the cache for `key`, which is plain data."""
    # One file per key: the ranks of a job tune at once, and none may undo another's work.
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    return cache_directory() / "tuning-v1" / f"{digest[:32]}.json"


def read_record(path: Path) -> dict[str, Any]:
    """What `write_record` stored. It is empty if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def write_record(path: Path, **fields: object) -> None:
    """Store plain data, whole or not at all."""
    with atomic_path(path) as temporary:
        temporary.write_text(json.dumps(fields, indent=1))


def stored_choice(problem: str, names: Sequence[str]) -> str | None:
    """The name that won among `names` before, if the cache holds it and can be read."""
    choice = read_record(record_path(problem, names)).get("choice")
    return choice if choice in names else None


def choose(
    problem: str, names: Sequence[str], check: Callable[[str], None], time: Callable[[str], float]
) -> str | None:
    """The fastest of `names` that passes `check`, or None if each has a verdict against it.

    `problem` describes all that the answer depends on. A stored choice is checked, but not timed again.
    If a candidate could not be tried, the best of the others is returned and not stored. If none of the
    others passed, or if memory ran out, the error is raised.
    """

    def passes(name: str) -> bool:
        if failure := verdict_of(lambda: check(name)):
            message = f"The int8 kernel '{name}' failed its check and is not used for {problem}. {failure}"
            warn_caller(message, FallbackWarning)
        return not failure

    stored = stored_choice(problem, names)
    if stored is not None and passes(stored):
        return stored
    times, untried, best = {}, {}, None
    for name in (name for name in names if name != stored):
        try:
            if passes(name):
                times[name] = time(name)
                best = name if best is None or times[name] < _MARGIN * times[best] else best
        except (torch.OutOfMemoryError, Warning):  # A warning is raised where the user has asked for that.
            raise
        except Exception as error:
            untried[name] = _describe(error)
    if untried:
        reasons = " ".join(
            f"The int8 kernel '{name}' could not be tried: {why}" for name, why in untried.items()
        )
        if best is None:
            raise RuntimeError(reasons)
        warn_caller(f"'{best}' serves {problem} in this process only. {reasons}", FallbackWarning)
    elif best is not None:
        with contextlib.suppress(OSError):
            write_record(record_path(problem, names), problem=problem, choice=best, milliseconds=times)
    return best


class Retries:
    """Runs first-use work that may be interrupted, and spaces out the attempts that follow."""

    def __init__(self) -> None:
        self._calls: collections.Counter[Hashable] = collections.Counter()

    def attempt(self, key: Hashable, what: str, work: Callable[[], None]) -> None:
        """Run `work` at the 1st, 2nd, 4th, 8th... call with this key, and then at every 1,024th.

        A failed allocation makes torch wait for the GPU and empty its cache, so it must not come every call.
        """
        self._calls[key] += 1
        calls = self._calls[key]
        if calls.bit_count() > 1 and calls % 1024:
            return
        try:
            work()
        except torch.OutOfMemoryError:
            pass
        except Warning:
            raise
        except Exception as error:
            if calls == 1:
                warn_caller(
                    f"{what} was interrupted, and will be tried again. {_describe(error)}", FallbackWarning
                )
