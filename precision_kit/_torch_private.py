"""Uses of private torch names, for jobs that torch has no public way to do.

Each has a test in tests/test_torch_private.py that fails if torch drops the name or changes its meaning.
"""

from collections.abc import Callable

import torch


def inside_func_transform() -> bool:
    """Whether `vmap`, `grad` or another transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: run `callback` when this backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
