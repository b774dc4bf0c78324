"""The pytest11 entry point. It loads the real plugin only where it is wanted, so other projects are untouched."""

import itertools
import sys
from collections.abc import Generator

import pytest
from _pytest.config import ConftestImportFailure

from exportgate.core.project import PATH_OPTIONS, find_matrix

# The short options that ask for the plugin in a folder with no matrix.
_OPTIONS_THAT_ASK = {"--matrix", "--model", "--module", "--reference"}


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, object, object]:
    """Install the plugin once the project's conftest files are loaded, if the project or the arguments ask for it."""
    is_certain = _has_matrix(early_config) or any(arg.startswith("--exportgate-") for arg in args)
    if is_certain or _has_short_option(parser, args):
        _keep_pytest_out_of_option_values(early_config, args)
    if is_certain:
        guard_reports(early_config, args)

    result = yield

    # The conftest files have added their options, so it is known whether those that ask for us are theirs.
    if is_certain or _has_short_option(parser, args):
        from exportgate.plugin import install

        install(early_config, parser, _taken_options(parser), args)
        if not is_certain:
            guard_reports(early_config, args)
    return result


def guard_reports(config: pytest.Config, args: list[str]) -> None:
    """Arrange that an earlier run's reports are removed if this run ends in a usage error.

    Only a cleanup sees every exit 4: pytest runs it while the error is on its way out.
    """

    def clean_up() -> None:
        if isinstance(sys.exception(), pytest.UsageError | ConftestImportFailure):
            from exportgate.plugin.stale import remove_stale_reports

            remove_stale_reports(config, args, _taken_options(config._parser))

    config.add_cleanup(clean_up)


def _has_matrix(config: pytest.Config) -> bool:
    paths = config.known_args_namespace.file_or_dir
    return find_matrix(paths, config.invocation_params.dir) is not None


def _has_short_option(parser: pytest.Parser, args: list[str]) -> bool:
    """Return whether an option that asks for the plugin is given, and is nobody else's option so far."""
    given = {arg.partition("=")[0] for arg in args}
    ours = _OPTIONS_THAT_ASK - _taken_options(parser)
    return not given.isdisjoint(ours)


def _taken_options(parser: pytest.Parser) -> set[str]:
    """Return the names of the options that pytest, other plugins and conftest files have added."""
    names: set[str] = set()
    for group in (parser._anonymous, *parser._groups):
        if group.name == "exportgate":
            continue
        for option in group.options:
            names.update(option.names())
    return names


def _keep_pytest_out_of_option_values(config: pytest.Config, args: list[str]) -> None:
    """Stop pytest from taking the values of our options for paths to tests, as it does until it knows the options.

    Given `--model DIR`, it would run a conftest.py in DIR, and could put its cache there.
    """
    path_options = set()
    for name in PATH_OPTIONS:
        path_options |= {f"--{name}", f"--exportgate-{name}"}
    values = [value for option, value in itertools.pairwise(args) if option in path_options]

    parsed = config.known_args_namespace
    parsed.file_or_dir = [path for path in parsed.file_or_dir if path not in values]

    folder = config.invocation_params.dir
    if values and not folder.is_relative_to(config.rootpath):
        # pytest has already chosen its root by one of the values.
        config._inicache["cache_dir"] = str(folder / ".pytest_cache")
        parsed.confcutdir = str(folder)
