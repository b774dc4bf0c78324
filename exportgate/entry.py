"""The pytest11 entry point. It loads the real plugin only where it is wanted, so other projects are untouched."""

import itertools
import re
from collections.abc import Generator
from pathlib import Path

import pytest

MATRIX = "models.toml"
# Our options whose value is a path that must never be taken for a place to look for tests.
PATH_OPTIONS = ("matrix", "model", "artifact", "store", "report", "baseline", "save-baseline", "baseline-python")
_TABLE = re.compile(rb"^\W*?\[\s*exportgate\s*\]", re.MULTILINE)


def find_matrix(paths: list[str], folder: Path) -> Path | None:
    """The models.toml with our table, in a path given to pytest or else in the working folder."""
    for path in [*(folder / path for path in paths), folder]:
        file = path if path.name == MATRIX else path / MATRIX
        try:
            # Without its zero bytes, UTF-16 reads as ASCII.
            if any(b"#" not in match for match in _TABLE.findall(file.read_bytes().replace(b"\0", b""))):
                return file
        except (OSError, ValueError):
            continue
    return None


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, object, object]:
    folder, paths = early_config.invocation_params.dir, early_config.known_args_namespace.file_or_dir
    found = find_matrix(paths, folder) is not None or any(arg.startswith("--exportgate-") for arg in args)
    named = {arg.partition("=")[0] for arg in args} & {"--matrix", "--model"}
    if found or named - _taken(parser):
        _keep_out_of_values(early_config, args)
    result = yield
    # Only now have the project's conftest files said which short names are theirs.
    if found or named - _taken(parser):
        from exportgate.plugin import install

        install(early_config, parser, _taken(parser), args)
    return result


def _taken(parser: pytest.Parser) -> set[str]:
    return {
        name for group in (parser._anonymous, *parser._groups) for option in group.options for name in option.names()
    }


def _keep_out_of_values(config: pytest.Config, args: list[str]) -> None:
    """Given `--model DIR`, pytest would run a conftest.py in DIR, and could put its cache there."""
    ours = {f"--{prefix}{name}" for name in PATH_OPTIONS for prefix in ("", "exportgate-")}
    values = [value for option, value in itertools.pairwise(args) if option in ours]
    early, folder = config.known_args_namespace, config.invocation_params.dir
    early.file_or_dir = [path for path in early.file_or_dir if path not in values]
    if values and not folder.is_relative_to(config.rootpath):
        config._inicache["cache_dir"] = str(folder / ".pytest_cache")
        early.confcutdir = str(folder)
