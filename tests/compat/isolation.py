"""Lets a test call `install()` in the process that all tests share."""

import contextlib
import sys

import pytest

from precision_kit import amp


@contextlib.contextmanager
def stand_ins_removed_afterwards():
    """The real bitsandbytes, which other tests may have imported, is hidden so that it gains nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "meta_path", list(sys.meta_path))
        for name in ("bitsandbytes", "bitsandbytes.nn"):
            patch.setitem(sys.modules, name, None)
        yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "apex"]:
        del sys.modules[name]
    vars(amp).pop("scaler", None)
    amp._amp_state.__init__()
