"""Run pytest so that a hang or a crash costs one test, and each traceback is on disk as soon as it exists.

Usage: python scripts/gpu_tests.py OUTDIR SECONDS_FOR_ONE_TEST [pytest's arguments]

This file is also the pytest plugin that it loads. The plugin ends the process when a test hangs or leaves the
GPU unusable. pytest is then started again, without the tests that have had their turn.
"""

import faulthandler
import functools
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


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    # Only the lines of earlier rounds count, because all of xdist's workers must collect the same tests.
    done = {test for _, test in _journal(Path(os.environ[_OUT]))[: int(os.environ[_DONE])]}
    items[:] = [item for item in items if item.nodeid not in done]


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


def pytest_sessionfinish(session: pytest.Session) -> None:
    if not hasattr(session.config, "workerinput"):
        _note("finished", "")


def main(out: Path, seconds: str, arguments: list[str]) -> int:
    for name in ("journal.txt", "tracebacks.txt"):
        (out / name).write_text("")
    interrupts = []
    signal.signal(
        signal.SIGINT, lambda *_: interrupts.append(1)
    )  # pytest gets it too, and must report first.
    here = Path(__file__).resolve()
    search_path = os.pathsep.join(filter(None, [str(here.parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-p", here.stem, "-p", "no:faulthandler", *arguments]
    while True:
        done = len(_journal(out))
        settings = {_OUT: str(out.resolve()), _LIMIT: seconds, _DONE: str(done), "PYTHONPATH": search_path}
        status = subprocess.call(command, env={**os.environ, **settings})
        events = {event for event, _ in _journal(out)[done:]}
        if interrupts or "finished" in events or "started" not in events:
            break

    last_event = {test: event for event, test in _journal(out) if test}
    outcomes = list(last_event.values())
    print(", ".join(f"{outcomes.count(name)} {name}" for name in ("passed", "skipped", "failed")), "in all.")
    bad = {test: event for test, event in last_event.items() if event in ("failed", "started")}
    for test, event in bad.items():
        print("FAILED" if event == "failed" else "DID NOT END", test)
    return 1 if bad else status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
