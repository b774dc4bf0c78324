"""In one step, the artifact's outputs are the original's."""

import pytest

from exportgate.checks.claims import claim
from exportgate.checks.judge import Judge
from exportgate.probes.groups import Probes
from exportgate.run.runner import Runner

pytestmark = pytest.mark.logits


@claim(against_reference="text")
def test_prompt(probes: Probes, judge: Judge) -> None:
    """On natural input, text in several scripts included: each graph alone, then all of them in a row."""
    judge.assert_matches_reference(probes.text)


@claim(against_reference="inputs", only_for=lambda cell: cell.model.inputs)
def test_own_inputs(probes: Probes, judge: Judge) -> None:
    """On each of the user's own inputs."""
    judge.assert_matches_reference(probes.inputs)


@claim(against_reference="vocabulary")
def test_whole_vocabulary(probes: Probes, judge: Judge) -> None:
    """On ids from both ends and every part of the vocabulary."""
    judge.assert_matches_reference(probes.vocabulary)


@claim(against_reference="special")
def test_special_tokens(probes: Probes, judge: Judge) -> None:
    """On every special and added token."""
    judge.assert_matches_reference(probes.special)


@claim(against_reference="long")
def test_long_prompt(probes: Probes, judge: Judge) -> None:
    """At the longest length, past every window, and on both sides of each RoPE switch."""
    judge.assert_matches_reference(probes.long)


@claim(against_reference="far")
def test_far_positions(probes: Probes, judge: Judge) -> None:
    """At positions up to the model's own limit, whatever probe_length is."""
    judge.assert_matches_far_off(probes.far)


@claim(against_reference="outputs", only_for=lambda cell: cell.has_other_outputs)
def test_other_outputs(probes: Probes, judge: Judge) -> None:
    """For hidden states, pooled vectors and probabilities too: at length 1, in batches and under padding."""
    judge.assert_matches_reference(probes.outputs)


@claim(fed="edges", only_for=lambda cell: cell.has_last_logits)
def test_last_position(probes: Probes, judge: Judge) -> None:
    """With `last_logits`, the file as it is gives the last of the positions that the other checks compare."""
    judge.assert_last_position_alike(probes.edges)


@claim(fed="repeated")
def test_repeated_call(runner: Runner, probes: Probes, judge: Judge) -> None:
    """A call neither changes an earlier result nor leaves anything behind for the next."""
    for probe in probes.repeated:
        first = runner.replay(probe)
        judge.assert_none(runner.overwritten(probe))
        judge.assert_same(probe, first, runner.replay(probe), "the same call, repeated")
