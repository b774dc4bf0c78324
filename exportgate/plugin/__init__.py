"""The pytest plugin."""

import pytest

from exportgate.plugin import (
    benchmarking,
    collection,
    distributed,
    fixtures,
    hookspecs,
    options,
    outcomes,
    running,
    session,
)
from exportgate.workers import telemetry  # noqa: F401 (before a user's own test can import a runtime)


def install(config: pytest.Config, parser: pytest.Parser, taken: set[str], arguments: list[str]) -> None:
    options.add_options(parser, taken)
    config.stash[benchmarking.ASKED] = any(argument.startswith("--benchmark-") for argument in arguments)
    benchmarking.leave_no_empty_storage(config)
    config.pluginmanager.add_hookspecs(hookspecs)
    for module in (session, collection, fixtures, running, outcomes, distributed):
        config.pluginmanager.register(module)
