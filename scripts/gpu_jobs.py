"""The steps of `gpu_check.sh` that are neither tests nor benchmarks.

Usage: python scripts/gpu_jobs.py card | gluon SECONDS | gluon-kernel | profile
"""

import sys

import torch

from precision_kit.kernels.tiles import triton_release

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def card() -> None:
    """Print what the results are for."""
    name = (
        "No GPU, so this is the CPU form" if DEVICE.type == "cpu" else f"GPU: {torch.cuda.get_device_name()}"
    )
    print(f"{name}, torch {torch.__version__}, Triton {triton_release()}")


def gluon(seconds: str) -> int:
    """Make the Gluon GEMM's trial. Later steps read its verdict."""
    from precision_kit.cli.hopper import hopper_trial_report

    report = hopper_trial_report(DEVICE, int(seconds))
    print(report or "The Gluon GEMM is not for this device.")
    return int(report is not None and "has passed" not in report)


def gluon_kernel() -> None:
    """Run the trial's launches in this process, for a sanitizer to watch, if they are known to end."""
    if DEVICE.type == "cuda":
        from precision_kit.kernels.triton import hopper_trial, launcher

        if hopper_trial.has_passed(launcher.target_of(DEVICE)):
            return hopper_trial.compare_with_reference(DEVICE)
    print("The Gluon GEMM has passed no trial on this device, so it is not run.")


def profile() -> None:
    """Print where the time of a block goes, kernel by kernel, in float and in int8."""
    from precision_kit.cli.bench.case import Setting
    from precision_kit.cli.bench.sizes import choose_sizes
    from precision_kit.cli.bench.suites import SUITES

    setting, gpu, calls = Setting.on(DEVICE), DEVICE.type == "cuda", 3
    activity = torch.profiler.ProfilerActivity.CUDA if gpu else torch.profiler.ProfilerActivity.CPU
    for suite in ("decoding", "prefill", "block"):
        case = next(SUITES[suite].cases(setting, choose_sizes(gpu, quick=True)))
        torch.compiler.reset()
        with torch.set_grad_enabled(case.grad):
            for contender in case.contenders():
                if contender.library not in ("torch", "precision_kit") or contender.compiled != gpu:
                    continue
                trial = contender.build()
                for _ in range(3):
                    trial.run()
                with torch.profiler.profile(activities=[activity]) as profiler:
                    for _ in range(calls):
                        trial.run()
                    if gpu:
                        torch.cuda.synchronize()
                events = [
                    ((event.self_device_time_total if gpu else event.self_cpu_time_total) / calls, event)
                    for event in profiler.key_averages()
                ]
                print(f"\n{suite}, {case.label}, {contender.name}: {sum(time for time, _ in events):.0f} us")
                for time, event in sorted(events, key=lambda pair: -pair[0])[:25]:
                    print(f"{time:10.1f} us {event.count / calls:5.0f} x  {event.key[:120]}")


if __name__ == "__main__":
    jobs = {"card": card, "gluon": gluon, "gluon-kernel": gluon_kernel, "profile": profile}
    sys.exit(jobs[sys.argv[1]](*sys.argv[2:]))
