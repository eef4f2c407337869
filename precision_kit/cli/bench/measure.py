"""Runs one case: builds and checks each contender, then times them in turns."""

import contextlib
import gc
import traceback
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from precision_kit.cli.bench.case import Case, Contender, Trial
from precision_kit.cli.bench.checks import Missing, NotInt8, WrongResult
from precision_kit.cli.bench.clocks import Clock

Record = dict[str, Any]

_SAMPLE_SECONDS = 0.01  # Quick calls are repeated to fill this.
_MAX_CALLS = 200


def _status_of(error: Exception, library: str | None) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == library:
        return "missing"
    # cuBLAS, Triton and the CPU's allocator have no exception type for it.
    phrases = "out of memory", "ALLOC_FAILED", "can't allocate memory"
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(p in str(error) for p in phrases):
        return "out of memory"
    return {WrongResult: "wrong result", NotInt8: "not int8", Missing: "missing"}.get(type(error), "failed")


@contextlib.contextmanager
def _recording_failure(record: Record) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Peers, compilers and drivers raise every kind.
        status = _status_of(error, record.get("library"))
        reason = str(error).strip().partition("\n")[0]
        record.update(status=status, reason=reason)
        if status == "failed":
            record.update(reason=f"{type(error).__name__}: {reason}", traceback=traceback.format_exc())


def _checked_trial(contender: Contender, record: Record) -> Trial:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trial = contender.build()
            for _ in range(3):  # The first two compile, tune, plan or make state. Later ones are timed.
                result = None
                if trial.prepare:
                    trial.prepare()
                result = trial.run()
            record["error"] = trial.check(result)
        finally:  # This is how our kernels say that a slower path runs instead.
            if notes := sorted({str(w.message) for w in caught if issubclass(w.category, RuntimeWarning)}):
                record["warnings"] = notes
    return trial


def _time_in_turns(
    case: Case, trials: dict[str, Trial], records: dict[str, Record], clock: Clock, rounds: int
) -> None:
    names, calls = list(trials), dict.fromkeys(trials, 1)
    gc.collect()
    gc.disable()
    try:
        for turn in range(-2, rounds):  # Two rounds warm the device up, and find how many calls to time.
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                record = records[name]
                if record["status"] != "ok":
                    continue
                with _recording_failure(record):
                    seconds, host_bound = clock.sample(trials[name], calls[name], case.timing)
                    if turn < 0:
                        calls[name] = int(_SAMPLE_SECONDS / max(seconds, _SAMPLE_SECONDS / _MAX_CALLS)) or 1
                    else:
                        record.setdefault("samples", []).append(seconds)
                        record["host_bound_rounds"] = record.get("host_bound_rounds", 0) + host_bound
                if record["status"] != "ok" and not clock.is_alive():
                    return
    finally:
        gc.enable()


def _run(case: Case, records: dict[str, Record], clock: Clock, rounds: int, skip: Collection[str]) -> None:
    torch.manual_seed(0)
    contenders = case.contenders()
    contenders = [c for c in contenders if c.library not in skip and not (c.compiled and "compile" in skip)]
    if any(contender.compiled for contender in contenders):
        torch.compiler.reset()  # Earlier cases would count toward the recompile limit.
    trials = {}
    for contender in contenders:
        record = records[contender.name] = {"name": contender.name, "library": contender.library}
        needed = contender.needs or contenders[0].name
        if needed != contender.name and needed not in trials:
            record.update(status="not run", reason=f"{needed} could not run")
            continue
        with _recording_failure(record):
            trial = _checked_trial(contender, record)
            if case.peak_memory:
                record["peak_bytes"] = clock.peak_bytes(trial)
            if contender.moved_bytes:
                record["moved_bytes"] = contender.moved_bytes
            if trial.size_bytes:
                record["size_bytes"] = trial.size_bytes
            trials[contender.name], record["status"] = trial, "ok"
        if not clock.is_alive():
            return
    if trials:
        _time_in_turns(case, trials, records, clock, rounds)


def _quartiles(values: Any) -> dict[str, float]:
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
    return {"median": median, "low": low, "high": high}


def _speed_ratio(record: Record, other: Record) -> dict[str, float] | None:
    """Taken within each round, so that a drift in the machine's speed cancels."""
    if not record.get("status") == other.get("status") == "ok":
        return None
    work = record.get("moved_bytes", 1) / other.get("moved_bytes", 1)
    return _quartiles(work * np.array(other["samples"]) / np.array(record["samples"]))


def measure(case: Case, clock: Clock, rounds: int, skip: Collection[str] = ()) -> Record:
    """The case's results, as they are stored. No failure is raised: each is recorded."""
    result: Record = {"case": case.label, "timing": case.timing, "status": "ok"}
    records: dict[str, Record] = {}
    with _recording_failure(result), torch.set_grad_enabled(case.grad):
        _run(case, records, clock, rounds, skip)
    for record in records.values():
        if record["status"] == "ok" and len(record.get("samples", ())) < rounds:
            record.update(status="not run", reason="the device failed")
    for record in records.values():
        if record["status"] == "ok":
            record["seconds"] = _quartiles(record["samples"])
            record["speed"] = _speed_ratio(record, next(iter(records.values())))
    result["contenders"] = list(records.values())
    result["targets"] = [
        {**t._asdict(), "measured": _speed_ratio(records.get(t.contender, {}), records.get(t.against, {}))}
        for t in case.targets
    ]
    return result


def has_failed(result: Record) -> bool:
    """Whether anything but a peer went wrong. A case that is missing or too large has not."""
    records = result["contenders"]
    if any(record["status"] not in ("ok", "out of memory", "missing") for record in (result, *records[:1])):
        return True
    return any(r["library"] == "precision_kit" and r["status"] not in ("ok", "not run") for r in records)
