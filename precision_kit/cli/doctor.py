"""`precision-kit doctor`: show the devices and versions, and check each int8 backend."""

import argparse
import functools
import itertools
import platform
import textwrap
import warnings
from collections.abc import Sequence

import torch

from precision_kit import __version__, kernels
from precision_kit._warnings import FallbackWarning
from precision_kit.cli.hopper import hopper_trial_report
from precision_kit.kernels import checks, selection, tiles, tuning
from precision_kit.kernels.grouped_ops import gathered_matmul
from precision_kit.kernels.native import library


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    gpu = torch.cuda.get_device_properties(device)
    size = f"{gpu.multi_processor_count} multiprocessors, {gpu.total_memory / 2**30:.0f} GiB"
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size}"


def _c_kernels() -> str:
    if reason := library.why_unavailable(torch.device("cpu")):
        return f"not in use, so the native backend cannot run: {reason}"
    return tuning.failure_of(library.instruction_set) or f"in use, with {library.instruction_set()}"


def _check_ops(device: torch.device) -> None:
    """Run every op of the backend in force, in every dtype, against the reference."""
    for dtype in kernels.FLOAT_DTYPES:
        check = functools.partial(
            checks.check_quantize, shape=(80, 208), dtype=dtype, device=device, rotate=True
        )
        for transposed, per_tensor in ((False, False), (True, False), (False, True)):
            quantize = functools.partial(kernels.quantize, rotate=True, per_tensor=per_tensor)
            check(quantize, transposed=transposed, per_tensor=per_tensor)
        check(functools.partial(kernels.quantize_both, rotate=True))
        checks.check_dequantize(kernels.dequantize, 208, dtype, device, rotate=True)
        checks.check_transpose_codes(kernels.transpose_codes, (80, 208), dtype, device, rotate=True)
        checks.MatmulProbe(77, 144, 320, dtype, dtype, device).check(kernels.matmul)
        for from_codes in (False, True):
            checks.check_quantize_columns(
                kernels.quantize_columns, 48, dtype, device, rotate=True, from_codes=from_codes
            )
        checks.check_grouped_matmul(kernels.grouped_matmul, 4, 48, dtype, dtype, device)
        checks.check_grouped_matmul(gathered_matmul, 4, 48, dtype, dtype, device, gathered=True)
        checks.check_grouped_float_matmul(kernels.grouped_float_matmul, 4, (80, 48), (dtype, dtype), device)
        for int8 in (False, True):
            checks.check_grouped_outer(
                kernels.grouped_outer, (48, 32), (dtype, dtype, dtype), device, int8=int8, rotate=True
            )


def _report_backend(name: str, device: torch.device) -> bool:
    """Print how `name` does on `device`, and return False if it fails."""
    if reason := selection.why_unavailable(name, device):
        print(f"  {name:<11}unavailable: {reason}")
        return True
    with kernels.int8_backend(name), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        failure = tuning.failure_of(functools.partial(_check_ops, device))
    print(f"  {name:<11}{f'FAILED: {failure}' if failure else 'ok'}")
    for warning in caught:
        print(textwrap.indent(f"warning: {warning.message}", " " * 13))
    return failure is None


def _report_choice(device: torch.device) -> bool:
    try:
        print(f"  {'chosen':<11}{kernels.int8_backend_for(device)}")
    except RuntimeError as error:
        print(f"  {'chosen':<11}none. {error}")
        # A backend named for the GPUs need not run on the CPU beside them.
        return device.type == "cpu" and torch.cuda.is_available()
    except ValueError as error:
        print(f"  {'chosen':<11}none. {error}")
        return False
    return True


def main(argv: Sequence[str]) -> int:
    """Print the report. The status is 1 if a backend fails its check or the chosen one cannot run."""
    argparse.ArgumentParser(
        prog="precision-kit doctor",
        description="Show the devices and versions, and check each int8 backend against the reference.",
    ).parse_args(argv)
    facts = {
        "precision_kit": __version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda or "not in this build of torch",
        "Triton": tiles.triton_release() or "not installed",
        "C kernels": _c_kernels(),
        "GPUs": torch.cuda.device_count(),
        "tuning cache": tuning.cache_directory(),
    }
    for name, value in facts.items():
        print(f"{name:<15}{value}")

    passed = []
    gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    for device in itertools.chain([torch.device("cpu")], gpus):
        print(f"\n{device}: {_describe(device)}")
        passed.append(_report_choice(device))
        if report := hopper_trial_report(device):
            print(f"  {report}")
        passed += [_report_backend(name, device) for name in reversed(selection.BACKENDS)]
    return 0 if all(passed) else 1
