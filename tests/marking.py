"""Tells the tests that export from the fast ones, which `make test-fast` runs.

A test has the mark `exports` without saying so if it takes the shared store or calls `gate.run`, be it in a fixture or
in a helper. A slow test that traces or loads a model by itself carries `@pytest.mark.exports`.
"""

import inspect
import re
from functools import cache

EXPORTS = "exports"


def starts_runs(item):
    """Return whether a test takes the shared store, or calls `gate.run` itself or in one of its fixtures."""
    if "store" in item.fixturenames and _fixture(item, "store").__module__ == "tests.conftest":
        return True
    fixtures = [_fixture(item, name) for name in item._fixtureinfo.name2fixturedefs]
    return any(_calls_gate_run(function) for function in (item.function, *fixtures))


def _fixture(item, name):
    """Return the function behind a test's fixture. Of several with one name, the last overrides the others."""
    return item._fixtureinfo.name2fixturedefs[name][-1].func


@cache
def _calls_gate_run(function):
    """Return whether `gate.run` is called in a function of the tests, or in any helper that it leads to."""
    seen = set()
    waiting = [function]
    while waiting:
        current = inspect.unwrap(waiting.pop())
        if current in seen or not _is_in_tests(current):
            continue
        seen.add(current)
        source = inspect.getsource(current)
        # A comma follows it where it is handed to `partial`.
        if re.search(r"\bgate\.run[(,]", source):
            return True
        for name in re.findall(r"(\w+)\(", source):
            called = current.__globals__.get(name)
            if inspect.isfunction(called):
                waiting.append(called)
    return False


def _is_in_tests(function):
    return inspect.isfunction(function) and function.__module__.startswith("tests.")
