"""Where kernels run. All allocations and launches go through a `Launcher`, so that they can be recorded."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from triton.backends.driver import GPUDriver
from triton.runtime.errors import OutOfResources

from precision_kit._torch_private import sm_carveout
from precision_kit.distributed import get_world_size
from precision_kit.kernels.triton.common import INTERPRETED as INTERPRETED
from precision_kit.kernels.triton.private import compile_for
from precision_kit.kernels.tuning import CompileError


class Target(NamedTuple):
    """What the kernels are compiled for. Only a real GPU has a name, and only there are they checked."""

    arch: int
    num_sms: int
    name: str | None = None

    def free_sms(self) -> int | None:
        """The multiprocessors that a persistent kernel can count on. None where NCCL may hold any number."""
        if (reserved := sm_carveout()) is not None:
            return max(self.num_sms - reserved, 1)
        return self.num_sms if get_world_size() == 1 else None

    def persistent_programs(self, tiles: int, per_sm: int = 1) -> int:
        """How many programs share `tiles` in a persistent kernel.

        One that finds no room would do its whole share after the others have ended. So where the room is not
        known, each tile gets a program, and the card hands those out as its multiprocessors come free.
        """
        free = self.free_sms()
        return tiles if free is None else min(tiles, free * per_sm)


@functools.cache
def _cuda_target(index: int) -> Target:
    gpu = torch.cuda.get_device_properties(index)
    return Target(10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.name)


def start_driver() -> Any:
    """Triton's driver, which is built on first use. Raises without a GPU or a stand-in for one."""
    return triton.runtime.driver.active


def _active_arch() -> int | None:
    try:
        return int(start_driver().get_current_target().arch)
    except RuntimeError:
        return None


def compiling_only() -> bool:
    """Whether Triton's driver is a stand-in that compiles launches on CPU tensors, and does not run them."""
    return _active_arch() is not None and not isinstance(start_driver(), GPUDriver)


def target_of(device: torch.device) -> Target:
    """The GPU that `device` is, or the one that the interpreter or a stand-in driver plays."""
    if device.type == "cuda" and not INTERPRETED:
        return _cuda_target(device.index)
    return Target(_active_arch() or 90, 1 if INTERPRETED else 128)


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """The context for a launch. Triton uses the current device, and its interpreter computes with NumPy."""
    return (
        np.errstate(all="ignore")
        if INTERPRETED
        else torch.cuda.device(device.index if device.type == "cuda" else -1)
    )


class Launcher:
    """Allocates buffers and launches kernels on one device."""

    provisional = False  # Set where a kernel ran before its check or its tuning.

    def __init__(self, device: torch.device, target: Target | None = None) -> None:
        self.device, self.target = device, target or target_of(device)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A new contiguous buffer, which only kernels may write."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def launch(self, kernel: Any, programs: int, *arguments: object, **options: object) -> Any:
        """Run `kernel` on a grid of one axis, and return it as compiled. `options` are for the compiler."""
        with launching_on(self.device):
            return kernel[(programs,)](*arguments, **options)


class CheckingLauncher(Launcher):
    """A `Launcher` for first-use checks. It raises a CompileError where the fault is the kernel's own."""

    def launch(self, kernel: Any, programs: int, *arguments: object, **options: object) -> Any:
        try:
            with launching_on(self.device):
                compile_for(kernel, arguments, options)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # The front end, each pass and the assembler have their own kinds.
            raise CompileError(f"{type(error).__name__}: {error}") from error
        try:
            return super().launch(kernel, programs, *arguments, **options)
        except OutOfResources as error:
            raise CompileError(str(error)) from error
