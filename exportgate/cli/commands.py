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
from exportgate.core.escaping import one_line
from exportgate.core.project import PATH_OPTIONS
from exportgate.entry import guard_reports
from exportgate.models.clients import CLIENTS

_COMMANDS = {
    "run": "export and check the matrix, or one --model",
    "list": "show the matrix and what can run here",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(pytest.ExitCode.USAGE_ERROR, f"{self.format_usage()}exportgate: {message}\n")


class _FromTheStart:
    """pytest refuses a mistake in one of its own options before it loads any installed plugin."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_parse(self, pluginmanager: pytest.PytestPluginManager, args: list[str]) -> None:
        guard_reports(cast(pytest.Config, pluginmanager.get_plugin("pytestconfig")), args)


def _parser() -> _Parser:
    parser = _Parser(prog="exportgate", description="Export models, and prove that they answer as the originals do.")
    parser.add_argument("--version", action="version", version=f"exportgate {metadata.version('exportgate')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)

    def command(action: Callable[[argparse.Namespace], int]) -> Callable[..., object]:
        added = commands.add_parser(action.__name__[1:], help=action.__doc__, description=action.__doc__)
        added.set_defaults(action=action)
        return added.add_argument

    command(_init)
    command(_setup)("what", choices=[*CLIENTS, "gpu"])
    add = command(_history)
    add("-k", dest="wanted", default="", metavar="TEXT", help="only the cells whose MODEL/TARGET has this in it")
    add("--benchmark-storage", type=_path, default=".benchmarks", metavar="DIR", help="default: .benchmarks")
    add("--report", type=_path, default="reports", metavar="DIR", help="where history.html goes (default: reports)")
    add = command(_merge)
    add("shards", type=_path, nargs="+", metavar="PATH", help="a shard's report.json, or a folder to search for them")
    add("--report", type=_path, default="reports", metavar="DIR", help="where the result goes (default: reports)")
    add = command(_gc)
    add("--store", type=_path, default="artifacts", metavar="DIR", help="default: artifacts")
    add("--baseline", type=_path, action="append", default=[], metavar="FILE", help="keep this baseline's builds too")
    add("--dry-run", action="store_true", help="only say what would go, what stays, and why")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    in_pytest = bool(arguments) and arguments[0] in _COMMANDS
    given = _parser().parse_args(arguments[:1] if in_pytest else arguments)
    try:
        if not in_pytest:
            return int(given.action(given))
        if {"-h", "--help", "--help-all"} & {*arguments}:
            from exportgate.cli.usage import usage

            print(usage(given.command, _COMMANDS[given.command]))
            return int(pytest.main(["--help"])) if "--help-all" in arguments else 0
        # Named outright, the plugin loads even where PYTEST_DISABLE_PLUGIN_AUTOLOAD is set.
        words = ["-p", "exportgate", f"--exportgate-command={given.command}", *_joined(arguments[1:])]
        return int(pytest.main(words, plugins=[_FromTheStart()]))
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (GateError, OSError) as error:
        print(f"exportgate: {error}", file=sys.stderr)
        return pytest.ExitCode.USAGE_ERROR if isinstance(error, MatrixError) else 1
    except KeyboardInterrupt:
        return pytest.ExitCode.INTERRUPTED


def _path(text: str) -> Path:
    return Path(text.removeprefix("file://")).expanduser()


def _init(given: argparse.Namespace) -> int:
    """write a commented models.toml and a CI workflow; overwrites nothing"""
    from exportgate.cli.init import init

    print(*init(Path.cwd()), sep="\n")
    return 0


def _setup(given: argparse.Namespace) -> int:
    """build a serving library's own interpreter, or install ONNX Runtime's GPU build"""
    return set_up(given.what)


def _history(given: argparse.Namespace) -> int:
    """show each cell over time, from the runs that --benchmark-autosave has saved"""
    from exportgate.reports.history import history

    text = "\n".join(history(given.benchmark_storage, given.wanted, given.report))
    print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
    return 0


def _merge(given: argparse.Namespace) -> int:
    """join the reports of the shards; fails if one is missing or failed"""
    from exportgate.reports.grid import grid, recommendations
    from exportgate.reports.markdown import headline
    from exportgate.reports.shards import merge
    from exportgate.reports.writing import write_reports

    report = merge(given.shards, given.report / "report.json")
    write_reports(given.report, report)
    lines = *(line for line, _ in grid(report.cells)), *recommendations(report.cells), *report.problems
    print(*map(one_line, lines), headline(report), sep="\n")
    return report.exit_code


def _gc(given: argparse.Namespace) -> int:
    """remove what the store made and no longer needs"""
    from exportgate.cli.gc import prune
    from exportgate.store.objects import Store

    print(*prune(Store(given.store), given.baseline, given.dry_run), sep="\n")
    return 0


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
