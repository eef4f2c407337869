"""apex's private module of this name. Scripts that use `DataParallel` at O2 call its `applier`."""

from collections.abc import Callable
from typing import Any

from precision_kit.amp.model import apply_to_batch_objects
from precision_kit.samples import apply_to_sample


def applier(value: Any, fn: Callable[[Any], Any]) -> Any:
    """Return `value` with `fn` applied to each tensor in it, and to each object that has a method `to`."""
    return apply_to_batch_objects(fn, apply_to_sample(fn, value))
