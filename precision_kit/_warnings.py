"""The package's warning categories, and the one function that raises its warnings."""

import sys
import warnings


class PrecisionKitWarning(UserWarning):
    """The category of every warning that precision_kit gives, for use in a warnings filter.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", pk.PrecisionKitWarning)
        ...     pk.convert_to_int8(nn.ReLU())
        Traceback (most recent call last):
        precision_kit._warnings.PrecisionKitWarning: convert_to_int8 converted nothing: ...
    """


class FallbackWarning(PrecisionKitWarning, RuntimeWarning):
    """A fast kernel cannot be used on this machine, so a slower one gives the same result."""


def warn_caller(message: str, category: type[PrecisionKitWarning] = PrecisionKitWarning) -> None:
    """Warn at the user's own line, however many frames of ours and torch's lie between."""
    frame, level = sys._getframe(), 1
    ours = ("precision_kit", "torch", "contextlib")
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ours:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
