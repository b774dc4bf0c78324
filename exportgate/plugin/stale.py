"""After a wrong option, matrix or baseline, an earlier run's reports must not pass for this one's."""

import itertools
from collections.abc import Collection, Sequence
from pathlib import Path

import pytest

from exportgate.core.project import MATRIX, PATH_OPTIONS
from exportgate.matrix.locating import resolve_path
from exportgate.plugin.state import STATE
from exportgate.reports.writing import remove_reports

# A command with one of these would have written no reports.
_OPTIONS_THAT_RUN_NOTHING = {
    "-h",
    "--help",
    "--co",
    "--collect-only",
    "--collectonly",
    "--setup-plan",
    "--markers",
    "--fixtures",
    "--fixtures-per-test",
    "--exportgate-command=list",
}


def remove_stale_reports(config: pytest.Config, args: Sequence[str], taken: set[str]) -> None:
    """Remove the reports that this command would have replaced. `taken` holds the names of other people's options.

    It reads the arguments itself, since pytest may have failed to.
    """
    if not _OPTIONS_THAT_RUN_NOTHING.isdisjoint(args):
        return
    given = _path_options(args, taken)
    if _would_have_run_cells(config, given):
        remove_reports(resolve_path(given.get("report") or "reports", config.invocation_params.dir))


def _path_options(args: Sequence[str], taken: set[str]) -> dict[str, str]:
    """Return the values of those of our options that name a path, by their short names."""
    names_by_spelling = {}
    for name in PATH_OPTIONS:
        names_by_spelling[f"--{name}"] = name
        names_by_spelling[f"--exportgate-{name}"] = name

    words = []
    for arg in args:
        if arg.startswith("--"):
            words.extend(arg.split("=", 1))
        else:
            words.append(arg)

    values = {}
    for word, following in itertools.pairwise(words):
        if word in names_by_spelling and word not in taken:
            values[names_by_spelling[word]] = following
    return values


def _would_have_run_cells(config: pytest.Config, given: dict[str, str]) -> bool:
    state = config.stash.get(STATE, None)
    if state and (state.collecting or state.checks):
        return True
    test_paths = _test_paths(config, option_values=given.values())
    if not test_paths:
        return True
    matrix = resolve_path(given.get("matrix", MATRIX), config.invocation_params.dir).resolve()
    return any(_asks_for_suites(path, matrix) for path in test_paths)


def _test_paths(config: pytest.Config, option_values: Collection[str]) -> list[Path]:
    """Return the arguments that look like paths to tests. Until an option is known, pytest takes its value for one."""
    parsed = getattr(config, "known_args_namespace", None)
    paths = []
    for argument in getattr(parsed, "file_or_dir", []):
        if argument in option_values:
            continue
        path = (config.invocation_params.dir / argument.partition("::")[0]).resolve()
        if path.suffix == ".py" or path.exists() or path.name == "suites":
            paths.append(path)
    return paths


def _asks_for_suites(path: Path, matrix: Path) -> bool:
    """Return whether a path names our suites, a matrix, or a folder that holds one."""
    if "suites" in (path.name, path.parent.name):
        return True
    return matrix.is_relative_to(path) or path.name == MATRIX or (path / MATRIX).is_file()
