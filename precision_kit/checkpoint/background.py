"""The one save that a process may have in flight, and the copy of the state that it writes."""

import copy
import io
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from precision_kit._files.values import is_dense, view_key
from precision_kit.checkpoint.encoding import find_tensors, map_leaves

_ALIGNMENT = 64

_writer: threading.Thread | None = None


def start_writer(write: Callable[[], None]) -> None:
    """Run `write` on a thread that the process waits for before it exits."""
    global _writer
    thread = threading.Thread(target=write, name="precision_kit checkpoint writer", daemon=False)
    thread.start()
    _writer = thread


def join_writer() -> None:
    """Wait until no save is in flight."""
    if _writer is not None:
        _writer.join()


def _fits_buffer(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.numel() > 0


def _padded_bytes(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _copy_of_other(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if type(value) is Tensor:
        return value if value.is_meta else value.to("cpu", copy=True)
    stream = io.BytesIO()  # A subclass, such as a quantized moment, need not know how to clone itself.
    torch.save(value, stream)
    stream.seek(0)
    return torch.load(stream, "cpu", weights_only=False)


class HostBuffer:
    """Memory for the copy of a state. It is used again, since new pages cost more than the copy."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return HostBuffer, ()

    def copy(self, state: Any) -> Any:
        """Return a copy that shares nothing with `state`, with tensors on the CPU. Tied tensors stay tied.

        The next call overwrites it.
        """
        tensors = {view_key(tensor): tensor for tensor in find_tensors(state).values()}
        size = sum(map(_padded_bytes, filter(_fits_buffer, tensors.values())))
        if size > len(self._bytes):
            self._bytes = np.empty(size, np.uint8)  # NumPy asks for huge pages, which torch does not.
        copies, start = {}, 0
        for key, tensor in tensors.items():
            if _fits_buffer(tensor):
                # Each gets a storage of its own, or torch.save would write the whole buffer as one.
                flat = torch.from_numpy(self._bytes[start : start + tensor.nbytes]).view(tensor.dtype)
                strides = torch.empty_like(tensor, device="meta").stride()
                copies[key] = flat.as_strided(tensor.shape, strides).copy_(tensor)
                start += _padded_bytes(tensor)
            else:
                copies[key] = _copy_of_other(tensor)
        return map_leaves(
            state,
            lambda value, _: copies[view_key(value)] if isinstance(value, Tensor) else _copy_of_other(value),
        )
