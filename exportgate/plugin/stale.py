"""After a wrong option, matrix or baseline, an earlier run's reports must not pass for this one's."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import pytest

from exportgate.core.project import MATRIX, PATH_OPTIONS
from exportgate.matrix.locating import resolve_path
from exportgate.plugin.state import STATE
from exportgate.reports.writing import remove_reports

_ONLY_LOOKING = "-h --help --co --collect-only --collectonly --setup-plan --markers --fixtures --fixtures-per-test"


def remove_stale_reports(config: pytest.Config, args: Sequence[str], taken: set[str]) -> None:
    """It reads the arguments itself, since pytest may have failed to."""
    if {*_ONLY_LOOKING.split(), "--exportgate-command=list"} & set(args):
        return
    folder, state = config.invocation_params.dir, config.stash.get(STATE, None)
    words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--") else [arg])]
    names = {f"--{prefix}{name}": name for name in PATH_OPTIONS for prefix in ("", "exportgate-")}
    given = {names[name]: value for name, value in itertools.pairwise(words) if name in names and name not in taken}
    # Until an option is known, pytest takes its value for a path.
    paths = getattr(getattr(config, "known_args_namespace", None), "file_or_dir", [])
    places = [(folder / path.partition("::")[0]).resolve() for path in paths if path not in given.values()]
    tests = [place for place in places if place.suffix == ".py" or place.exists() or place.name == "suites"]
    matrix = resolve_path(given.get("matrix", MATRIX), folder).resolve()
    if not tests or any(_is_ours(place, matrix) for place in tests) or (state and (state.collecting or state.checks)):
        remove_reports(resolve_path(given.get("report") or "reports", folder))


def _is_ours(place: Path, matrix: Path) -> bool:
    in_suites = "suites" in (place.name, place.parent.name)
    return in_suites or matrix.is_relative_to(place) or place.name == MATRIX or (place / MATRIX).is_file()
