"""The matrix needs no code here: the installed plugin finds models.toml. Backends of your own go in this file."""

import pytest


def pytest_configure(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("exportgate"):
        raise pytest.UsageError(
            "exportgate is not installed in this Python. Run `make setup`, then `.venv/bin/pytest`."
        )
