"""Telling the caller what is wrong: checks of numeric arguments, and warnings."""

import math
import numbers
import sys
import warnings
from collections.abc import Callable


def check_number(name: str, value: object, accepts: Callable[[float], bool], wanted: str) -> float:
    """Return `value` as a float. `wanted` puts `accepts` in words, to follow "must be"."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {wanted}, got {value!r} ({type(value).__name__}).")
    number = float(value)
    if math.isnan(number) or not accepts(number):
        raise ValueError(f"{name} must be {wanted}, got {value!r}.")
    return number


def warn_caller(message: str) -> None:
    """Warn at the user's own line, however many frames of ours and torch's lie between."""
    frame, level = sys._getframe(), 1
    ours = ("precision_kit", "torch", "contextlib")
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ours:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
