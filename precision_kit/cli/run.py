"""`precision-kit run`: run a script or a module as Python would, with the old imports in place."""

import argparse
import importlib.util
import os
import runpy
import sys
from collections.abc import Sequence

from precision_kit import compat
from precision_kit.compat import startup


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="precision-kit run",
        usage="%(prog)s [--pass-local-rank] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a program written for apex.amp or SwitchBack. ARGS reach it untouched.",
        epilog="On several ranks: torchrun --nproc-per-node 8 -m precision_kit run train.py ARGS",
    )
    parser.add_argument(
        "--pass-local-rank",
        action="store_true",
        help="under torchrun, add --local_rank=N to ARGS, as torch.distributed.launch did before torch 2.0",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("target", metavar="SCRIPT", help="the script's path, or with -m the module's name")
    return parser


def _module_exists(name: str) -> bool:
    try:
        return not name.startswith(".") and importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return False
        raise  # Something that its package imports is missing.


def _install_for_children() -> None:
    """Spawned ranks and data workers import the script again, in a new Python."""
    paths = [os.path.dirname(startup.__file__), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))


def _put_first_on_path(folder: str) -> None:
    """Python put the launcher's folder there, or for `python -m` the working directory."""
    launcher = (os.getcwd(), os.path.dirname(os.path.realpath(sys.argv[0])))
    sys.path[: int(sys.path[0] in launcher)] = [folder]


def main(argv: Sequence[str]) -> int:
    """Run the program. Its `SystemExit`, like any other exception of its own, passes through."""
    parser = _parser()
    count = next((index + 1 for index, word in enumerate(argv) if not word.startswith("-")), len(argv))
    options = parser.parse_args(argv[:count])
    target, arguments = options.target, list(argv[count:])
    if options.pass_local_rank:
        if "LOCAL_RANK" not in os.environ:
            parser.error("--pass-local-rank needs LOCAL_RANK to be set: start this with torchrun")
        arguments.insert(0, f"--local_rank={os.environ['LOCAL_RANK']}")
    _put_first_on_path(os.getcwd() if options.is_module else os.path.dirname(os.path.realpath(target)))
    compat.install()
    _install_for_children()
    sys.argv = [target, *arguments]
    if options.is_module:
        if not _module_exists(target):
            parser.error(f"there is no module named {target!r}: for a file, leave out -m")
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        if not os.path.exists(target):
            parser.error(f"there is no file {target!r}: for a module, write -m {target}")
        runpy.run_path(os.path.abspath(target), run_name="__main__")
    return 0
