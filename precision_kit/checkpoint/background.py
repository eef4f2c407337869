"""The one save that a process may have in flight, and the copy of the state that it writes."""

import copy
import io
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from precision_kit._files.values import view_key
from precision_kit.checkpoint.encoding import KeyPath, map_leaves

_writer: threading.Thread | None = None


def start(write: Callable[[], None]) -> None:
    """Run `write` on a thread that the process waits for before it exits."""
    global _writer
    thread = threading.Thread(target=write, name="precision_kit checkpoint writer", daemon=False)
    thread.start()
    _writer = thread


def join() -> None:
    """Wait until no save is in flight."""
    if _writer is not None:
        _writer.join()


def _host_copy(tensor: Tensor) -> Tensor:
    if type(tensor) is Tensor:
        return tensor if tensor.is_meta else tensor.to("cpu", copy=True)
    buffer = io.BytesIO()  # A subclass, such as a quantized moment, need not know how to clone itself.
    torch.save(tensor, buffer)
    buffer.seek(0)
    return torch.load(buffer, "cpu", weights_only=False)


def copy_to_host(state: Any) -> Any:
    """Return a copy that shares nothing with `state`, with tensors on the CPU. Tied tensors stay tied."""
    copies: dict[Hashable, Tensor] = {}

    def duplicate(value: Any, _: KeyPath) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        if (key := view_key(value)) not in copies:
            copies[key] = _host_copy(value)
        return copies[key]

    return map_leaves(state, duplicate)
