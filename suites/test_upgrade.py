"""Against a baseline, nothing has gone, and nothing has become worse."""

from collections.abc import Callable

import pytest

from exportgate.checks.claims import claim
from exportgate.checks.drift import Drift
from exportgate.checks.growth import Growth
from exportgate.checks.judge import Judge
from exportgate.checks.slowdown import SpeedComparison
from exportgate.checks.upgrade import BaselineCoverage
from exportgate.core.findings import Findings
from exportgate.probes.groups import Probes

pytestmark = pytest.mark.upgrade


@claim(only_for=lambda cell: cell.recorded, even_if_gone=True)
def test_nothing_gone(coverage: BaselineCoverage) -> None:
    """The matrix still has the cell, and each check that it passed."""
    coverage.assert_all_present()


@claim(only_for=lambda cell: cell.recorded)
def test_same_signature(signature_changes: Callable[[], Findings], judge: Judge) -> None:
    """Code that served the old artifact can serve the new: the same files and ports, and no new limit."""
    judge.assert_none(signature_changes())


@claim(scored="scored own_scored", only_for=lambda cell: cell.recorded)
def test_no_worse(growth: Growth, judge: Judge) -> None:
    """Its distance from its original, its scores and its size have not grown past their budgets."""
    judge.assert_within(*growth.measures())


@claim(scored="watched", only_for=lambda cell: cell.recorded)
def test_drift(probes: Probes, drift: Drift) -> None:
    """The model itself answers as it did, within max_drift."""
    drift.assert_within_budget(probes.watched)


@claim(only_for=lambda cell: cell.recorded and (not cell.model.source.miniature or "max_slowdown" in cell.budgets))
def test_no_slowdown(speed: SpeedComparison) -> None:
    """It is no slower than the old artifact, by more than max_slowdown."""
    speed.assert_no_slower()
