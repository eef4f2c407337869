"""Pieces of error messages."""

from collections.abc import Iterable


def format_names(names: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` names for a message, as in "a, b and 7 more"."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
