"""The command line."""

import argparse
import shlex
import zlib
from collections.abc import Mapping
from typing import Any

import pytest

_OPTIONS: Mapping[str, Mapping[str, Any]] = {
    "matrix": {"metavar": "FILE", "help": "the matrix, instead of ./models.toml"},
    "model": {"metavar": "SOURCE", "help": "check one hub id or folder, with no matrix file"},
    "target": {"metavar": "NAME", "action": "append", "help": "use this target for every model; repeatable"},
    "artifact": {"metavar": "PATH", "help": "with --model: check this existing export instead of making one"},
    "gpu": {"action": "store_true", "help": "add the GPU targets and the large models"},
    "gpu-device": {"metavar": "N", "help": "the GPU to use, as CUDA_VISIBLE_DEVICES names it (default: the first)"},
    "large": {"action": "store_true", "help": "add the models that are marked large"},
    "no-diagnosis": {"action": "store_true", "help": "report failures without shrinking and locating them"},
    "store": {"metavar": "DIR", "help": "where artifacts are kept (default: artifacts)"},
    "report": {"metavar": "DIR", "help": "where report.json and the logs go (default: reports)"},
}


def add_options(parser: pytest.Parser, taken: set[str]) -> None:
    group = parser.getgroup("exportgate")
    for name, settings in _OPTIONS.items():
        short = [] if f"--{name}" in taken else [f"--{name}"]
        group.addoption(*short, f"--exportgate-{name}", dest=f"exportgate_{name}", **settings)
    # How the `exportgate` command says which of its subcommands this is.
    group.addoption("--exportgate-command", choices=["run", "list"], help=argparse.SUPPRESS)


def option(config: pytest.Config, name: str) -> Any:
    return config.getoption(f"exportgate_{name}")


def seed(config: pytest.Config) -> int:
    """0 unless hypothesis's option says otherwise, so that an unchanged rerun finds its answers stored."""
    given = str(config.getoption("hypothesis_seed", None) or 0)
    return int(given) if given.isdecimal() else zlib.crc32(given.encode())


def replay_command(config: pytest.Config, check: str, target: str) -> str:
    words = ["exportgate", "run", "-k", check, f"--hypothesis-seed={seed(config)}"]
    typed = {arg.partition("=")[0] for arg in config.invocation_params.args}
    for name in _OPTIONS:
        value, spelling = option(config, name), f"--{name}" if f"--{name}" in typed else f"--exportgate-{name}"
        if value:
            words.append(spelling if value is True else f"{spelling}={target if name == 'target' else value}")
    return shlex.join(words)
