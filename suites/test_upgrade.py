"""Against a baseline, nothing has gone, and nothing has become worse."""

import pytest

from exportgate.assertions.claims import claim
from exportgate.assertions.judge import Judge
from exportgate.assertions.slowdown import SpeedComparison
from exportgate.assertions.upgrade import BaselineCoverage, Upgrade
from exportgate.tasks.probes import Probes

pytestmark = pytest.mark.upgrade


@claim(only_for=lambda cell: cell.recorded, even_if_gone=True)
def test_nothing_gone(coverage: BaselineCoverage) -> None:
    """The matrix still has the cell, and each check that it passed."""
    coverage.assert_all_present()


@claim(only_for=lambda cell: cell.recorded)
def test_same_signature(upgrade: Upgrade, judge: Judge) -> None:
    """Code that served the old artifact can serve the new: the same files and ports, and no new limit."""
    judge.assert_none(upgrade.signature_changes())


@claim(scored="scored own_scored", only_for=lambda cell: cell.recorded)
def test_no_worse(upgrade: Upgrade, judge: Judge) -> None:
    """Its distance from its original, its scores and its size have not grown past their budgets."""
    judge.assert_within(*upgrade.growth_measures())


@claim(scored="watched", only_for=lambda cell: cell.recorded)
def test_drift(probes: Probes, upgrade: Upgrade) -> None:
    """The model itself answers as it did, within max_drift. With no budget, it is only measured."""
    upgrade.assert_drift_within_budget(probes.watched)


@claim(only_for=lambda cell: cell.recorded and (not cell.model.source.miniature or "max_slowdown" in cell.budgets))
def test_no_slowdown(speed: SpeedComparison) -> None:
    """It is no slower than the old artifact, by more than max_slowdown."""
    speed.assert_no_slower()
