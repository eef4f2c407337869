"""Imports point down and form no circle, importing the package has no side effects, and it stands alone."""

import ast
import configparser
import graphlib
import re

import pytest

from tests.helpers import ROOT, run_python

LEVELS = {
    **dict.fromkeys(["cli", "compat", "integrations"], 4),
    **dict.fromkeys(["amp", "checkpoint"], 3),
    **dict.fromkeys(["optim", "int8", "vision"], 2),
    **dict.fromkeys(["clipping", "kernels"], 1),
    **dict.fromkeys(["samples", "distributed", "rng", "meters"], 0),
}
# `precision-kit run` installs the stand-ins, and the norm has a C kernel.
SIDEWAYS = {("cli", "compat"), ("clipping", "kernels")}


def level(name):
    return -1 if name.startswith("_") else LEVELS[name]


def imported_parts(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "use absolute imports"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, _, rest in (name.partition(".") for name in names):
            if package == "precision_kit":
                yield rest.partition(".")[0]


def violations(part, source):
    def allowed(other):
        if other not in LEVELS and not other.startswith("_"):  # The top-level package, above everything.
            return level(part) == 4
        leaves = level(other) == level(part) <= 0
        return other == part or level(other) < level(part) or leaves or (part, other) in SIDEWAYS

    return [other for other in imported_parts(source) if not allowed(other)]


@pytest.mark.slow
def test_imports_point_down():
    package, found = ROOT / "precision_kit", {}
    for path in package.rglob("*.py"):
        part = path.relative_to(package).parts[0].removesuffix(".py")
        if part not in ("__init__", "__main__") and (wrong := violations(part, path.read_text())):
            found[path.relative_to(package)] = wrong
    assert not found


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ("optim", "from precision_kit.int8.linear import Int8Linear"),
        ("int8", "def f():\n    from precision_kit import optim"),
        ("kernels", "import precision_kit"),
        ("samples", "import precision_kit.clipping"),
    ],
)
def test_the_rule_catches_a_wrong_import(part, source):
    assert violations(part, source)


def imported_files(source, modules):
    """The modules that `source` imports anywhere: in a function, or only for type checkers, too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def find_circle(sources):
    graph = {name: set(imported_files(source, sources)) & sources.keys() for name, source in sources.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def package_sources():
    paths = (ROOT / "precision_kit").rglob("*.py")
    return {
        ".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): p.read_text()
        for p in paths
    }


@pytest.mark.slow
def test_no_files_import_each_other_in_a_circle():
    assert find_circle(package_sources()) is None


def test_the_rule_catches_a_circle():
    sources = {"p": "", "p.a": "from p import b", "p.b": "import p.c", "p.c": "def f():\n from p.a import x"}
    assert set(find_circle(sources)) == {"p.a", "p.b", "p.c"} and find_circle(sources | {"p.c": ""}) is None


@pytest.mark.slow
def test_other_packages_reach_int8_through_its_interface():
    sources, package = package_sources(), "precision_kit.int8"
    used = {
        other
        for name, source in sources.items()
        if not name.startswith(package)
        for other in imported_files(source, sources)
        if other.startswith(package)
    }
    assert used == {package, f"{package}.interface"}


@pytest.mark.slow
def test_importing_loads_no_extra_starts_no_cuda_and_patches_nothing():
    run_python(
        "-c",
        """
import sys, torch
watched = [torch, torch.Tensor, torch.nn, torch.nn.functional, torch.nn.Module, torch.optim.Optimizer]
before, finders = [dict(vars(item)) for item in watched], list(sys.meta_path)
import precision_kit
extras = {"triton", "timm", "torchvision", "bitsandbytes", "torchao", "transformers", "matplotlib", "apex"}
assert not extras & set(sys.modules), extras & set(sys.modules)
assert not torch.cuda.is_initialized()
assert sys.meta_path == finders
for item, old in zip(watched, before):
    assert all(vars(item)[name] is value for name, value in old.items()), item
""",
    )


def package_nodes():
    for path in (ROOT / "precision_kit").rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_text()))


@pytest.mark.slow
def test_each_requirement_is_imported():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    required = set(re.findall(r"^\w+", config["options"]["install_requires"], re.MULTILINE))
    imported = {
        (node.module if isinstance(node, ast.ImportFrom) else alias.name).partition(".")[0]
        for node in package_nodes()
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    assert "torch" in required and not required - imported


@pytest.mark.slow
def test_no_message_names_a_file_that_only_a_checkout_has():
    nodes = list(package_nodes())
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    assert not [
        text for text in texts if re.search(r"\w\.md\b|\b(docs|examples|scripts|benchmarks|tests)/", text)
    ]
