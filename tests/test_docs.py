"""Every code block of the manual is run or parsed, its output is the one shown, and links lead somewhere.

A page may hold these kinds of block:

- `python`: a page's blocks run in order, in one namespace. One whose first line is a comment with a
  `torchrun` command is a whole script, and runs alone on that many ranks.
- `sh` or `bash`: if output is shown, the commands run. If not, each runs until it has parsed its arguments.
- `text`, right after one of those: what that block prints, with `...` for any part that varies. For Python
  that is its own calls of `print`, without the logs and progress bars of frameworks.
"""

import argparse
import configparser
import contextlib
import doctest
import functools
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed.run import get_args_parser

from tests.compat.isolation import stand_ins_removed_afterwards
from tests.helpers import ROOT
from tests.ranks import PIPELINES_RUN, run_ranks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\n*```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
SHELLS = ("sh", "bash")


class Block(NamedTuple):
    page: Path
    line: int
    kind: str
    code: str
    output: str | None

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def is_script(self):
        return self.code.startswith("# torchrun")


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    return [Block(page, text.count("\n", 0, at.start()) + 1, *at.groups()) for at in BLOCK.finditer(text)]


def prose_of(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def python_blocks(page):
    return [block.code for block in blocks_of(page) if block.kind == "python"]


def check_output(block, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE  # A page may wrap a long line.
    matches = doctest.OutputChecker().check_output(block.output or "", printed, flags)
    assert matches, f"{block} shows\n{block.output or 'no output'}\nand printed\n{printed}"


def run_block(block, namespace):
    """Returns what the block prints. A traceback gives the page's own line numbers."""
    printed = io.StringIO()
    namespace["print"] = functools.partial(print, file=printed)
    exec(compile("\n" * block.line + block.code, str(block.page), "exec"), namespace)
    return printed.getvalue()


def run_on_a_rank(device, block, folder):
    os.chdir(folder)
    with mock.patch.object(dist, "destroy_process_group"):  # `run_ranks` still needs the group.
        return run_block(block, {"__name__": "__main__"})


def check_page(page):
    namespace = {"__name__": "__main__"}
    for block in blocks_of(page):
        if block.kind == "python" and not block.is_script:
            check_output(block, run_block(block, namespace))


def check_kinds(page):
    assert [str(block) for block in blocks_of(page) if block.kind not in ("python", *SHELLS)] == []
    assert not re.search(r"```|~~~|\n\n(    |\t)", prose_of(page)), "a block is indented, or oddly fenced"


class Parsed(Exception):
    """The command has accepted its arguments."""


@contextlib.contextmanager
def until_arguments_are_parsed():
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *args):
        options = parse_args(parser, *args)
        if parser.prog not in ("precision-kit", "precision-kit run"):  # These two hand on to another parser.
            raise Parsed
        return options

    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop), pytest.raises(Parsed):
        yield


def run_python_here(arguments, until):
    """`python ARGUMENTS` in this process, which has imported torch already."""
    is_module = arguments[0] == "-m"
    target, *rest = arguments[is_module:]
    if not is_module and "argparse" not in Path(target).read_text(encoding="utf-8"):
        assert not rest, f"{target} takes no arguments"
        if until is until_arguments_are_parsed:
            return
    with (
        mock.patch.object(sys, "argv", [target, *rest]),
        mock.patch.object(sys, "path", [str(Path(target).parent.resolve()), *sys.path]),
        stand_ins_removed_afterwards() if "run" in rest else contextlib.nullcontext(),
        until(),
    ):
        try:
            (runpy.run_module if is_module else runpy.run_path)(target, run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, f"{arguments} ended with status {stop.code}"


def check_command(line, run):
    words, until = shlex.split(line, comments=True), until_arguments_are_parsed
    while re.fullmatch(r"[A-Z_]+=.*", words[0]):
        del words[0]
    match words:
        case ["python", *arguments]:
            assert not (run and "benchmarks/" in line), "a benchmark is too slow: give its figures as a table"
            run_python_here(arguments, contextlib.nullcontext if run else until)
        case ["precision-kit", *arguments]:
            run_python_here(["-m", "precision_kit", *arguments], contextlib.nullcontext if run else until)
        case ["torchrun", *arguments] if not run:
            options = get_args_parser().parse_args(arguments)
            run_python_here(
                ["-m"] * options.module + [options.training_script, *options.training_script_args], until
            )
        case ["make", *arguments] if not run:
            assert subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT).returncode == 0, line
        case ["pip", "install", project, *packages] if not run:
            settings = configparser.ConfigParser()
            settings.read(ROOT / "setup.cfg")
            assert re.fullmatch(r"\.(\[[\w,]+\])?", project), line
            extras = settings["options.extras_require"]
            assert set(re.findall(r"\w+", project)) <= set(extras), line
            assert set(packages) <= set(re.findall(r"^[\w-]+", "\n".join(extras.values()), re.M)), line
        case _:
            raise AssertionError(f"These tests cannot check the command: {line}")


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working directory with the checkout's scripts. What a block does to the environment is undone."""
    for name in ("benchmarks", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield tmp_path


@pytest.mark.slow
@pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")
@pytest.mark.parametrize("page", [*filter(python_blocks, PAGES)], ids=name_of)
def test_the_code_runs_and_prints_what_the_page_shows(page, folder):
    code = "".join(python_blocks(page))
    with contextlib.ExitStack() as cleanup:
        if "apex" in code:
            cleanup.enter_context(stand_ins_removed_afterwards())
        if "precision_kit.integrations" in code or "Trainer" in code:
            from tests.integrations.runs import forget_accelerate  # It imports transformers.

            forget_accelerate()
            cleanup.callback(forget_accelerate)
        check_page(page)


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.is_script], ids=str)
def test_a_script_runs_on_several_ranks(block, folder):
    if "pipelining" in block.code and not PIPELINES_RUN:
        pytest.skip("this torch's pipeline schedules do not run on gloo")
    launch = get_args_parser().parse_args(block.code.splitlines()[0].split()[2:])
    check_output(block, "".join(run_ranks(int(launch.nproc_per_node), run_on_a_rank, block, folder)))


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.kind in SHELLS], ids=str)
def test_commands_are_accepted_and_print_what_the_page_shows(block, folder, capsys):
    for line in filter(str.strip, block.code.replace("\\\n", " ").splitlines()):
        check_command(line, run=block.output is not None)
    if block.output is not None:
        check_output(block, capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_block_escapes_these_tests(page):
    check_kinds(page)


@pytest.mark.parametrize(
    "text",
    [
        "```python\nprint(1)\n```\n\n```text\n2\n```\n",
        "```python\nprint(1)\nprint(2)\n```\n\n```text\n1\n```\n",
        "```python\nprint(1)\n```\n",
        "```python\n1\n```\n\nIt prints:\n\n```text\n1\n```\n",
        "```py\n1\n```\n",
        "- An item\n  ```python\n  1\n  ```\n",
    ],
)
def test_a_faulty_page_is_caught(text, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError):
        check_kinds(page)
        check_page(page)


@pytest.mark.parametrize(
    "line",
    [
        "precision-kit bench --no-such-flag",
        "precision-kit run examples/apex_style.py --no-such-flag",
        "torchrun --nproc-per-node 2 examples/train_muon.py --no-such-flag",
        "make no-such-target",
        'pip install ".[no_such_extra]"',
        "no-such-command",
    ],
)
def test_a_faulty_command_is_caught(line, folder):
    with pytest.raises(AssertionError):
        check_command(line, run=False)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_table_of_contents_lists_every_page():
    text = (ROOT / "docs" / "index.md").read_text(encoding="utf-8")
    pages = {page.name for page in (ROOT / "docs").glob("*.md")} - {"index.md"}
    assert pages - set(re.findall(r"\(([\w-]+\.md)\)", text)) == set()


def test_each_figure_of_the_readme_is_on_the_page_that_it_links_to():
    section = "".join(re.findall(r"^\| \[.*\n", prose_of(PAGES[0]), re.MULTILINE))
    claims = re.findall(r"\]\((docs/[\w.-]+)[^)]*\)([^[]*)", section)
    assert claims
    figure = re.compile(r"\d+\.\d+[x%]?")
    for page, claim in claims:
        assert set(figure.findall(claim)) - set(figure.findall(prose_of(ROOT / page))) == set(), page


def test_the_pictures_show_what_their_script_draws_from_the_pages(tmp_path):
    def labels(folder):
        return {
            path.name: re.findall(r">([^<]+)</text>", path.read_text(encoding="utf-8"))
            for path in folder.glob("*.svg")
        }

    runpy.run_path(str(ROOT / "scripts" / "draw_pictures.py"))["draw"](tmp_path)
    assert labels(ROOT / "docs" / "pictures") == labels(tmp_path), "run python scripts/draw_pictures.py"
    figures = re.findall(r"\| (0\.\d{5})\b", (ROOT / "docs" / "int8-accuracy.md").read_text(encoding="utf-8"))
    assert figures and set(figures) <= set(labels(tmp_path)["accuracy.svg"])
