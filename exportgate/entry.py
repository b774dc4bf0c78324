"""The pytest11 entry point. It loads the real plugin only where it is wanted, so other projects are untouched."""

import itertools
import sys
from collections.abc import Generator

import pytest
from _pytest.config import ConftestImportFailure

from exportgate.core.project import PATH_OPTIONS, find_matrix


def guard_reports(config: pytest.Config, args: list[str]) -> None:
    """Only a cleanup sees every exit 4: pytest runs it while the error is on its way out."""

    def clean() -> None:
        if isinstance(sys.exception(), pytest.UsageError | ConftestImportFailure):
            from exportgate.plugin.stale import remove_stale_reports

            remove_stale_reports(config, args, _taken(config._parser))

    config.add_cleanup(clean)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, object, object]:
    folder, paths = early_config.invocation_params.dir, early_config.known_args_namespace.file_or_dir
    found = find_matrix(paths, folder) is not None or any(arg.startswith("--exportgate-") for arg in args)
    named = {arg.partition("=")[0] for arg in args} & {"--matrix", "--model"}
    if found or named - _taken(parser):
        _keep_out_of_values(early_config, args)
    if found:
        guard_reports(early_config, args)
    result = yield
    # Only now have the project's conftest files said which short names are theirs.
    if found or named - _taken(parser):
        from exportgate.plugin import install

        install(early_config, parser, _taken(parser), args)
        if not found:
            guard_reports(early_config, args)
    return result


def _taken(parser: pytest.Parser) -> set[str]:
    """The names of other people's options."""
    groups = (group for group in (parser._anonymous, *parser._groups) if group.name != "exportgate")
    return {name for group in groups for option in group.options for name in option.names()}


def _keep_out_of_values(config: pytest.Config, args: list[str]) -> None:
    """Given `--model DIR`, pytest would run a conftest.py in DIR, and could put its cache there."""
    ours = {f"--{prefix}{name}" for name in PATH_OPTIONS for prefix in ("", "exportgate-")}
    values = [value for option, value in itertools.pairwise(args) if option in ours]
    early, folder = config.known_args_namespace, config.invocation_params.dir
    early.file_or_dir = [path for path in early.file_or_dir if path not in values]
    if values and not folder.is_relative_to(config.rootpath):
        config._inicache["cache_dir"] = str(folder / ".pytest_cache")
        early.confcutdir = str(folder)
