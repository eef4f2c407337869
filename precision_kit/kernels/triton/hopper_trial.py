"""The trial that the Gluon GEMM must pass on a card before tuning may offer it.

A fault in that kernel could hang the card, which no check inside the process could survive. So it first runs
in a child process with a time limit. The verdict is stored for the card, the versions and the kernel.
"""

import functools
import hashlib
import itertools
import subprocess
import sys
from pathlib import Path

import torch
import triton

from precision_kit.kernels import checks, tiles, tuning
from precision_kit.kernels.arithmetic import FLOAT_DTYPES
from precision_kit.kernels.triton.launcher import CheckingLauncher, Target, target_of

TIME_LIMIT = 180  # Seconds, for the imports, six compilations and the launches.
_REJECTED = 3  # The child's exit status after a wrong result or a compile error.
# One step; fewer steps than stages; and several tiles to a program, with every edge ragged.
_SHAPES = (70, 16, 64), (130, 272, 320), (2500, 4112, 1216)


def applies_to(target: Target) -> bool:
    """Whether this card and this Triton can run the kernel at all."""
    return target.name is not None and tiles.HOPPER_TILE in tiles.gemm_tiles(target.arch)


def _subject(target: Target) -> str:
    source = hashlib.sha256(Path(__file__).with_name("hopper_gemm.py").read_bytes()).hexdigest()[:8]
    return f"the Gluon GEMM {source} on {target.name}, torch {torch.__version__}, Triton {triton.__version__}"


def has_passed(target: Target) -> bool:
    """Whether a pass is stored for this card, these versions and this kernel."""
    return tuning.read_record(tuning.record_path(_subject(target))).get("passed") is True


def _command(device: torch.device) -> list[str]:
    return [sys.executable, "-m", __name__, str(device)]


def run(device: torch.device, seconds: int | None = None) -> str | None:
    """Make the trial unless its verdict is stored. Return why the kernel is not offered, or None if it is."""
    subject, seconds = _subject(target_of(device)), seconds or TIME_LIMIT
    path = tuning.record_path(subject)
    if "passed" not in tuning.read_record(path):
        try:
            child = subprocess.run(
                _command(device), capture_output=True, text=True, errors="replace", timeout=seconds
            )
        except subprocess.TimeoutExpired:
            failure: str | None = f"it did not end within {seconds} seconds"
        else:
            if child.returncode not in (0, _REJECTED):
                last_line = child.stderr.strip().rpartition("\n")[2]
                return f"its trial ended with status {child.returncode} and no verdict: {last_line}"
            failure = child.stdout.strip() if child.returncode else None
        try:
            tuning.write_record(path, subject=subject, passed=failure is None, failure=failure)
        except OSError as error:
            return f"its verdict cannot be stored ({error}): set PRECISION_KIT_CACHE_DIR to a writable folder"
    verdict = tuning.read_record(path)
    return None if verdict.get("passed") is True else f"{verdict.get('failure')}. To try again, delete {path}"


def compare_with_reference(device: torch.device) -> None:
    """Run the kernel in this process, and raise a MismatchError if a result is wrong."""
    from precision_kit.kernels.triton import hopper_gemm

    product = functools.partial(hopper_gemm.matmul, CheckingLauncher(device))
    for dtype, has_bias, shape in itertools.product(FLOAT_DTYPES, (True, False), _SHAPES):
        probe = checks.MatmulProbe(*shape, dtype if has_bias else None, dtype, device)
        for _ in range(3):  # A race may show only now and then.
            probe.check(product)


if __name__ == "__main__" and (
    found := tuning.verdict_of(lambda: compare_with_reference(torch.device(sys.argv[1])))
):
    sys.stdout.write(found)
    sys.exit(_REJECTED)
