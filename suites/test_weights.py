"""Read back from its files, the artifact's weights are the checkpoint's."""

import pytest

from exportgate.judge.files.weights import weights_match
from exportgate.judge.proving import Prove
from exportgate.plan import asks
from exportgate.plan.claims import claim

pytestmark = pytest.mark.weights


@claim(asks.WEIGHTS)
def test_weights_match(prove: Prove) -> None:
    """The matrices that the task needs are there, and each row is the checkpoint's, or a fair rounding of it."""
    prove(weights_match)
