"""Uses of private Triton names. Each has a test in tests/kernels/test_triton_private.py."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import triton
from triton.runtime import JITFunction

from precision_kit.kernels.tiles import triton_version

# The releases whose launchers are known to take the arguments of `direct_launch`.
DIRECT_LAUNCH_VERSIONS = ((3, 5), (3, 6), (3, 7), (3, 8))
STREAM_POSITION = 3


def can_launch_directly() -> bool:
    """Whether `direct_launch` is known to work with the installed Triton."""
    return triton_version() in DIRECT_LAUNCH_VERSIONS


def direct_launch(compiled: Any, programs: int) -> tuple[Callable[..., None], list[Any]]:
    """The launcher of a compiled kernel, and the arguments that it takes before the kernel's own.

    The caller puts a raw stream at `STREAM_POSITION`, and keeps `compiled` alive. An address may stand for
    a tensor. Triton's launch hooks, which its profiler uses, are not called.
    """
    return compiled.run, [programs, 1, 1, None, compiled.function, compiled.packed_metadata, None, None, None]


def compile_for(kernel: Any, arguments: Sequence[object], options: Mapping[str, object]) -> None:
    """Compile `kernel` as a launch with these arguments would, and do not run it."""
    kernel.run(*arguments, grid=(1,), warmup=True, **options)


def constant_of(compiled: Any, name: str) -> Any:
    """The value with which a kernel's `constexpr` argument was compiled. None if it has no such argument."""
    names = compiled.src.fn.arg_names
    return compiled.src.constants[names.index(name),] if name in names else None


@contextlib.contextmanager
def intercept_launches(driver: object, on_launch: Callable[[Any], object]) -> Iterator[None]:
    """Replace Triton's driver in this process. A launch only compiles, and returns `on_launch(compiled)`."""
    run = JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, **options: Any) -> object:
        return on_launch(run(kernel, *arguments, **{**options, "warmup": True}))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield
