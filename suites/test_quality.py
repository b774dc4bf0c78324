"""What the artifact loses is explained by its precision, and is within the budget."""

import pytest

from exportgate.judge.consistency import nothing_overflows
from exportgate.judge.files.weights import size_within_budget, sizes
from exportgate.judge.labels import own_inputs_within_budget
from exportgate.judge.matching import matches_source_itself
from exportgate.judge.proving import Prove
from exportgate.judge.quality import errors_by_layer, within_budget
from exportgate.plan import asks
from exportgate.plan.claims import claim
from exportgate.probes.groups import Probes
from exportgate.verdict.roles import Role

pytestmark = pytest.mark.quality


@claim(asks.LAYERS, asks.against_reference("natural", original_too=True), asks.OVERFLOWS)
def test_not_broken(probes: Probes, prove: Prove) -> None:
    """On natural input, its error is no more than its precision explains, and nothing overflows."""
    prove(errors_by_layer)
    prove(matches_source_itself, probes.natural)
    prove(nothing_overflows)


@claim(asks.scores("scored"), asks.EARLY_LOOK, role=Role.SCORE)
def test_within_budget(probes: Probes, prove: Prove) -> None:
    """On natural input, the task's scores are within their budgets: KL, top-1, error rate or cosine."""
    prove(sizes)
    prove(within_budget, probes.scored)


@claim(asks.scores("own_scored"), asks.GRADED, only_for=lambda cell: cell.model.inputs, role=Role.OWN_SCORE)
def test_own_inputs_within_budget(probes: Probes, prove: Prove) -> None:
    """On the user's own inputs, the task's scores are within their budgets, against the source and the labels."""
    prove(own_inputs_within_budget, probes.own_scored)


@claim(only_for=lambda cell: "size_mb" in cell.budgets, has_own_cause=True)
def test_size(prove: Prove) -> None:
    """Its graphs and weights are no larger than their budget."""
    prove(size_within_budget)
