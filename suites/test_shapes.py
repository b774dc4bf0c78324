"""The artifact is right at any batch size, length and padding, not only the traced one."""

import pytest

from exportgate.checks.claims import claim
from exportgate.checks.judge import Judge
from exportgate.probes.groups import Probes

pytestmark = pytest.mark.shapes


@claim(against_reference="edges")
def test_edges(probes: Probes, judge: Judge) -> None:
    """With 1 on each axis, and with sizes far from the traced ones."""
    judge.assert_matches_reference(probes.edges)


@claim(against_reference="padded")
def test_padded_batch(probes: Probes, judge: Judge) -> None:
    """With rows that are padded differently, on the left and on the right."""
    judge.assert_matches_reference(probes.padded)


@claim(against_itself="batched")
def test_rows_match_themselves_alone(probes: Probes, judge: Judge) -> None:
    """Neither padding nor batch mates change a row's answer."""
    judge.assert_matches_itself(probes.batched)


@claim(against_reference="drawn")
def test_drawn_shapes(probes: Probes, judge: Judge) -> None:
    """With batches, lengths, paddings and step plans that hypothesis draws from the seed."""
    judge.assert_matches_reference(probes.drawn)
