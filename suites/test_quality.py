"""What the artifact loses is explained by its precision, and is within the budget."""

import pytest

from exportgate.checks.audit import Audit
from exportgate.checks.claims import claim
from exportgate.checks.judge import Judge
from exportgate.probes.groups import Probes
from exportgate.run.runner import Runner

pytestmark = pytest.mark.quality


@claim(against_reference="natural", fed="own_scored", layers=True)
def test_not_broken(runner: Runner, probes: Probes, judge: Judge) -> None:
    """On natural input, its error is no more than its precision explains, and nothing overflows."""
    judge.record_layers()
    judge.assert_matches_reference(probes.natural, original_too=True)
    judge.assert_none(runner.overflows([*probes.natural, *probes.own_scored[:16]]))


@claim(scored="scored")
def test_within_budget(probes: Probes, audit: Audit, judge: Judge) -> None:
    """On natural input, the task's scores are within their budgets: KL, top-1, error rate or cosine."""
    judge.record(**audit.sizes())
    judge.assert_within_budget(probes.scored)


@claim(scored="own_scored", only_for=lambda cell: cell.model.inputs)
def test_own_inputs_within_budget(probes: Probes, judge: Judge) -> None:
    """The same on the user's own inputs."""
    judge.assert_within_budget(probes.own_scored)


@claim(only_for=lambda cell: "size_mb" in cell.budgets)
def test_size(audit: Audit, judge: Judge) -> None:
    """Its graphs and weights are no larger than their budget."""
    judge.assert_within(audit.size_measure())
