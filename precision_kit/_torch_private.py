"""Uses of private torch names, for jobs that torch has no public way to do.

Each has a test in tests/test_torch_private.py that fails if torch drops the name or changes its meaning.
"""

from collections.abc import Callable
from typing import Any, BinaryIO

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


def default_store() -> "torch.distributed.Store":
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def process_group_timeout() -> float:
    """The seconds for which a collective of the default process group may wait."""
    group: Any = torch.distributed.group.WORLD
    options = getattr(group._get_backend(group._device_types[0]), "options", None)  # MPI has none.
    return (options._timeout if options else default_store().timeout).total_seconds()  # type: ignore[attr-defined]


def make_next_iterator_without_draws(loader: Any) -> None:
    """Have a `DataLoader` leave torch's global generator as it was when it next makes an iterator."""

    def once() -> Any:
        del loader._get_iterator
        with torch.random.fork_rng(devices=[]):
            return loader._get_iterator()

    loader._get_iterator = once
