"""Check a GPU by stages. Each step is a process with a time limit, so a hang or a crash costs only that step.

All that is known lies in eight files in OUTDIR, which may move to another machine between two calls.
Without a GPU, each step takes a short CPU form.
"""

import argparse
import contextlib
import hashlib
import importlib.util
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
STAGES = "first", "tests", "bench", "tiles", "sanitizer", "profile"

PASSED, FAILED, TOO_LONG = "passed", "failed", "ran out of time"
CUT_SHORT, SKIPPED, STOPPED = "left the rest to a later stage", "skipped", "stopped"
GRACE_SECONDS = 5  # For a process to report what it has, after an interrupt.
UNFINISHED = 3  # The exit status if nothing has failed, and another call has work to do.


class Step(NamedTuple):
    name: str  # Its stage, a slash and its own name.
    command: list[str] | None  # None if this machine lacks the tool.
    log: str
    seconds: float = math.inf
    quote: str = "(?!)"  # The lines of its output that belong in the summary.

    @property
    def stage(self) -> str:
        return self.name.partition("/")[0]


def steps_for(gpu: bool, out: Path, scratch: Path) -> list[Step]:
    """The steps, in order. In the first stage, a step also gets the time that those before it left over."""
    python, jobs = sys.executable, [sys.executable, "scripts/gpu_jobs.py"]
    workers = min(len(os.sched_getaffinity(0)) // 2, 8)  # Compiling takes most of the time, and one core.
    parallel = ["-n", str(workers)] if workers > 1 and importlib.util.find_spec("xdist") else []

    def pytest(folder: Path, *arguments: str) -> list[str]:
        options = "-v", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"
        # The first step has made the Gluon GEMM's trial, and a hang must not be waited for twice.
        trial = "--deselect=tests/kernels/test_hopper_trial.py::test_the_kernel_passes_on_this_card"
        return [python, "scripts/gpu_tests.py", str(folder), "120", *options, trial, *arguments]

    def bench(name: str, seconds: int, suites: str, *arguments: str) -> Step:
        small = () if gpu else ("--shape", "32x64x64", "--rounds", "1", "--skip", "compile")
        command = [python, "-m", "precision_kit", "bench", "--quick", "--resume", "--output", str(out)]
        command += ["--suite", *suites.split(), *arguments, *small]
        return Step(name, command, "bench.txt", seconds, rf"({suites.replace(' ', '|')}), .* target ")

    def sanitized(name: str, tool: str, command: list[str]) -> Step:
        if gpu and (found := shutil.which("compute-sanitizer")):
            # In torch's own allocator, a write past a tensor's end lands in memory that looks valid.
            prefix = "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", found, "--tool", tool, "--error-exitcode", "1"
            return Step(
                name, [*prefix, "--target-processes", "all", *command], "tests.txt", 300, "=.* SUMMARY"
            )
        return Step(name, None if gpu else command, "tests.txt", 300, ".* in all")

    kernels = [f"tests/kernels/test_{name}.py" for name in ("ops", "grouped", "tiles", "few_rows", "norms")]
    if gpu:
        kernels += ["tests/optim/test_triton_adam.py", "tests/optim/test_compact.py"]
    cases = (
        ("-m", "cuda", "-k", "not (cuda-reference or cuda-cublas or cuda-auto)")
        if gpu
        else ("-k", "cpu-reference")
    )
    sample, headline = ["--sample", *cases], ["--shape", "16384x4096x14336", "--skip", "compile"] * gpu
    # The kernels go first.
    folders = sorted(
        ROOT.glob("tests/[!_]*"), key=lambda path: (path.name != "kernels", path.name != "int8", path)
    )
    everything = [
        f"tests/{p.name}" for p in folders if p.name.startswith("test_") or any(p.glob("test_*.py"))
    ]
    return [
        Step("first/gluon", [*jobs, "gluon", "50"], "tests.txt", 65, ".*Gluon"),
        Step("first/sample", pytest(out, *sample, *parallel, *kernels), "tests.txt", 35, ".* in all"),
        bench("first/headline", 55, "gemm quantize inference training decoding", *headline),
        Step(
            "tests/all",
            pytest(out, "-m", "cuda or smoke", *parallel, *everything),
            "tests.txt",
            quote=".* in all",
        ),
        bench("bench/decoding", 300, "decoding"),
        bench("bench/prefill", 300, "prefill"),
        bench("bench/block", 420, "block"),
        bench("bench/experts", 300, "experts"),
        bench("bench/optimizer", 300, "optimizer"),
        bench("bench/layers", 420, "gemm quantize overhead inference training"),
        bench("tiles/gemm", 300, "tiles"),
        sanitized("sanitizer/memory", "memcheck", pytest(scratch / "memory", *sample, *kernels)),
        sanitized("sanitizer/races", "racecheck", pytest(scratch / "races", *cases, *kernels[1:4])),
        sanitized("sanitizer/gluon", "memcheck", [*jobs, "gluon-kernel"]),
        Step("profile/block", [*jobs, "profile"], "bench.txt", 420),
    ]


def _stand_apart() -> None:
    """Give a step its own process group, and the SIGINT that a shell's background job would ignore."""
    os.setpgrp()
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def run(command: list[str], log: Path, seconds: float) -> int | None:
    """The command's exit status, or None if its time ran out. Nothing that it started outlives it."""
    with log.open("a") as file:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, preexec_fn=_stand_apart
        )
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(GRACE_SECONDS)
            os.killpg(child.pid, signal.SIGKILL)


class Check:
    """The state of a check, as it lies in OUTDIR."""

    def __init__(self, out: Path, cache: Path) -> None:
        self._out, self._cache, self._summary = out, cache, out / "summary.txt"
        if (out / "tuning.json").exists():
            for name, record in json.loads((out / "tuning.json").read_bytes()).items():
                (path := cache / "tuning-v1" / Path(name).name).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(record))

    def summary(self) -> str:
        return self._summary.read_text(encoding="utf-8") if self._summary.exists() else ""

    def outcomes(self) -> dict[str, str]:
        """How each step that has ended did so last. A retry that is stopped leaves that as it is."""
        turns = re.findall(r"^(\w+/\w+): (.+) after \d+ s", self.summary(), re.MULTILINE)
        return {name: outcome for name, outcome in turns if outcome != STOPPED}

    def note(self, line: str) -> None:
        print(line, flush=True)
        with self._summary.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def take(self, step: Step, seconds: float, left: float) -> None:
        """Run a step for at most its own `seconds`, and the seconds that are `left` of this call."""
        log, started = self._out / step.log, time.monotonic()
        with log.open("a") as file:
            file.write(f"\n######## {step.name}\n")
        offset, outcome = log.stat().st_size, STOPPED
        try:
            if step.command is None:
                outcome = SKIPPED
            elif (status := run(step.command, log, min(seconds, left))) is not None:
                outcome = FAILED if status else PASSED
            elif seconds <= left:
                outcome = CUT_SHORT if step.name in ("first/sample", "first/headline") else TOO_LONG
        finally:
            self._keep_tuning()
            where = "compute-sanitizer is not installed" if outcome == SKIPPED else f"see {step.log}"
            self.note(f"{step.name}: {outcome} after {time.monotonic() - started:.0f} s; {where}")
        lines = log.read_bytes()[offset:].decode(errors="replace").splitlines()
        for line in filter(re.compile(step.quote).match, lines):
            self.note(f"    {line}")
        if outcome in (FAILED, TOO_LONG):
            print(*(f"  | {line}" for line in lines[-15:]), sep="\n", flush=True)

    def _keep_tuning(self) -> None:
        """Gather the tuning cache, which has each candidate's time and the Gluon GEMM's verdict."""
        records = {
            path.name: json.loads(path.read_bytes()) for path in self._cache.glob("tuning-v1/[!.]*.json")
        }
        (self._out / "tuning.json").write_text(json.dumps(records, indent=1, sort_keys=True))


def _heading() -> str:
    """What the results hold for. A later call may add to them only if this is the same."""
    digest = hashlib.sha256()
    for path in sorted(ROOT.glob("precision_kit/**/*.py")):
        digest.update(path.read_bytes())
    card = subprocess.run(
        [sys.executable, "scripts/gpu_jobs.py", "card"], capture_output=True, text=True, timeout=120
    )
    if card.returncode:
        raise OSError(f"{sys.executable} cannot start torch: {card.stderr.strip().rpartition(chr(10))[2]}")
    return f"{card.stdout.splitlines()[-1]}, source {digest.hexdigest()[:8]}"


def go_on(check: Check, steps: list[Step], named: list[str], deadline: float) -> int:
    """Take the steps that are still to do, and return the exit status. Named stages retry failures."""
    steps = [step for step in steps if step.stage in (named or STAGES)]
    ended, spare = check.outcomes(), 0.0
    # Retries go last, or steps that hang would use up every call.
    retries = [step for step in steps if named and ended.get(step.name) in (FAILED, TOO_LONG)]
    for step in [step for step in steps if step.name not in ended] + retries:
        if (started := time.monotonic()) < deadline:
            seconds = step.seconds + (spare if step.stage == "first" else 0)
            check.take(step, seconds, deadline - started)
            spare = seconds - (time.monotonic() - started)
    outcomes = {step.name: check.outcomes().get(step.name, STOPPED) for step in steps}
    if rest := [name for name, outcome in outcomes.items() if outcome == STOPPED]:
        print(f"Still to do: {', '.join(rest)}. Call again with the same OUTDIR.")
        return UNFINISHED
    return int(any(outcome in (FAILED, TOO_LONG) for outcome in outcomes.values()))


def main() -> int:
    parser = argparse.ArgumentParser(
        "[PYTHON=python3] [GPU_CHECK_SECONDS=510] gpu_check.sh",
        description=__doc__,
        epilog=f"The exit status is {UNFINISHED} if steps are left for another call, else 1 if one failed.",
    )
    parser.add_argument("out", type=Path, metavar="OUTDIR")
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)} (default: all)")
    args, budget = parser.parse_args(), os.environ.get("GPU_CHECK_SECONDS") or "510"
    if unknown := [stage for stage in args.stages if stage not in STAGES]:
        parser.error(f"{unknown[0]!r} is no stage: use {', '.join(STAGES)}")
    if not budget.isdecimal() or int(budget) < 2:
        parser.error(f"GPU_CHECK_SECONDS is {budget!r}: give a whole number of seconds, 2 or more")
    deadline, out = time.monotonic() + int(budget), args.out.resolve()
    os.chdir(ROOT)
    # A step has a process group of its own, so after a lost terminal it would run on, with no time limit.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        scratch, search_path = Path(folder), filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        # A cache of this check's own, so that every candidate is checked and timed on this card.
        os.environ.update(
            PRECISION_KIT_CACHE_DIR=str(scratch / "cache"), PYTHONPATH=os.pathsep.join(search_path)
        )
        os.environ.update(PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1")
        try:
            heading = _heading()
            out.mkdir(parents=True, exist_ok=True)
            check = Check(out, scratch / "cache")
            if not (earlier := check.summary()):
                check.note(heading)
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            parser.error(str(error))
        if earlier and (theirs := earlier.splitlines()[0]) != heading:
            parser.error(f"{out} has the results of '{theirs}', and this is '{heading}': give a new OUTDIR")
        print(earlier, end="", flush=True)
        try:
            return go_on(check, steps_for(heading.startswith("GPU"), out, scratch), args.stages, deadline)
        except KeyboardInterrupt:
            return 130


if __name__ == "__main__":
    sys.exit(main())
