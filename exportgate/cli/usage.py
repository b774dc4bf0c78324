"""The help of `exportgate run` and `exportgate list`: our own options, and the few of pytest's that go with them."""

import argparse

from exportgate.plugin.options import OPTIONS

_OPTIONS_OF_LIST = (
    "matrix",
    "model",
    "module",
    "reference",
    "adapter",
    "task",
    "inputs",
    "artifact",
    "endpoint",
    "target",
    "large",
    "gpu",
)


def usage(command: str, summary: str) -> str:
    """Return the help of "run" or "list". The parser here only formats it: pytest does the parsing."""
    parser = argparse.ArgumentParser(
        prog=f"exportgate {command}", usage="%(prog)s [options]", description=summary, add_help=False
    )
    names = list(OPTIONS) if command == "run" else _OPTIONS_OF_LIST
    for name in names:
        parser.add_argument(f"--{name}", **OPTIONS[name])
    if command == "run":
        _add_pytest_options(parser)
    else:
        parser.add_argument("-k", metavar="WORDS", help="only the models and targets that match, as for `run`")
    return parser.format_help()


def _add_pytest_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("from pytest")
    group.add_argument(
        "-k", metavar="WORDS", help="only the models, targets or checks that match, such as -k 'gemma and not int4'"
    )
    group.add_argument("-m", metavar="SUITES", help="only these suites, such as -m 'not latency'")
    group.add_argument("-n", metavar="N", help="with pytest-xdist: check N models at a time")
    group.add_argument("--hypothesis-seed", metavar="N", help="draw other shapes")
    group.add_argument(
        "--benchmark-autosave", action="store_true", help="keep this run's times for `exportgate history`"
    )
    group.add_argument("--help-all", action="store_true", help="show all of pytest's options too")
