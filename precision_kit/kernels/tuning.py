"""Choosing the fastest correct candidate, and remembering the choice on disk."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from precision_kit._files import atomic_path
from precision_kit._warnings import FallbackWarning, warn_caller

_MARGIN = 0.97  # A later candidate must win by more than the noise. The earlier ones cost the host less.


def cache_directory() -> Path:
    """Where tuning results are kept."""
    if chosen := os.environ.get("PRECISION_KIT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "precision_kit")


def _path(problem: str, names: Sequence[str]) -> Path:
    # One file per problem: the ranks of a job tune at once, and none may undo another's work.
    digest = hashlib.sha256(json.dumps([problem, list(names)]).encode()).hexdigest()
    return cache_directory() / "tuning-v1" / f"{digest[:32]}.json"


def stored_choice(problem: str, names: Sequence[str]) -> str | None:
    """The name that won among `names` before, if the cache holds it and can be read."""
    try:
        choice = json.loads(_path(problem, names).read_bytes())["choice"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return choice if choice in names else None


def failure_of(check: Callable[[], object]) -> str | None:
    """Why `check` raises, or None if it does not. Lack of memory is no kernel's fault, and is raised."""
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The compiler, the assembler and the driver each have their own kinds.
        return f"{type(error).__name__}: {error}"
    return None


def choose(
    problem: str, names: Sequence[str], check: Callable[[str], None], time: Callable[[str], float]
) -> str | None:
    """The fastest of `names` that passes `check`, or None. One that fails is dropped, with a warning.

    `problem` describes all that the answer depends on. A stored choice is checked, but not timed again.
    """

    def passes(name: str) -> bool:
        failure = failure_of(lambda: check(name))
        if failure:
            message = f"The int8 kernel '{name}' failed its check and is not used for {problem}. {failure}"
            warn_caller(message, FallbackWarning)
        return not failure

    stored = stored_choice(problem, names)
    if stored is not None and passes(stored):
        return stored
    times = {name: time(name) for name in names if name != stored and passes(name)}
    best = None
    for name in times:
        if best is None or times[name] < _MARGIN * times[best]:
            best = name
    if best is not None:
        with contextlib.suppress(OSError), atomic_path(_path(problem, names)) as path:
            path.write_text(json.dumps({"problem": problem, "choice": best, "milliseconds": times}, indent=1))
    return best
