import importlib
import sys

import pytest


@pytest.mark.parametrize("name", ["accelerate", "lightning", "transformers"])
def test_a_missing_framework_names_its_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"precision_kit.integrations.{name}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install 'precision_kit\[{name}\]'"):
        importlib.import_module(f"precision_kit.integrations.{name}")
