"""`precision-kit bench`: speed and memory beside float, torchao and bitsandbytes, in one run."""

import argparse
import contextlib
import functools
import gc
import math
import re
import time
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from precision_kit.cli.bench import text
from precision_kit.cli.bench.case import Setting
from precision_kit.cli.bench.clocks import Clock, CpuClock, CudaClock
from precision_kit.cli.bench.measure import Record, has_failed, measure
from precision_kit.cli.bench.plot import save_plot
from precision_kit.cli.bench.results import continued, load_results, new_results, save_results
from precision_kit.cli.bench.sizes import Shape, choose_sizes
from precision_kit.cli.bench.suites import SUITES
from precision_kit.cli.bench.workloads import DEFAULT_MODELS
from precision_kit.cli.hopper import hopper_trial_report


def _shape(value: str) -> Shape:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", value):
        raise argparse.ArgumentTypeError(f"{value!r} is no shape: write tokens, in and out as 512x1024x4096")
    shape = Shape(*map(int, value.split("x")))
    if min(shape[1:]) < 32:  # The error of a shorter row is too random to check.
        raise argparse.ArgumentTypeError(f"{value!r} is too narrow: in and out must be 32 or more")
    return shape


def _count(value: str) -> int:
    if not value.isdecimal() or int(value) == 0:
        raise argparse.ArgumentTypeError(f"{value!r} is no count: give a whole number above 0")
    return int(value)


def _device(value: str) -> torch.device:
    if value == "cpu":
        return torch.device("cpu")
    known = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if (name := "cuda:0" if value == "cuda" else value) not in known:
        raise argparse.ArgumentTypeError(f"{value!r} is not available: use {' or '.join(['cpu', *known])}")
    return torch.device(name)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="precision-kit bench",
        description="Check and time int8 and the optimizer step, beside torch, torchao and bitsandbytes.",
        epilog="The exit status is 1 if precision_kit fails. A failed peer or missed target is only listed.",
    )
    add = parser.add_argument
    add_list = functools.partial(add, nargs="+", action="extend", default=[])
    add_list("--suite", choices=list(SUITES), help="run only these (default: all but tiles and model)")
    add("--quick", action="store_true", help="few sizes, which include those that have targets")
    add_list("--shape", type=_shape, metavar="TOKENSxINxOUT", help="your own layer sizes")
    add_list(
        "--model", metavar="NAME", help="your own models for the model suite: hub or timm names, or folders"
    )
    add_list("--skip", choices=["torchao", "bitsandbytes", "onnxruntime", "compile"], help="leave these out")
    add("--device", type=_device, help="cpu, cuda or cuda:N (default: the first GPU, if there is one)")
    add("--rounds", type=_count, default=15, help="timings of each contender (default: 15)")
    add("--time-limit", type=_count, default=math.inf, metavar="SECONDS", help="start no case after this")
    add("--output", type=Path, default="outputs", metavar="DIR", help="for the results (default: outputs)")
    add("--resume", action="store_true", help="keep the cases that DIR has, and measure only the others")
    add("--show", type=Path, metavar="JSON", help="print and plot an earlier run, and measure nothing")
    return parser


def _suites(args: argparse.Namespace) -> list[str]:
    named = args.suite + ["model"] * bool(args.model)
    return list(dict.fromkeys(named)) or [name for name, suite in SUITES.items() if suite.by_default]


def _run_cases(args: argparse.Namespace, setting: Setting, results: Record) -> str | None:
    """Add each case to `results` and to the file. Returns why the run stopped early, if it did."""
    deadline, gpu = time.monotonic() + args.time_limit, setting.device.type == "cuda"
    models = tuple(dict.fromkeys(args.model)) or DEFAULT_MODELS[: 1 if args.quick else None]
    sizes = choose_sizes(gpu, args.quick, tuple(args.shape))._replace(models=models)
    if report := hopper_trial_report(setting.device):
        results["gluon"] = report
        print(report, flush=True)
    with torch.cuda.device(setting.device) if gpu else contextlib.nullcontext():
        clock: Clock = CudaClock(setting.device) if gpu else CpuClock()
        for suite in _suites(args):
            for case in SUITES[suite].cases(setting, sizes):
                earlier = [c for c in results["cases"] if (c["suite"], c["case"]) == (suite, case.label)]
                if earlier and set(earlier[0].get("skip", ())) <= set(args.skip):
                    continue
                if time.monotonic() > deadline:
                    return f"its {args.time_limit} seconds were up"
                print(text.case_title(suite, case.label), flush=True)
                result = {"suite": suite, "skip": args.skip, **measure(case, clock, args.rounds, args.skip)}
                results["cases"] = [*(c for c in results["cases"] if c not in earlier), result]
                alive = clock.is_alive()
                if not alive:
                    result.update(status="failed", reason="the GPU cannot be used again in this process")
                save_results(results, args.output / "bench.json")
                print(text.case_lines(result), flush=True)
                if not alive:
                    return "a fault on the GPU ended it. If a peer caused that, leave it out with --skip"
                gc.collect()
                clock.release()
    return None


def _finish(results: Record, directory: Path, suites: Collection[str] = SUITES) -> int:
    """Print and plot all the results, and return the exit status for those of `suites`."""
    print(text.summary(results))
    try:
        if save_plot(results, directory / "bench.png"):
            print(f"Plot: {directory / 'bench.png'}")
    except ImportError as error:
        print(f"No plot ({error}). Install matplotlib, and pass the results to `precision-kit bench --show`.")
    cases = [case for case in results["cases"] if case["suite"] in suites]
    if not any(
        r["library"] == "precision_kit" and r["status"] == "ok" for c in cases for r in c["contenders"]
    ):
        print("Nothing of precision_kit's was measured.")
        return 1
    return int(any(map(has_failed, cases)))


def main(argv: Sequence[str]) -> int:
    """Run the benchmark and return its exit status."""
    parser = _parser()
    args = parser.parse_args(argv)
    path = args.output / "bench.json"
    try:
        args.output.mkdir(parents=True, exist_ok=True)
        if args.show:
            results = load_results(args.show)
        else:
            setting = Setting.on(args.device or _device("cuda" if torch.cuda.is_available() else "cpu"))
            results = new_results(setting, argv)
            results = continued(results, path) if args.resume else results
            save_results(results, path)
            (args.output / "bench.png").unlink(missing_ok=True)  # It shows the results just replaced.
    except (OSError, ValueError, RuntimeError) as error:
        parser.error(str(error))
    print(text.heading(results), text.LEGEND, sep="\n", flush=True)
    if args.show:
        for case in results["cases"]:
            print(text.case_title(case["suite"], case["case"]), text.case_lines(case), sep="\n")
        return _finish(results, args.output)

    interrupted = False
    try:
        stopped = _run_cases(args, setting, results)
    except KeyboardInterrupt:
        stopped, interrupted = "it was interrupted", True
    results.update({"stopped": stopped} if stopped else {"complete": True})
    save_results(results, path)
    status = _finish(results, args.output, _suites(args))
    print(f"Results: {path}")
    return 130 if interrupted else status
