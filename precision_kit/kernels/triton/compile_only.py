"""Compiling Triton launches for a GPU that is not there, and reading what the compiler made."""

import contextlib
import dataclasses
import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from precision_kit.kernels.plans import forget_plans
from precision_kit.kernels.triton.private import constant_of, intercept_launches


@dataclasses.dataclass(frozen=True)
class Compiled:
    """One launch, as compiled."""

    kernel: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    tile_rows: int  # Of a GEMM, and else 0.
    ptx: str = dataclasses.field(repr=False)
    cubin: bytes = dataclasses.field(repr=False)

    def sass(self) -> str:
        """The machine code, as text."""
        return _run_on_cubin(triton.knobs.nvidia.nvdisasm.path, "--print-code", self.cubin)


def _run_on_cubin(tool: str, option: str, cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.run([tool, option, path], capture_output=True, text=True, check=True).stdout


@functools.cache
def _describe(kernel: Any) -> Compiled:
    ptx, cubin = kernel.asm["ptx"], kernel.asm["cubin"]
    report = _run_on_cubin(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin)
    usage = {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", report)}
    rows = constant_of(kernel, "BLOCK_M") or 0
    return Compiled(kernel.name, usage["REG"], usage["STACK"], kernel.metadata.shared, rows, ptx, cubin)


class _AbsentGpu:
    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return -self.arch  # Triton keeps its compiled kernels per device, and no real one is negative.

    def get_current_stream(self, device: int) -> int:
        return 0


@contextlib.contextmanager
def compile_only(arch: int) -> Iterator[list[Compiled]]:
    """Compile each launch for `sm_<arch>` and add it to the list. None runs: outputs stay unwritten.

    This replaces Triton's driver for the whole process until the block ends.
    """
    launches: list[Compiled] = []

    def on_launch(kernel: Any) -> object:
        launch = _describe(kernel)
        launches.append(launch)
        # A plan that replays this launch adds it again.
        return SimpleNamespace(run=lambda *_: launches.append(launch), function=None, packed_metadata=None)

    forget_plans()
    try:
        with intercept_launches(_AbsentGpu(arch), on_launch):
            yield launches
    finally:
        forget_plans()
