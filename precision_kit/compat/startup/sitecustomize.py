"""Python imports this at start-up. It imports neither torch nor precision_kit: the first old import does."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    if sys.version_info >= (3, 10):  # noqa: UP036 (A child may be any Python on the machine.)
        spec = importlib.util.spec_from_file_location("finder", os.path.join(here, os.pardir, "finder.py"))
        if spec is not None and spec.loader is not None:
            finder = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(finder)
            finder.install()
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")  # The one that this file displaced.
    if hidden is not None and hidden.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
