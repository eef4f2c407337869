"""Run pytest so that a hang or a crash costs one test, and each traceback is on disk as soon as it exists.

Usage: python scripts/gpu_tests.py OUTDIR SECONDS_FOR_ONE_TEST [--sample] [pytest's arguments]

This file is also the pytest plugin that it loads. The plugin ends the process when a test hangs or leaves the
GPU unusable. pytest is then started again, without the tests that have had their turn. So is a later
call with the same OUTDIR.
"""

import contextlib
import faulthandler
import functools
import itertools
import os
import signal
import subprocess
import sys
from collections.abc import Generator
from pathlib import Path
from typing import TextIO

import pytest

_OUT, _LIMIT, _DONE = "GPU_TESTS_OUT", "GPU_TESTS_SECONDS", "GPU_TESTS_JOURNAL_LINES"


@functools.cache
def _file(name: str) -> TextIO:
    return Path(os.environ[_OUT], name).open("a", buffering=1, encoding="utf-8")


def _note(event: str, test: str) -> None:
    _file("journal.txt").write(f"{event} {test}\n")


def _journal(out: Path) -> list[tuple[str, str]]:
    lines = (out / "journal.txt").read_text(encoding="utf-8").splitlines()
    return [line.partition(" ")[::2] for line in lines]


def _gpu_is_usable() -> bool:
    torch = sys.modules.get("torch")
    try:
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sample", action="store_true", help="one case of each test, and the files in turns")


def _sample(items: list[pytest.Item]) -> list[pytest.Item]:
    """The first case of each test. The files take turns, so that a run that is cut short has met each."""
    files: dict[Path, dict[str, pytest.Item]] = {}
    for item in items:
        files.setdefault(item.path, {}).setdefault(item.name.partition("[")[0], item)
    turns = itertools.zip_longest(*(tests.values() for tests in files.values()))
    return [item for turn in turns for item in turn if item is not None]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("sample"):
        items[:] = _sample(items)
    # Only the lines of earlier rounds count, because all of xdist's workers must collect the same tests.
    last_event = {test: event for event, test in _journal(Path(os.environ[_OUT]))[: int(os.environ[_DONE])]}
    items[:] = [item for item in items if last_event.get(item.nodeid, "interrupted") == "interrupted"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    _note("started", item.nodeid)
    faulthandler.enable(_file("tracebacks.txt"))
    faulthandler.dump_traceback_later(float(os.environ[_LIMIT]), exit=True, file=_file("tracebacks.txt"))
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        _file("tracebacks.txt").write(f"\n==== {item.nodeid}\n{report.longreprtext}\n")
    if report.when == "call" or not report.passed:
        _note(report.outcome, item.nodeid)
    if report.failed and not _gpu_is_usable():  # Every later test in this process would fail too.
        os._exit(1)
    return report


def _last_events(out: Path, start: int = 0) -> dict[str, str]:
    return {test: event for event, test in _journal(out)[start:]}


def _round(command: list[str], env: dict[str, str]) -> int | None:
    """pytest's exit status, or None after an interrupt. What a hung test has started is ended with it."""
    child = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, preexec_fn=os.setpgrp)
    try:
        return child.wait()
    except KeyboardInterrupt:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def main(out: Path, seconds: str, arguments: list[str]) -> int:
    out.mkdir(parents=True, exist_ok=True)
    for name in ("journal.txt", "tracebacks.txt"):
        (out / name).touch()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    here = Path(__file__).resolve()
    search_path = os.pathsep.join(filter(None, [str(here.parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-p", here.stem, "-p", "no:faulthandler", *arguments]
    if "-n" in arguments:  # A worker's end then ends the round, and with that its children.
        command.append("--max-worker-restart=0")
    while True:
        done = len(_journal(out))
        settings = {_OUT: str(out.resolve()), _LIMIT: seconds, _DONE: str(done), "PYTHONPATH": search_path}
        status = _round(command, {**os.environ, **settings})
        events = _last_events(out, done)
        if status is None:  # The tests under way were not at fault, and get another turn.
            with (out / "journal.txt").open("a", encoding="utf-8") as file:
                file.writelines(
                    f"interrupted {test}\n" for test, event in events.items() if event == "started"
                )
        if not status or not events:
            break

    last_event = _last_events(out)
    outcomes = list(last_event.values())
    counts = ", ".join(f"{outcomes.count(name)} {name}" for name in ("passed", "skipped", "failed"))
    print(f"\n{counts} in all.", f"{outcomes.count('started')} did not end." * ("started" in outcomes))
    bad = {test: event for test, event in last_event.items() if event in ("failed", "started")}
    for test, event in bad.items():
        print("FAILED" if event == "failed" else "DID NOT END", test)
    if status is None:
        return 130
    return 1 if bad else 0 if outcomes and status == pytest.ExitCode.NO_TESTS_COLLECTED else status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
