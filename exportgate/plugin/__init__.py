"""The pytest plugin."""

import pytest

from exportgate.plugin import collection, fixtures, hookspecs, options, outcomes, session
from exportgate.workers import telemetry  # noqa: F401 (before a user's own test can import a runtime)


def install(config: pytest.Config, parser: pytest.Parser, taken: set[str]) -> None:
    options.add_options(parser, taken)
    config.pluginmanager.add_hookspecs(hookspecs)
    for module in (session, collection, fixtures, outcomes):
        config.pluginmanager.register(module)
