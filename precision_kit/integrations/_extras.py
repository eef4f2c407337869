"""The error for a framework that is not installed."""

import importlib.util


def require_extra(extra: str, *packages: str) -> None:
    """Raise an ImportError that names `extra`, unless it and the other `packages` can be imported."""
    for package in (extra, *packages):
        if importlib.util.find_spec(package) is None:
            raise ImportError(
                f"precision_kit.integrations.{extra} needs {package}, which is not installed: "
                f"run pip install 'precision_kit[{extra}]'.",
                name=package,
            )
