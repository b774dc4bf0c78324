"""Left to itself, the artifact says what the original says."""

import pytest

from exportgate.judge.generation import generates_alike, stops_alike
from exportgate.judge.proving import Prove
from exportgate.plan import asks
from exportgate.plan.claims import claim
from exportgate.probes.groups import Probes

pytestmark = pytest.mark.tokens


@claim(asks.GENERATION)
def test_greedy_generation(probes: Probes, prove: Prove) -> None:
    """It picks the same tokens, unless the original all but ties two of them."""
    prove(generates_alike, probes.prompts)


@claim(asks.forced_stops("prompts"))
def test_stops_at_same_place(probes: Probes, prove: Prove) -> None:
    """Made to say each end token of either side, it ends its reply where the original does."""
    prove(stops_alike, probes.prompts)
