"""Loading the compiled kernels, choosing their instruction set, and calling them."""

import ctypes
import functools
import os
import platform
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from precision_kit._torch_private import openmp_function, ops_are_intercepted
from precision_kit.kernels.native import sources

PATH = Path(__file__).with_name(sources.LIBRARY_NAME)
INSTRUCTION_SETS = ("amx", "avx512_vnni", "avx_vnni", "avx2")  # The fastest first.
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

# An argument is a slot and a value, to which the address in that slot is added. These two are not in a list.
NO_SLOT, WORKSPACE_SLOT = -1, -2
Launch = tuple[str, Sequence[tuple[int, int]]]

_VARIABLE = "PRECISION_KIT_CPU_ISA"
_REINSTALL = "install gcc or clang, and then install precision_kit again with pip's --no-cache-dir"


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, or why there is none. Each call into it releases the GIL."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return f"its kernels are for Linux on x86-64, and this is {platform.system()} on {platform.machine()}"
    if not PATH.exists():
        return f"its C kernels were not compiled when the package was installed; {_REINSTALL}"
    try:
        library = ctypes.CDLL(str(PATH))
    except OSError as error:
        return f"its C kernels cannot be loaded ({error}); {_REINSTALL}"
    if ctypes.c_uint32.in_dll(library, "source_checksum").value != sources.checksum():
        return "its C sources have changed since they were compiled; install precision_kit again"
    if not library.has_avx2():
        return "it needs a CPU with AVX2"
    for pointer, name in ("start_team", "GOMP_parallel"), ("thread_number", "omp_get_thread_num"):
        if (address := openmp_function(name)) is None:
            return "it shares torch's OpenMP threads, and this build of torch has none"
        ctypes.c_void_p.in_dll(library, pointer).value = address
    return library


def why_unavailable(device: torch.device) -> str | None:
    """Why the C kernels cannot run on `device`, or None if they can."""
    if device.type != "cpu":
        return "it runs only on a CPU"
    return loaded if isinstance(loaded := _load(), str) else None


def may_bypass_torch(device: torch.device) -> bool:
    """Whether a kernel that is no registered op may run now. No compiler or dispatch mode would see it."""
    return not torch.compiler.is_compiling() and not ops_are_intercepted() and not why_unavailable(device)


def supported_instruction_sets() -> list[str]:
    """Those that this CPU has and that the compiler knew, the fastest first."""
    library = _load()
    built = [name for name in INSTRUCTION_SETS if hasattr(library, f"{name}_matmul")]
    return [name for name in built if getattr(library, f"has_{name}")()]


@functools.cache
def instruction_set() -> str:
    """The one whose kernels run: the fastest that is supported, up to the one that the environment names."""
    limit = (os.environ.get(_VARIABLE) or INSTRUCTION_SETS[0]).strip().lower().replace("-", "_")
    if limit not in INSTRUCTION_SETS:
        names = ", ".join(map(repr, INSTRUCTION_SETS))
        raise ValueError(f"{_VARIABLE} is {os.environ[_VARIABLE]!r}: unset it, or use one of {names}.")
    allowed = INSTRUCTION_SETS[INSTRUCTION_SETS.index(limit) :]
    return next(name for name in supported_instruction_sets() if name in allowed)


@functools.cache
def _address_of(instructions: str, kernel: str) -> int:
    if instructions == "amx" and kernel != "matmul":  # Its tiles can only multiply.
        instructions = "avx512_vnni"
    return ctypes.cast(getattr(_load(), f"{instructions}_{kernel}"), ctypes.c_void_p).value or 0


def assemble(launches: Iterable[Launch], workspace: int = 0) -> bytes:
    """The program that makes `launches` in turn, with `workspace` bytes that last for one run."""
    words = [workspace]
    for kernel, arguments in launches:
        words += _address_of(instruction_set(), kernel), len(arguments)
        for pair in arguments:
            words += pair
    return struct.pack(f"{len(words) + 1}q", *words, 0)


def run(program: bytes, addresses: bytes | None = None) -> None:
    """Run a program on as many of torch's threads as its own ops use. `addresses` are those of its slots."""
    if _load().run(program, addresses, torch.get_num_threads()):  # type: ignore[union-attr]
        raise torch.OutOfMemoryError("The int8 kernels ran out of CPU memory: use a smaller batch.")
