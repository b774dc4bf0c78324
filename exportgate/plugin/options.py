"""The options that the plugin adds to pytest's command line, and how to read them."""

import argparse
import shlex
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest

from exportgate.core.private import private
from exportgate.matrix.locating import resolve_path

# The options for which a second value would silently leave something unchecked, and what to do instead.
_SINGLE_VALUED = {
    "matrix": "Put the models in one file, or make one run for each.",
    "model": "List the models in a models.toml, or make one run for each.",
    "module": "List the modules in a models.toml, or make one run for each.",
    "reference": "List the recordings in a models.toml, or make one run for each.",
    "adapter": "List the fine-tunes in a models.toml, or make one run for each.",
    "task": "List the model once for each task in a models.toml, or make one run for each.",
    "inputs": "Put the inputs in one file or folder.",
    "artifact": "List the exports under [models.NAME.artifacts] in a models.toml, or make one run for each.",
    "endpoint": "List the servers under [models.NAME.endpoints] in a models.toml, or make one run for each.",
    "baseline": "Save the cells into one file, or make one run for each.",
    "shard": "Make one run for each.",
}
# The keywords of `add_argument` for each option, by its short name.
OPTIONS: Mapping[str, Mapping[str, Any]] = {
    "matrix": {"metavar": "FILE", "help": "the matrix, instead of ./models.toml"},
    "model": {"metavar": "SOURCE", "help": "check one hub id or folder, with no matrix file"},
    "module": {"metavar": "FILE:FUNCTION", "help": "check the torch.nn.Module that a function returns, on --inputs"},
    "reference": {"metavar": "FILE", "help": "in place of --model: what `exportgate record` saved of it"},
    "dynamic": {
        "metavar": "NAME=AXES",
        "action": "append",
        "help": "with --module: an input's free axes beside the batch, such as image=2,3; repeatable",
    },
    "adapter": {"metavar": "SOURCE", "help": "with --model: a PEFT adapter to merge into it, a folder or a hub id"},
    "task": {"metavar": "NAME", "help": "with --model: the task to check, instead of the one that is inferred"},
    "inputs": {"metavar": "PATH", "help": "your own inputs: texts or a folder for --model, arrays for --module"},
    "target": {"metavar": "NAME", "action": "append", "help": "use this target for every model; repeatable"},
    "artifact": {
        "metavar": "PATH",
        "help": "with --model or --module: check this export or GGUF file, which may be hf://OWNER/REPO/FILE",
    },
    "limit": {
        "metavar": "KEY=VALUE",
        "action": "append",
        "help": "with --artifact: what it is never fed, such as padding=right or max_length=512; repeatable",
    },
    "endpoint": {"metavar": "URL", "help": "with --model: check this running server, such as http://127.0.0.1:8080/v1"},
    "served-name": {"metavar": "NAME", "help": "with --endpoint: what the server calls the model"},
    "api-key-env": {"metavar": "VARIABLE", "help": "with --endpoint: the variable that holds its key"},
    "precision": {
        "metavar": "NAME",
        "help": "with --endpoint: hold it to the budgets of fp32, fp16, bf16, int8 or int4",
    },
    "client": {"metavar": "NAME", "action": "append", "help": "also check as this library serves it; repeatable"},
    "gpu": {"action": "store_true", "help": "also run the GPU targets and large models"},
    "gpu-device": {"metavar": "N", "help": "the GPU, or GPUs, to use, as CUDA_VISIBLE_DEVICES names them"},
    "large": {"action": "store_true", "help": "add the models that are marked large"},
    "reuse-verdicts": {"action": "store_true", "help": "do not check a cell again while its last complete pass stands"},
    "no-diagnosis": {"action": "store_true", "help": "report failures without shrinking and locating them"},
    "store": {"metavar": "DIR", "help": "where artifacts are kept (default: artifacts)"},
    "report": {"metavar": "DIR", "help": "where report.json, index.html and the logs go (default: reports)"},
    "save-baseline": {"metavar": "FILE", "help": "record this run, if it passes"},
    "baseline": {"metavar": "FILE", "help": "add the upgrade suite, which gates this run against a recorded one"},
    "baseline-python": {"metavar": "PYTHON", "help": "time the baseline's artifacts in this interpreter"},
    "shard": {"metavar": "I/N", "help": "this job's share of the models, from 1"},
}
# These would keep a replay from running the check, or make it write over a baseline.
_NOT_REPLAYED = ("shard", "save-baseline", "reuse-verdicts")


class _StoreOnce(argparse.Action):
    """Stores an option's value, and refuses a second one that differs."""

    def __call__(self, parser: object, namespace: argparse.Namespace, value: object, spelt: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        if earlier is not None and earlier != value:
            advice = _SINGLE_VALUED[self.dest.removeprefix("exportgate_")]
            raise pytest.UsageError(f"{spelt} takes one value, and was given {earlier} and {value}. {advice}")
        setattr(namespace, self.dest, value)


def add_options(parser: pytest.Parser, taken: set[str]) -> None:
    """Add each option as --exportgate-NAME, and also as --NAME unless somebody else has taken that."""
    group = parser.getgroup("exportgate")
    for name, settings in OPTIONS.items():
        spellings = [f"--exportgate-{name}"]
        if f"--{name}" not in taken:
            spellings.insert(0, f"--{name}")
        if name in _SINGLE_VALUED:
            settings = {**settings, "action": _StoreOnce}
        group.addoption(*spellings, dest=f"exportgate_{name}", **settings)
    # How the `exportgate` command says which of its subcommands this is.
    group.addoption("--exportgate-command", choices=["run", "list"], help=argparse.SUPPRESS)
    # Loads the plugin in an xdist worker whose folder has no matrix.
    group.addoption("--exportgate-worker", action="store_true", help=argparse.SUPPRESS)


def option(config: pytest.Config, name: str) -> Any:
    """Return the value of one of our options, by its short name."""
    return config.getoption(f"exportgate_{name}")


def path_option(config: pytest.Config, name: str, default: str = "") -> Path:
    """Return the path that one of our options names. A relative one starts from this process's own folder."""
    return resolve_path(option(config, name) or default, config.invocation_params.dir)


def asks_only_for_cells(config: pytest.Config) -> bool:
    """Return whether the command is about a matrix or a model, and so not about the project's other tests."""
    return any(option(config, name) for name in ("command", "model", "module", "reference", "matrix"))


def names_one_model(config: pytest.Config) -> bool:
    """Return whether the command names one model itself, so that no matrix file is read."""
    return bool(option(config, "model") or option(config, "module") or option(config, "reference"))


def seed(config: pytest.Config) -> int:
    """Return --hypothesis-seed as a number. It is 0 by default, so that an unchanged rerun finds its answers stored."""
    given = str(config.getoption("hypothesis_seed", None) or 0)
    if given.isdecimal():
        return int(given)
    return zlib.crc32(given.encode())


def replay_command(config: pytest.Config, check: str, target: str) -> str:
    """Return the shell command that runs one check again, with this run's options."""
    words = ["exportgate", "run", "-k", check]
    if seed(config):
        words.append(f"--hypothesis-seed={seed(config)}")
    typed = {arg.partition("=")[0] for arg in config.invocation_params.args}
    for name in OPTIONS:
        value = option(config, name)
        if not value or name in _NOT_REPLAYED:
            continue
        spelling = f"--{name}" if f"--{name}" in typed else f"--exportgate-{name}"
        if name in ("client", "limit", "dynamic"):
            words.extend(f"{spelling}={each}" for each in value)
        elif name == "target":
            words.append(f"{spelling}={target}")
        elif value is True:
            words.append(spelling)
        else:
            words.append(f"{spelling}={value}")
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """Return a word for the shell. A published file does not get a server's address, nor the name of its key."""
    name = word.partition("=")[0]
    if name.endswith(("-endpoint", "-api-key-env")):
        return private(shlex.quote(word), instead=f"{name}=...")
    return shlex.quote(word)
