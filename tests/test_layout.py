"""Imports point down the layers, importing the package has no side effects, and it stands on its own."""

import ast
import configparser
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
SIDEWAYS = {("cli", "compat")}  # `precision-kit run` installs the stand-ins.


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


def test_no_message_names_a_file_that_only_a_checkout_has():
    nodes = list(package_nodes())
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    assert not [
        text for text in texts if re.search(r"\w\.md\b|\b(docs|examples|scripts|benchmarks|tests)/", text)
    ]
