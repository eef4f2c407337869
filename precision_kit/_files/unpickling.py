"""Which pickled types load from a file that is not trusted."""

import argparse
import contextlib
import os
import pathlib
import pickle
import threading
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from precision_kit._files.errors import FileError

# A path of another operating system cannot be made here, so it comes back as a pure path.
_PATHS: dict[str, type] = {
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
    "PosixPath": pathlib.PurePosixPath if os.name == "nt" else pathlib.PosixPath,
    "WindowsPath": pathlib.WindowsPath if os.name == "nt" else pathlib.PureWindowsPath,
}
_PATH_MODULES = ("pathlib", "pathlib._local")

_lock = threading.RLock()  # torch has one list of allowed types for all threads.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class UnsafePickleError(FileError):
    """The file holds `what`, which only an unrestricted unpickler could load."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"it holds {what}, and loading that can run code. If you trust where the file came from, pass "
            "trusted=True."
        )
        self.what = what


def _numpy_dtype(code: str, *_: object) -> np.dtype:
    dtype = np.dtype(code)
    if dtype.kind not in "biufcSUMm":
        raise UnsafePickleError(f"numpy.dtype({code!r})")
    return dtype


def _numpy_array(*_: object) -> np.ndarray:
    return np.empty(0)  # The pickle fills it next.


def harmless_types() -> list[Any]:
    """What real checkpoints hold besides tensors, under the names that pickles use.

    NumPy's own constructors can make an array of pointers out of bytes, so narrower ones answer to their
    names. The array class must be listed for its instances to be filled, but no pickle can spell its name.
    """
    scalar = np.float32(0).__reduce__()[0]
    return [
        *(argparse.Namespace, types.SimpleNamespace, torch.torch_version.TorchVersion, bytes, range, slice),
        *((path, f"{module}.{name}") for name, path in _PATHS.items() for module in _PATH_MODULES),
        *{type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"},
        (np.ndarray, "\n\n"),
        (_numpy_array, "numpy.ndarray"),
        (_numpy_dtype, "numpy.dtype"),
        *((_numpy_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
        *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    ]


@contextlib.contextmanager
def allowing(allowed: Sequence[Any]) -> Iterator[None]:
    """Let `torch.load(weights_only=True)` build these types too, for one thread's block at a time."""
    with _lock:
        already = torch.serialization.get_safe_globals()  # torch would withdraw these too on leaving.
        with torch.serialization.safe_globals([entry for entry in allowed if entry not in already]):
            yield


def user_allowed_types() -> list[Any]:
    """What `torch.serialization.add_safe_globals` lists, without the additions of a load in progress."""
    with _lock:
        return torch.serialization.get_safe_globals()


class _TrustingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in _PATH_MODULES and name in _PATHS:
            return _PATHS[name]
        return super().find_class(module, name)


# The `pickle_module` of `torch.load` for a trusted file.
TRUSTING_PICKLE = types.SimpleNamespace(__name__="pickle", Unpickler=_TrustingUnpickler, load=pickle.load)
