"""The hooks through which a conftest.py adds a backend or a client."""

from collections.abc import Iterable

import pytest

from exportgate.make.target import Target
from exportgate.models.clients.base import Client


@pytest.hookspec
def pytest_exportgate_targets() -> Iterable[Target] | None:
    """Return targets to add to the built-in ones."""


@pytest.hookspec
def pytest_exportgate_clients() -> Iterable[Client] | None:
    """Return serving libraries to add to the built-in ones."""
