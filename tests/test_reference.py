"""The reference lists every public name, and the examples in their docstrings run."""

import doctest
import inspect
import pkgutil
import re

import pytest
import torch

import precision_kit as pk
from precision_kit.integrations import accelerate, lightning, transformers
from tests.helpers import ROOT

LISTED = [
    name
    for page in sorted((ROOT / "docs" / "reference").glob("*.md"))
    for name in re.findall(r"^::: (\S+)", page.read_text(), re.MULTILINE)
]


def test_each_public_name_is_listed_once():
    modules = (pk, pk.amp, pk.compat, accelerate, lightning, transformers)
    public = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    assert sorted(LISTED) == sorted([*public, "precision_kit.FrozenBatchNorm2d"])


@pytest.mark.parametrize("name", LISTED)
def test_a_public_name_has_a_docstring_whose_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public, report = pkgutil.resolve_name(name), []
    assert public.__doc__
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    names = {"torch": torch, "pk": pk}
    for examples in doctest.DocTestFinder().find(public, name, inspect.getmodule(public), names):
        runner.run(examples, out=report.append)
    assert not runner.failures, "".join(report)
