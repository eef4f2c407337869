"""Uses of private torch names, for jobs that torch has no public way to do.

Each has a test in tests/test_torch_private.py that fails if torch drops the name or changes its meaning.
"""

from collections.abc import Callable
from typing import BinaryIO

import torch


def inside_func_transform() -> bool:
    """Whether `vmap`, `grad` or another transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: run `callback` when this backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def archive_offsets(file: BinaryIO) -> dict[str, int]:
    """Where torch's reader finds each record of a `torch.save` archive. Raises RuntimeError if damaged."""
    file.seek(0)
    reader = torch._C.PyTorchFileReader(file)
    return {name: reader.get_record_offset(name) for name in reader.get_all_records()}  # type: ignore[attr-defined]
