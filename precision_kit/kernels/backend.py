"""Which implementation of the int8 ops runs."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

from precision_kit._warnings import FallbackWarning, warn_caller
from precision_kit.kernels import cublas, reference
from precision_kit.kernels.tuning import failure_of

BACKENDS = ("auto", "triton", "cublas", "reference")
_VARIABLE = "PRECISION_KIT_BACKEND"


@dataclasses.dataclass(eq=False)
class _Block:
    name: str
    thread: int


_open_blocks: list[_Block] = []


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} is {name!r}: use one of {', '.join(map(repr, BACKENDS))}.")
    return name


@contextlib.contextmanager
def int8_backend(name: str) -> Iterator[None]:
    """Run int8 layers on the backend `name`: "auto", "triton", "cublas" or "reference".

    The choice also holds for the backward pass of what runs here, whenever that comes, and for
    threads with no block of their own, such as autograd's. Outside any block the environment
    variable PRECISION_KIT_BACKEND decides, and its default is "auto". A backend that cannot run
    on a layer's device raises a RuntimeError there.
    """
    block = _Block(_checked(name, "The int8 backend"), threading.get_ident())
    _open_blocks.append(block)
    try:
        yield
    finally:
        _open_blocks.remove(block)


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which in torch 2.9 to 2.11 is true under any `torch.compile` too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def chosen_backend() -> str | None:
    """The name given to the `int8_backend` block in force, if there is one."""
    if not _open_blocks or is_exporting():  # An exported program chooses when it runs.
        return None
    if torch.compiler.is_compiling():
        return _open_blocks[-1].name
    blocks, thread = _open_blocks.copy(), threading.get_ident()
    blocks = [block for block in blocks if block.thread == thread] or blocks
    return blocks[-1].name if blocks else None


def _requested() -> str:
    return chosen_backend() or _checked(os.environ.get(_VARIABLE) or "auto", _VARIABLE)


def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def _triton_obstacle(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return "it needs a CUDA GPU"
    try:
        from precision_kit.kernels.gpu import dispatch
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if dispatch.INTERPRETED:
        return None
    if device.type == "cpu":
        return (
            None if dispatch.compiling_only() else "set TRITON_INTERPRET=1 before Python starts, or use a GPU"
        )
    if torch.version.hip or _capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or more"
    failure = failure_of(dispatch.start_driver)
    return failure and f"Triton cannot start; it needs a C compiler and Python's headers ({failure})"


def _cublas_obstacle(device: torch.device) -> str | None:
    if device.type == "cpu" or (device.type == "cuda" and _capability(device) >= (7, 0)):
        return None
    return "it needs a CUDA GPU of compute capability 7.0 or more"


def obstacle(name: str, device: torch.device) -> str | None:
    """Why the backend `name` cannot run on `device`, or None if it can."""
    if name == "triton":
        return _triton_obstacle(device)
    return _cublas_obstacle(device) if name == "cublas" else None


@functools.cache
def _triton(auto: bool) -> Any:
    from precision_kit.kernels.gpu.dispatch import TritonBackend

    return TritonBackend(auto)


def _best(device: torch.device) -> str:
    if device.type != "cuda":
        return "reference"
    reason = obstacle("triton", device)
    if reason is None:
        return "triton"
    if not torch.version.hip and _capability(device) >= (8, 0):
        message = f"int8 layers on {device} will use the slower 'cublas' backend: {reason}."
        warn_caller(message, FallbackWarning)
    return "reference" if obstacle("cublas", device) else "cublas"


_resolved: dict[tuple[str, torch.device], tuple[str, Any]] = {}


def _resolve(requested: str, device: torch.device) -> tuple[str, Any]:
    if found := _resolved.get((requested, device)):
        return found
    if reason := obstacle(_checked(requested, "The int8 backend"), device):
        raise RuntimeError(f"The int8 backend {requested!r} cannot run on {device}: {reason}.")
    name = _best(device) if requested == "auto" else requested
    found = (
        name,
        _triton(requested == "auto") if name == "triton" else cublas if name == "cublas" else reference,
    )
    if name != "triton" or device.type == "cuda":  # On a CPU, Triton's stand-in for a GPU comes and goes.
        _resolved[requested, device] = found
    return found


def int8_backend_for(device: torch.device | str) -> str:
    """The backend that would run now on `device`: "triton", "cublas" or "reference".

    Raises a RuntimeError if the one that was asked for cannot run there.
    """
    return _resolve(_requested(), torch.device(device))[0]


def implementation(name: str | None, device: torch.device) -> Any:
    """What has the ops as its attributes, for the backend `name` or else the one in force."""
    return _resolve(name or _requested(), device)[1]
