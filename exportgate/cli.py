"""The `exportgate` command. It is pytest, with the plugin switched on and nothing else collected."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

import pytest

from exportgate.entry import PATH_OPTIONS
from exportgate.installing import set_up

_COMMANDS = {
    "run": "export and check the matrix, or one --model; takes pytest's options (see `exportgate run --help`)",
    "list": "show the matrix and what can run here; takes --matrix, --model, --target, --large and --gpu",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(pytest.ExitCode.USAGE_ERROR, f"{self.format_usage()}exportgate: {message}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = _Parser(prog="exportgate", description="Export models, and prove that they answer as the originals do.")
    parser.add_argument("--version", action="version", version=f"exportgate {metadata.version('exportgate')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    setup = commands.add_parser("setup", help="install optimum's own interpreter, or ONNX Runtime's GPU build")
    setup.add_argument("what", choices=["optimum", "gpu"])
    if arguments[:1] == ["setup"]:
        return set_up(parser.parse_args(arguments).what)
    command = parser.parse_args(arguments[:1]).command
    try:
        # Named outright, the plugin loads even where PYTEST_DISABLE_PLUGIN_AUTOLOAD is set.
        return int(pytest.main(["-p", "exportgate", f"--exportgate-command={command}", *_joined(arguments[1:])]))
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _joined(arguments: list[str]) -> list[str]:
    """`--model DIR` as `--model=DIR`. pytest would take a bare path for a test path, and move its rootdir there."""
    joined: list[str] = []
    for argument in arguments:
        option = joined[-1].removeprefix("--").removeprefix("exportgate-") if joined and joined[-1][:2] == "--" else ""
        if option in PATH_OPTIONS and not argument.startswith("-"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined
