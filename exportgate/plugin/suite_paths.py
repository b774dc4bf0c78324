"""Reads the paths on pytest's command line, for the suites and checks that they ask for.

`suites/test_logits.py` names one of our suites in any project, although no such file lies there.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import pytest

from exportgate.plugin.options import asks_only_for_cells
from exportgate.plugin.suites import SUITES, suites_folder

_SUITE_PATH = re.compile(r"(?:\./)?(?P<prefix>suites(?:/|/test_(?P<suite>\w+)\.py(::.+)?)?)")
_ALL_SUITES = "suites/"


def take_suite_paths(config: pytest.Config, matrix_file: Path | None) -> list[str]:
    """Return the prefixes of the test ids that the paths ask for, and remove the paths that pytest cannot collect."""
    folder = config.invocation_params.dir
    has_paths = bool(config.getoption("file_or_dir"))
    wants_all = not has_paths
    prefixes = []
    for_pytest = []
    for argument in map(str, config.args):
        path = (folder / argument).resolve()
        if prefix := _id_prefix(argument, folder):
            prefixes.append(prefix)
        elif matrix_file and path == matrix_file.resolve():
            wants_all = True
        else:
            for_pytest.append(argument)
            # A folder that holds the matrix asks for it, as in `pytest .`.
            if (matrix_file or folder).resolve().is_relative_to(path):
                wants_all = True

    if not has_paths and asks_only_for_cells(config):
        # These came from `testpaths`, or stand for the working folder.
        for_pytest = []
    config.args[:] = for_pytest
    return [_ALL_SUITES] if wants_all else prefixes


def is_asked_for(test_id: str, prefixes: Sequence[str]) -> bool:
    """Return whether one of the prefixes selects a test."""
    for prefix in prefixes:
        # A check's name must match whole, so that test_x does not select test_xy.
        start = f"{prefix}[" if names_a_check(prefix) else prefix
        if test_id == prefix or test_id.startswith(start):
            return True
    return False


def names_a_check(prefix: str) -> bool:
    """Return whether a prefix names one check, and not a whole suite."""
    return "::" in prefix


def _id_prefix(argument: str, folder: Path) -> str | None:
    """Return the start of the test ids that an argument asks for, or None if it does not name our suites."""
    file, separator, check = argument.partition("::")
    path = (folder / file).resolve()
    installed = suites_folder().resolve()
    if path.is_relative_to(installed):
        short_path = Path("suites") / path.relative_to(installed)
        argument = short_path.as_posix() + separator + check
    elif path.exists():
        # It is the project's own.
        return None

    match = _SUITE_PATH.fullmatch(argument)
    if match is None:
        return None
    if match["suite"] is not None and match["suite"] not in SUITES:
        return None
    return match["prefix"]
