"""Checks of numeric arguments."""

import math
import numbers
from collections.abc import Callable


def check_number(name: str, value: object, accepts: Callable[[float], bool], wanted: str) -> float:
    """Return `value` as a float. `wanted` puts `accepts` in words, to follow "must be"."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {wanted}, got {value!r} ({type(value).__name__}).")
    number = float(value)
    if math.isnan(number) or not accepts(number):
        raise ValueError(f"{name} must be {wanted}, got {value!r}.")
    return number
