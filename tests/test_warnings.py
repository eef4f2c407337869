"""Every warning of the package has one category, and points at the user's line."""

import pytest
import torch

from precision_kit import PrecisionKitWarning, convert_to_int8
from tests.helpers import ROOT


def test_a_warning_has_our_category_and_names_the_callers_file():
    with pytest.warns(PrecisionKitWarning, match="converted nothing") as caught:
        convert_to_int8(torch.nn.Sequential(torch.nn.ReLU()))
    assert [warning.filename for warning in caught] == [__file__]


def test_only_one_module_raises_warnings():
    paths = (ROOT / "precision_kit").rglob("*.py")
    assert [path.name for path in paths if "warnings.warn(" in path.read_text()] == ["_warnings.py"]
