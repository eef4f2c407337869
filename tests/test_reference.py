"""The reference lists every public name, their docstrings are complete, and their examples run."""

import ast
import builtins
import doctest
import inspect
import pkgutil
import re
import textwrap

import pytest
import torch

pytest.importorskip("lightning")

import precision_kit as pk
from precision_kit.amp.options import UsageError
from precision_kit.int8.interface import Int8Layer
from precision_kit.integrations import accelerate, lightning, transformers
from tests.compat.isolation import stand_ins_removed_afterwards
from tests.helpers import ROOT

LISTED = [
    name
    for page in sorted((ROOT / "docs" / "reference").glob("*.md"))
    for name in re.findall(r"^::: (\S+)", page.read_text(), re.MULTILINE)
]
MAIN_NAMES = """
    AmpOptimizer LossScaler trace_nonfinite clip_grad_norm_ mark_experts convert_to_int8 Int8Config Int8Linear
    convert_int8_model_to_inference_mode save_int8 int8_error_report save_checkpoint load_checkpoint
    CheckpointManager freeze_batch_norm_2d capture_features MetricLogger amp.initialize compat.install
"""
NO_RESULT = (inspect.Signature.empty, None, "None")


def section(documented, *titles):
    """The text under these headings of a Google-style docstring."""
    pattern = rf"^(?:{'|'.join(titles)}):\n((?:    .*\n?)+)"
    return "".join(re.findall(pattern, inspect.cleandoc(documented.__doc__ or ""), re.MULTILINE))


def entries(documented, *titles):
    heads = re.findall(r"^    ([\w*][\w*, ]*): \S", section(documented, *titles), re.MULTILINE)
    return {name.strip("* ") for head in heads for name in head.split(",")}


def raised_by(function):
    """The errors that the function's own body raises. Any function may raise a TypeError."""
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
    calls = [node.exc for node in nodes if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call)]
    names = {**vars(builtins), **vars(pk), "UsageError": UsageError}
    return {names.get(ast.unparse(call.func), TypeError) for call in calls} - {TypeError}


def gaps(documented, function):
    """What the docstring of `documented` fails to say of `function`, which is itself or its constructor."""
    signature, found = inspect.signature(function), []
    taken = {name for name in signature.parameters if name != "self" and not name.startswith("_")}
    described = entries(documented, "Args") or entries(documented, "Attributes")
    found += [f"{name} is not described" for name in sorted(taken - described)]
    found += [f"{name} is no parameter" for name in sorted(entries(documented, "Args") - taken)]
    result = signature.return_annotation
    if result not in NO_RESULT and "Iterator[None]" not in str(result):
        found += [] if section(documented, "Returns", "Yields") else ["the result is not described"]
    if not function.__code__.co_filename.startswith("<"):  # A dataclass's constructor has no source.
        errors = tuple(
            getattr(builtins, name, None) or getattr(pk, name) for name in entries(documented, "Raises")
        )
        found += [f"{e.__name__} is not described" for e in raised_by(function) if not issubclass(e, errors)]
    return found


def public_members(cls):
    """Our methods and properties. One that overrides another library's may rely on that one's docstring."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("precision_kit.")]
    theirs = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    # What the kinds of int8 layer offer to the rest of the package is not in the manual.
    internal = set(dir(Int8Layer)) - {"prepare_for_eval"} if issubclass(cls, Int8Layer) else set()
    for base in ours:
        for name, member in ((n, m) for n, m in vars(base).items() if n not in internal):
            is_code = inspect.isfunction(member) or isinstance(member, property)
            if is_code and not name.startswith("_") and (member.__doc__ or name not in theirs):
                yield name, member


def test_each_public_name_is_listed_once():
    modules = (pk, pk.amp, pk.compat, accelerate, lightning, transformers)
    public = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    assert sorted(LISTED) == sorted([*public, "precision_kit.FrozenBatchNorm2d"])


@pytest.mark.parametrize("name", LISTED)
def test_a_docstring_says_what_is_taken_returned_and_raised(name):
    public = pkgutil.resolve_name(name)
    assert public.__doc__
    function = vars(public).get("__init__") if inspect.isclass(public) else public
    found = {name: gaps(public, function) if function else []}
    if inspect.isclass(public) and ".integrations." not in name:  # Their methods are the frameworks' hooks.
        for attribute, member in public_members(public):
            found[attribute] = [] if member.__doc__ else ["there is no docstring"]
            found[attribute] += gaps(member, member) if inspect.isfunction(member) else []
    assert not {where: what for where, what in found.items() if what}


def test_the_check_finds_each_kind_of_gap():
    def scale(loss, factor) -> float:
        """Scale a loss.

        Args:
            loss: The loss.
                factor: This only continues the line above.
            amount: A name that has changed.
        """
        raise ValueError(loss, factor)

    assert gaps(scale, scale) == [
        "factor is not described",
        "amount is no parameter",
        "the result is not described",
        "ValueError is not described",
    ]


@pytest.mark.parametrize("name", LISTED)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public, report = pkgutil.resolve_name(name), []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    names = {"torch": torch, "nn": torch.nn, "pk": pk, public.__name__: public}
    with stand_ins_removed_afterwards():  # It also undoes `amp.initialize`.
        for examples in doctest.DocTestFinder().find(public, name, inspect.getmodule(public), names):
            runner.run(examples, out=report.append)
    assert not runner.failures, "".join(report)
    assert runner.tries or name.removeprefix("precision_kit.") not in MAIN_NAMES.split()
