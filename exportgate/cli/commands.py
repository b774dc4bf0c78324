"""The `exportgate` command. `run` and `list` are pytest, with the plugin on and nothing else collected."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import NoReturn, cast

import pytest

from exportgate.cli.setup import set_up
from exportgate.core.errors import GateError, MatrixError
from exportgate.core.escaping import escaped
from exportgate.core.libraries import LLAMA_CPP
from exportgate.core.project import PATH_OPTIONS
from exportgate.entry import guard_reports
from exportgate.models.clients import CLIENTS

# The commands whose options pytest parses, each with its summary.
_PYTEST_COMMANDS = {
    "run": "export and check the matrix, or one --model",
    "list": "show the matrix and what can run here",
}
_HELP_OPTIONS = ("-h", "--help", "--help-all")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if arguments and arguments[0] in _PYTEST_COMMANDS:
            return _run_pytest(arguments[0], arguments[1:])
        options = _parser().parse_args(arguments)
        return int(options.action(options))
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (GateError, OSError) as error:
        print(f"exportgate: {error}", file=sys.stderr)
        return pytest.ExitCode.USAGE_ERROR if isinstance(error, MatrixError) else 1
    except KeyboardInterrupt:
        return pytest.ExitCode.INTERRUPTED


def _run_pytest(command: str, arguments: Sequence[str]) -> int:
    if any(argument in _HELP_OPTIONS for argument in arguments):
        from exportgate.cli.usage import usage

        print(usage(command, _PYTEST_COMMANDS[command]))
        return int(pytest.main(["--help"])) if "--help-all" in arguments else 0
    # Named outright, the plugin loads even where PYTEST_DISABLE_PLUGIN_AUTOLOAD is set.
    pytest_arguments = ["-p", "exportgate", "--no-header", f"--exportgate-command={command}", *_attach_paths(arguments)]
    return int(pytest.main(pytest_arguments, plugins=[_EarlyReportGuard()]))


class _EarlyReportGuard:
    """Guards the reports before pytest parses anything, since it refuses a bad option before it loads any plugin."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_parse(self, pluginmanager: pytest.PytestPluginManager, args: list[str]) -> None:
        config = cast(pytest.Config, pluginmanager.get_plugin("pytestconfig"))
        guard_reports(config, args)


def _attach_paths(arguments: Sequence[str]) -> list[str]:
    """Return the arguments with `--model DIR` as `--model=DIR`, and likewise for our other paths.

    pytest would take a bare path for a test path, and move its rootdir there.
    """
    attached: list[str] = []
    for argument in arguments:
        if attached and _takes_a_path(attached[-1]) and not argument.startswith("-"):
            attached[-1] += f"={argument}"
        else:
            attached.append(argument)
    return attached


def _takes_a_path(argument: str) -> bool:
    name = argument.removeprefix("--").removeprefix("exportgate-")
    return argument.startswith("--") and name in PATH_OPTIONS


class _ArgumentParser(argparse.ArgumentParser):
    """A parser that exits with pytest's code for a wrong option. argparse's own, 2, means an interruption there."""

    def error(self, message: str) -> NoReturn:
        self.exit(pytest.ExitCode.USAGE_ERROR, f"{self.format_usage()}exportgate: {message}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        prog="exportgate", description="Export models, and prove that they answer as the originals do."
    )
    parser.add_argument("--version", action="version", version=f"exportgate {metadata.version('exportgate')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _PYTEST_COMMANDS.items():
        commands.add_parser(name, help=summary)

    def add_command(name: str, action: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(action=action)
        return command

    add_command("init", _init, "write a commented models.toml and a CI workflow; overwrites nothing")

    setup = add_command("setup", _setup, "install a serving library, llama.cpp, or what this machine's GPU needs")
    setup.add_argument(
        "what", choices=[*(name for name, client in CLIENTS.items() if client.packages), LLAMA_CPP, "gpu"]
    )
    setup.add_argument("--checkout", type=_path, metavar="DIR", help="for llama.cpp: build this clone of your own")

    record = add_command("record", _record, "run a source once, and save what --reference needs of it")
    record.add_argument("--model", required=True, metavar="SOURCE", help="a hub id or a folder")
    record.add_argument("--output", required=True, type=_path, metavar="FILE", help="where the recording goes")
    record.add_argument("--inputs", metavar="PATH", help="your own inputs, which the recording will hold")
    record.add_argument("--task", metavar="NAME", help="the task to record, instead of the one that is inferred")
    record.add_argument("--gpu", action="store_true", help="run the source on the GPU, in fp32")

    history = add_command(
        "history", _history, "show each cell over time, from the runs that --benchmark-autosave has saved"
    )
    history.add_argument(
        "-k", dest="wanted", default="", metavar="TEXT", help="only the cells whose MODEL/TARGET has this in it"
    )
    history.add_argument(
        "--benchmark-storage", type=_path, default=".benchmarks", metavar="DIR", help="default: .benchmarks"
    )
    history.add_argument(
        "--report", type=_path, default="reports", metavar="DIR", help="where history.html goes (default: reports)"
    )

    merge = add_command("merge", _merge, "join the reports of the shards; fails if one is missing or failed")
    merge.add_argument(
        "shards", type=_path, nargs="+", metavar="PATH", help="a shard's report.json, or a folder to search for them"
    )
    merge.add_argument(
        "--report", type=_path, default="reports", metavar="DIR", help="where the result goes (default: reports)"
    )

    gc = add_command("gc", _gc, "remove what the store made and no longer needs")
    gc.add_argument("--store", type=_path, default="artifacts", metavar="DIR", help="default: artifacts")
    gc.add_argument(
        "--baseline", type=_path, action="append", default=[], metavar="FILE", help="keep this baseline's builds too"
    )
    gc.add_argument("--dry-run", action="store_true", help="only say what would go, what stays, and why")
    return parser


def _path(text: str) -> Path:
    # pytest-benchmark's own --benchmark-storage is written as a file:// address.
    return Path(text.removeprefix("file://")).expanduser()


# Each command imports what it needs when it runs, so that `--help` and the other commands start quickly.


def _init(options: argparse.Namespace) -> int:
    from exportgate.cli.init import init

    print(*init(Path.cwd()), sep="\n")
    return 0


def _setup(options: argparse.Namespace) -> int:
    if options.what == LLAMA_CPP:
        from exportgate.llamacpp.building import install

        install(options.checkout)
        return 0
    if options.checkout:
        raise MatrixError(f"--checkout is only for `exportgate setup {LLAMA_CPP}`. Remove it.")
    return set_up(options.what)


def _record(options: argparse.Namespace) -> int:
    from exportgate.cli.record import record_model

    print(*record_model(options.model, options.output, options.inputs, options.task, options.gpu), sep="\n")
    return 0


def _history(options: argparse.Namespace) -> int:
    from exportgate.reports.history import history

    text = "\n".join(history(options.benchmark_storage, options.wanted, options.report))
    # The terminal's encoding may lack the characters of the bars.
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "replace").decode(encoding))
    return 0


def _merge(options: argparse.Namespace) -> int:
    from exportgate.reports.screen import Screen
    from exportgate.reports.shards import merge
    from exportgate.reports.terminal import show_run
    from exportgate.reports.writing import write_reports

    report = merge(options.shards, options.report / "report.json")
    write_reports(options.report, report)
    screen = Screen.for_stdout()
    show_run(screen, escaped(report), advice=(), files=[f"Report: {options.report / 'index.html'}"])
    print(screen.text, end="")
    return report.exit_code


def _gc(options: argparse.Namespace) -> int:
    from exportgate.cli.gc import prune
    from exportgate.store.objects import Store

    print(*prune(Store(options.store), options.baseline, options.dry_run), sep="\n")
    return 0
