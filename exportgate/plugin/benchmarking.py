"""Hands the latency suite's times to pytest-benchmark, for its tables, JSON, storage and comparisons.

They are taken in workers, and under xdist pytest-benchmark would take none, so they come by way of the test reports.
"""

from collections.abc import Iterable
from contextlib import suppress
from types import SimpleNamespace

import pytest

from exportgate.reports.history import entry_info
from exportgate.reports.results import TimedSeries

ASKED = pytest.StashKey[bool]()


def leave_no_empty_storage(config: pytest.Config) -> None:
    """pytest-benchmark makes its folder in every run, even one that saves nothing."""
    folder = config.invocation_params.dir / ".benchmarks"

    def remove() -> None:
        with suppress(OSError):
            folder.rmdir()

    if not folder.exists():
        config.add_cleanup(remove)


def turned_off(config: pytest.Config) -> bool:
    def given(name: str) -> bool:
        return bool(config.getoption(f"benchmark_{name}", False))

    return (given("skip") and not given("only")) or (given("disable") and not given("enable"))


def hand_over(config: pytest.Config, timed: Iterable[TimedSeries]) -> None:
    """Give pytest-benchmark the times, if its options ask for them. Unasked, its tables would bury the grid."""
    session = getattr(config, "_benchmarksession", None)
    if session is None or not (config.stash[ASKED] or config.getoption("markexpr") == "latency"):
        return
    from pytest_benchmark.stats import Metadata

    for each in timed:
        cell, test, series = each.cell, each.test_id, each.series
        id, metric = cell.id, series["metric"].removesuffix("_ms")
        what = " at ".join(filter(None, [metric, series["label"]]))
        fixture = SimpleNamespace(
            name=f"{what}[{id}]",
            fullname=f"{test}::{what}",
            group=f"{cell.model} {what}",
            param=id,
            params={"model": cell.model, "target": cell.target},
            extra_info=entry_info(cell, series),
            cprofile_stats=None,
            has_error=False,
        )
        entry = Metadata(fixture, iterations=1, options={"timer": "perf_counter", "warmup": 1, "disable_gc": True})
        for seconds in series["seconds"]:
            entry.update(seconds)
        session.benchmarks.append(entry)


def comparison_fails(config: pytest.Config) -> bool:
    """pytest-benchmark itself raises only in the terminal's summary, after the reports are written."""
    session = getattr(config, "_benchmarksession", None)
    return bool(session and session.compare_fail and (session.performance_regressions or not session.compared_mapping))
