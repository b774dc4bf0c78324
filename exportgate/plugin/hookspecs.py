"""The hooks through which a conftest.py adds a backend or a client."""

from collections.abc import Iterable

import pytest

from exportgate.clients.base import Client
from exportgate.make.target import Target


@pytest.hookspec
def pytest_exportgate_targets() -> Iterable[Target] | None:
    """Targets to add to the built-in ones."""


@pytest.hookspec
def pytest_exportgate_clients() -> Iterable[Client] | None:
    """Serving libraries to add to the built-in ones."""
