"""Which backend runs the int8 ops."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from precision_kit._torch_private import is_exporting
from precision_kit._warnings import FallbackWarning, warn_caller
from precision_kit.kernels import onednn, tiles
from precision_kit.kernels.cublas import CublasBackend
from precision_kit.kernels.native import library
from precision_kit.kernels.native.backend import NativeBackend
from precision_kit.kernels.protocol import Backend
from precision_kit.kernels.reference import ReferenceBackend
from precision_kit.kernels.tuning import failure_of

_VARIABLE = "PRECISION_KIT_BACKEND"


@dataclasses.dataclass(eq=False)
class _Block:
    name: str
    thread: int


_open_blocks: list[_Block] = []


def _checked(name: str, source: str) -> str:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"{source} is {name!r}: use one of {', '.join(map(repr, ('auto', *BACKENDS)))}.")
    return name


@contextlib.contextmanager
def int8_backend(name: str) -> Iterator[None]:
    """Choose, for a block, the *backend*: the set of kernels on which int8 layers run.

    The choice also holds for the backward pass of what runs here, whenever that comes, and for threads with
    no block of their own, such as autograd's. Outside any block, the environment variable
    PRECISION_KIT_BACKEND decides, and its default is "auto". If the backend cannot run on a layer's device,
    that layer raises a RuntimeError.

    Args:
        name: "triton", "cublas", "native", "onednn" or "reference", or "auto" for each device's fastest.

    Raises:
        ValueError: If no backend has that name.

    Example:
        >>> with pk.int8_backend("reference"):
        ...     pk.int8_backend_for("cpu")
        'reference'
    """
    block = _Block(_checked(name, "The int8 backend"), threading.get_ident())
    _open_blocks.append(block)
    try:
        yield
    finally:
        _open_blocks.remove(block)


def chosen_backend() -> str | None:
    """The name given to the `int8_backend` block in force, if there is one."""
    if not _open_blocks:
        return None
    if torch.compiler.is_compiling():
        return None if is_exporting() else _open_blocks[-1].name  # An exported program chooses when it runs.
    blocks, thread = _open_blocks[::-1], threading.get_ident()
    for block in blocks:
        if block.thread == thread:
            return block.name
    return blocks[0].name if blocks else None


def requested_backend() -> str:
    """The name that is in force now, from a block or from the environment. It may be "auto"."""
    return chosen_backend() or _checked(os.environ.get(_VARIABLE) or "auto", _VARIABLE)


def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def _why_no_triton(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return "it needs a CUDA GPU"
    try:
        from precision_kit.kernels.triton import launcher
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if launcher.INTERPRETED:
        return None
    if device.type == "cpu":
        return (
            None if launcher.compiling_only() else "set TRITON_INTERPRET=1 before Python starts, or use a GPU"
        )
    if torch.version.hip or _capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or more"
    failure = failure_of(launcher.start_driver)
    return failure and f"Triton cannot start; it needs a C compiler and Python's headers ({failure})"


def _why_no_cublas(device: torch.device) -> str | None:
    if device.type == "cpu" or (device.type == "cuda" and _capability(device) >= (7, 0)):
        return None
    return "it needs a CUDA GPU of compute capability 7.0 or more"


def _triton(auto: bool) -> Backend:
    from precision_kit.kernels.triton.backend import TritonBackend

    return TritonBackend(auto)


class _Entry(NamedTuple):
    create: Callable[[bool], Backend]  # Takes whether "auto" chose it.
    why_unavailable: Callable[[torch.device], str | None]


BACKENDS = {
    "triton": _Entry(_triton, _why_no_triton),
    "cublas": _Entry(lambda auto: CublasBackend(), _why_no_cublas),
    "native": _Entry(lambda auto: NativeBackend(), library.why_unavailable),
    "onednn": _Entry(onednn.OnednnBackend, onednn.why_unavailable),
    "reference": _Entry(lambda auto: ReferenceBackend(), lambda device: None),
}


def why_unavailable(name: str, device: torch.device) -> str | None:
    """Why the backend `name` cannot run on `device`, or None if it can."""
    return None if name == "auto" else BACKENDS[name].why_unavailable(device)


def _fastest(device: torch.device) -> str:
    if library.why_unavailable(device) is None:
        return "native"
    if device.type != "cuda":
        return "onednn" if device.type == "cpu" and onednn.is_fast() else "reference"
    reason = why_unavailable("triton", device)
    if reason is None:
        return "triton"
    if not torch.version.hip and _capability(device) >= (8, 0):
        message = f"int8 layers on {device} will use the slower 'cublas' backend: {reason}."
        warn_caller(message, FallbackWarning)
    return "reference" if why_unavailable("cublas", device) else "cublas"


@functools.cache
def _warn_if_int8_is_slow(device: torch.device) -> None:
    major, minor = _capability(device)
    # int8 tensor cores came with sm_75. After sm_100, the 10.x cards keep only the old `mma.sync` for int8.
    if (major, minor) < (7, 5) or (major == 10 and minor > 0):
        cause = "has no fast int8 tensor cores"
    elif major == 10 and tiles.triton_version() < tiles.TRITON_FOR_SM_100:
        cause = (
            "has no fast int8 instructions in Triton before 3.8, which comes with torch 2.14, and Triton is "
            f"{tiles.triton_release() or 'missing'} here"
        )
    else:
        return
    if not torch.version.hip:
        warn_caller(
            f"{device} (sm_{major}{minor}) {cause}. int8 layers save memory there, but expect them to be "
            "slower than 16-bit ones: `precision-kit bench` measures both.",
            FallbackWarning,
        )


@functools.cache
def _instance(name: str, auto: bool) -> Backend:
    return BACKENDS[name].create(auto)


def _resolve(requested: str, device: torch.device) -> Backend:
    if reason := why_unavailable(_checked(requested, "The int8 backend"), device):
        raise RuntimeError(f"The int8 backend {requested!r} cannot run on {device}: {reason}.")
    if device.type == "cuda" and requested != "reference":
        _warn_if_int8_is_slow(device)
    return _instance(_fastest(device) if requested == "auto" else requested, requested == "auto")


_resolve_once = functools.cache(_resolve)


def backend_for(device: torch.device, name: str | None = None) -> Backend:
    """The backend that `name` stands for on `device`. By default `name` is the one in force."""
    # What a CPU can run changes with torch's settings, and while `compile_only` replaces Triton's driver.
    return (_resolve if device.type == "cpu" else _resolve_once)(name or requested_backend(), device)


def int8_backend_for(device: torch.device | str) -> str:
    """Find out which backend int8 layers would run on now.

    Args:
        device: The device that the layers are on.

    Returns:
        "triton", "cublas", "native", "onednn" or "reference".

    Raises:
        RuntimeError: If the backend that was asked for cannot run on `device`.
    """
    return backend_for(torch.device(device)).name
