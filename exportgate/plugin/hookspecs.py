"""The hook through which a conftest.py adds a backend."""

from collections.abc import Iterable

import pytest

from exportgate.targets.base import Target


@pytest.hookspec
def pytest_exportgate_targets() -> Iterable[Target] | None:
    """Targets to add to the built-in ones."""
