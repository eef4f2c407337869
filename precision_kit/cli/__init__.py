"""The `precision-kit` command. Each subcommand is a module with `main(argv) -> int`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from precision_kit import __version__

_COMMANDS = {
    "doctor": "show the devices and versions, and check each int8 backend",
    "run": "run a script written for apex.amp or SwitchBack",
    "audit": "compile every kernel for each GPU architecture, without a GPU",
    "bench": "measure speed and memory beside bf16, torchao and bitsandbytes",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="precision-kit", description="Mixed-precision and int8 tools.")
    parser.add_argument("--version", action="version", version=f"precision-kit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    # The subcommand parses its own arguments: `run` must hand a script's flags on untouched.
    command = parser.parse_args(argv[:1]).command
    return importlib.import_module(f"{__name__}.{command}").main(argv[1:])
