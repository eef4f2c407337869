"""Compiling Triton launches for a GPU that is not there, and reading what the compiler made."""

import contextlib
import dataclasses
import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver


@dataclasses.dataclass(frozen=True)
class Compiled:
    """One launch, as compiled."""

    kernel: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    ptx: str = dataclasses.field(repr=False)


@functools.cache
def _describe(kernel: Any) -> Compiled:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.cubin")
        path.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", report)}
    return Compiled(kernel.name, usage["REG"], usage["STACK"], kernel.metadata.shared, kernel.asm["ptx"])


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
    run = JITFunction.run

    def record(function: Any, *args: Any, **kwargs: Any) -> None:
        launches.append(_describe(run(function, *args, **{**kwargs, "warmup": True})))

    with (
        mock.patch.object(driver, "_active", _AbsentGpu(arch)),
        mock.patch.object(JITFunction, "run", record),
    ):
        yield launches
