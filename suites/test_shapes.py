"""The artifact is right at any batch size, length and padding, not only the traced one."""

import pytest

from exportgate.judge.matching import matches_itself, matches_reference
from exportgate.judge.proving import Prove
from exportgate.plan import asks
from exportgate.plan.claims import claim
from exportgate.probes.groups import Probes

pytestmark = pytest.mark.shapes


@claim(asks.against_reference("edges"))
def test_edges(probes: Probes, prove: Prove) -> None:
    """With 1 on each axis, and with sizes far from the traced ones."""
    prove(matches_reference, probes.edges)


@claim(asks.against_reference("padded"))
def test_padded_batch(probes: Probes, prove: Prove) -> None:
    """With rows that are padded differently, on the left and on the right."""
    prove(matches_reference, probes.padded)


@claim(asks.against_itself("batched"))
def test_rows_match_themselves_alone(probes: Probes, prove: Prove) -> None:
    """Neither padding nor batch mates change a row's answer."""
    prove(matches_itself, probes.batched)


@claim(asks.against_reference("drawn"), is_seeded=True)
def test_drawn_shapes(probes: Probes, prove: Prove) -> None:
    """With batches, lengths, paddings and step plans that hypothesis draws from the seed."""
    prove(matches_reference, probes.drawn)
