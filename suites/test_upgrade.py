"""Against a baseline, nothing has gone, and nothing has become worse."""

import pytest

from exportgate.judge.endpoint.since_baseline import loses_no_more
from exportgate.judge.evidence import Evidence
from exportgate.judge.proving import Prove, require_no_problem
from exportgate.judge.upgrade.drift import drift_within_budget
from exportgate.judge.upgrade.growth import no_worse
from exportgate.judge.upgrade.presence import nothing_gone, same_signature
from exportgate.judge.upgrade.retrain_score import no_score_drop
from exportgate.judge.upgrade.slowdown import no_slower
from exportgate.matrix.schema import Cell
from exportgate.plan import asks
from exportgate.plan.claims import claim
from exportgate.probes.groups import Probes
from exportgate.verdict.roles import Role

pytestmark = pytest.mark.upgrade


def is_timed_against_baseline(cell: Cell) -> bool:
    """A miniature is not for shipping, so it is timed only if it has a budget for that."""
    return bool(cell.recorded) and (not cell.model.source.miniature or "max_slowdown" in cell.budgets)


@claim(about="both", only_for=lambda cell: cell.recorded, even_if_gone=True)
def test_nothing_gone(exportgate_cell: Cell, present_checks: list[str], evidence: Evidence) -> None:
    """The matrix still has the cell, and each check that it passed."""
    require_no_problem(nothing_gone(exportgate_cell, present_checks), evidence)


@claim(only_for=lambda cell: cell.recorded)
def test_same_signature(prove: Prove) -> None:
    """Code that served the old artifact can serve the new: the same files and ports, and no new limit."""
    prove(same_signature)


@claim(asks.scores("scored", "own_scored"), only_for=lambda cell: cell.recorded, role=Role.GROWTH)
def test_no_worse(prove: Prove) -> None:
    """Its distance from its original, its scores and its size have not grown past their budgets."""
    prove(no_worse)


@claim(asks.GRADED_FOR_BASELINE, only_for=lambda cell: cell.recorded and cell.model.inputs, role=Role.SCORE_DROP)
def test_no_score_drop(prove: Prove) -> None:
    """Against the user's labels, the model itself scores as well as it did, overall and in each class."""
    prove(no_score_drop)


@claim(asks.source_answers("watched"), asks.GRADED_FOR_BASELINE, only_for=lambda cell: cell.recorded, role=Role.DRIFT)
def test_drift(probes: Probes, prove: Prove) -> None:
    """The model itself answers as it did, within max_drift and max_changed."""
    prove(drift_within_budget, probes.watched)


@claim(about="endpoints", only_for=lambda cell: cell.recorded)
def test_endpoint_no_worse(prove: Prove) -> None:
    """The server is no further from its original than it was, by more than max_loss_growth."""
    prove(loses_no_more)


@claim(about="both", only_for=is_timed_against_baseline, role=Role.SLOWDOWN)
def test_no_slowdown(prove: Prove) -> None:
    """It is no slower than the old artifact, by more than max_slowdown."""
    prove(no_slower)
