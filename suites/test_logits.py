"""In one step, the artifact's outputs are the original's."""

import pytest

from exportgate.judge.consistency import last_position_alike, repeats_itself
from exportgate.judge.matching import matches_at_far_positions, matches_reference, survives_degenerate_input
from exportgate.judge.proving import Prove
from exportgate.plan import asks
from exportgate.plan.claims import claim
from exportgate.probes.groups import Probes
from exportgate.verdict.roles import Role

pytestmark = pytest.mark.logits


@claim(asks.against_reference("text"), role=Role.PLAIN_INPUT)
def test_prompt(probes: Probes, prove: Prove) -> None:
    """On natural input, multilingual text included: each graph alone, then all of them in a row."""
    prove(matches_reference, probes.text)


@claim(asks.against_reference("inputs"), only_for=lambda cell: cell.model.inputs)
def test_own_inputs(probes: Probes, prove: Prove) -> None:
    """On each of the user's own inputs."""
    prove(matches_reference, probes.inputs)


@claim(asks.against_reference("vocabulary"))
def test_whole_vocabulary(probes: Probes, prove: Prove) -> None:
    """On ids from both ends and every part of the vocabulary."""
    prove(matches_reference, probes.vocabulary)


@claim(asks.against_reference("special"))
def test_special_tokens(probes: Probes, prove: Prove) -> None:
    """On every special and added token."""
    prove(matches_reference, probes.special)


@claim(asks.against_reference("degenerate"))
def test_degenerate_input(probes: Probes, prove: Prove) -> None:
    """On silence, a blank image or one repeated token, which must give no NaN."""
    prove(survives_degenerate_input, probes.degenerate)


@claim(asks.against_reference("long"))
def test_long_prompt(probes: Probes, prove: Prove) -> None:
    """At the longest length, past every window, and on both sides of each RoPE switch."""
    prove(matches_reference, probes.long)


@claim(asks.against_reference("far"))
def test_far_positions(probes: Probes, prove: Prove) -> None:
    """At positions up to the model's own limit, whatever probe_length is."""
    prove(matches_at_far_positions, probes.far)


@claim(asks.against_reference("outputs"), only_for=lambda cell: cell.has_other_outputs, has_own_cause=True)
def test_other_outputs(probes: Probes, prove: Prove) -> None:
    """For hidden states, pooled vectors and probabilities too: at length 1, in batches and under padding."""
    prove(matches_reference, probes.outputs)


@claim(asks.last_positions("edges"), only_for=lambda cell: cell.has_last_logits)
def test_last_position(probes: Probes, prove: Prove) -> None:
    """With `last_logits`, the file as it is gives the last of the positions that the other checks compare."""
    prove(last_position_alike, probes.edges)


@claim(asks.repeated_calls("repeated"), has_own_cause=True)
def test_repeated_call(probes: Probes, prove: Prove) -> None:
    """A call neither changes an earlier result nor leaves anything behind for the next."""
    prove(repeats_itself, probes.repeated)
