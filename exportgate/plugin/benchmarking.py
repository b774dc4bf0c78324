"""Hands the latency suite's times to pytest-benchmark, for its tables, JSON, storage and comparisons.

They are taken in workers, and under xdist pytest-benchmark would take none, so they come by way of the test reports.
"""

from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import pytest

from exportgate.reports.history import entry_info
from exportgate.reports.results import TimedSeries

# The names of pytest-benchmark's options that are given, such as "autosave".
_GIVEN = pytest.StashKey[set[str]]()
# Those that say only how to time and where to save, and so do not ask for its tables.
_WITHOUT_TABLES = {"autosave", "save", "save-data", "json", "storage", "max-time", "min-rounds"}


def note_options(config: pytest.Config, arguments: Sequence[str]) -> None:
    """Remember which of pytest-benchmark's options are given. Once parsed, they look like their defaults."""
    options = [argument.partition("=")[0] for argument in arguments if argument.startswith("--benchmark-")]
    config.stash[_GIVEN] = {option.removeprefix("--benchmark-") for option in options}


@pytest.hookimpl(wrapper=True)
def pytest_report_header(config: pytest.Config) -> Generator[None, list[Any], list[Any]]:
    """Leave out the long line of pytest-benchmark's defaults, unless its tables are asked for."""
    headers = yield
    if config.stash[_GIVEN] - _WITHOUT_TABLES:
        return headers
    return [header for header in headers if not str(header).startswith("benchmark: ")]


def leave_no_empty_storage(config: pytest.Config) -> None:
    """Arrange to remove pytest-benchmark's folder if it stays empty. It makes one even in a run that saves nothing."""
    folder = config.invocation_params.dir / ".benchmarks"

    def remove_if_empty() -> None:
        with suppress(OSError):
            folder.rmdir()

    if not folder.exists():
        config.add_cleanup(remove_if_empty)


def is_given(config: pytest.Config, name: str) -> bool:
    """Return whether pytest-benchmark's option --benchmark-NAME is given."""
    return bool(config.getoption(f"benchmark_{name}", False))


def turned_off(config: pytest.Config) -> bool:
    """Return whether pytest-benchmark's options say that nothing is to be timed."""
    is_skipped = is_given(config, "skip") and not is_given(config, "only")
    is_disabled = is_given(config, "disable") and not is_given(config, "enable")
    return is_skipped or is_disabled


def saves_times(config: pytest.Config) -> bool:
    """Return whether pytest-benchmark will write this run's times to a file."""
    return any(is_given(config, name) for name in ("autosave", "save", "json"))


def hand_over(config: pytest.Config, timed: Iterable[TimedSeries]) -> None:
    """Give pytest-benchmark the times, if its options ask for them. To save them is not to ask for its wide tables."""
    session = _benchmark_session(config)
    wants_tables = bool(config.stash[_GIVEN] - _WITHOUT_TABLES) or config.getoption("markexpr") == "latency"
    if session is None or not (wants_tables or config.stash[_GIVEN]):
        return
    has_benchmarks_of_its_own = bool(session.benchmarks)
    if not wants_tables and not has_benchmarks_of_its_own:
        session.quiet = True
    for series in timed:
        session.benchmarks.append(_as_benchmark(series))


def comparison_fails(config: pytest.Config) -> bool:
    """Return whether --benchmark-compare-fail fails this run.

    pytest-benchmark itself raises only in the terminal's summary, after the reports are written.
    """
    session = _benchmark_session(config)
    if session is None or not session.compare_fail:
        return False
    has_nothing_to_compare_with = not session.compared_mapping
    return bool(session.performance_regressions) or has_nothing_to_compare_with


def _benchmark_session(config: pytest.Config) -> Any:
    """Return pytest-benchmark's session, or None if that plugin is not loaded."""
    return getattr(config, "_benchmarksession", None)


def _as_benchmark(timed: TimedSeries) -> Any:
    """Return a series of times as the record that pytest-benchmark's own fixture would have made."""
    from pytest_benchmark.stats import Metadata

    cell = timed.cell
    series = timed.series
    name = series["metric"].removesuffix("_ms")
    if series["label"]:
        name += f" at {series['label']}"
    fixture = SimpleNamespace(
        name=f"{name}[{cell.id}]",
        fullname=f"{timed.test_id}::{name}",
        group=f"{cell.model} {name}",
        param=cell.id,
        params={"model": cell.model, "target": cell.target},
        extra_info=entry_info(cell, series),
        cprofile_stats=None,
        has_error=False,
    )
    benchmark = Metadata(fixture, iterations=1, options={"timer": "perf_counter", "warmup": 1, "disable_gc": True})
    for seconds in series["seconds"]:
        benchmark.update(seconds)
    return benchmark
