"""Left to itself, the artifact says what the original says."""

import pytest

from exportgate.checks.claims import claim
from exportgate.checks.judge import Judge
from exportgate.probes.groups import Probes

pytestmark = pytest.mark.tokens


@claim(against_reference="prompts")
def test_greedy_generation(probes: Probes, judge: Judge) -> None:
    """It picks the same tokens, unless the original all but ties two of them."""
    judge.assert_generates_alike(probes.prompts)


@claim(fed="prompts")
def test_stops_at_same_place(probes: Probes, judge: Judge) -> None:
    """Made to say each end token of either side, it ends its reply where the original does."""
    judge.assert_stops_alike(probes.prompts)
