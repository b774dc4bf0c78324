"""How far one answer is from another, on arrays alone."""

from dataclasses import replace

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from exportgate.core.errors import GateError, Refused
from exportgate.metrics.comparison import (
    Comparison,
    aligned,
    by_layer,
    chance_error,
    common_steps,
    compare,
    inner_errors,
    require_responsive,
)
from exportgate.metrics.fingerprint import OutputFingerprint, drift, odds_of, vector_of
from tests.answers import LOGITS, answer, noisy, off, reply


def named(found):
    return {metric.name: value for metric, value in found.metrics().items()}


def test_kl_by_hand():
    found = named(compare(answer(np.log([[0.5, 0.25, 0.25]])), answer(np.log([[0.25, 0.25, 0.5]]))))
    assert found["mean_kl"] == pytest.approx(0.25 * np.log(0.5) + 0.5 * np.log(2))
    assert (found["top1"], found["perplexity_ratio"]) == (0, pytest.approx(0.5))


@pytest.mark.parametrize(
    ("logits", "message"),
    [(np.zeros((0, 5)), "no position"), (np.ones((3, 5)), "same score"), (np.full((3, 5), np.nan), "not finite")],
)
def test_a_reference_that_proves_nothing_is_an_error(logits, message):
    with pytest.raises(GateError, match=message):
        require_responsive(answer(logits))


def test_a_reference_that_ignores_its_input_is_an_error():
    with pytest.raises(GateError, match="same output for any input"):
        require_responsive(answer(np.tile(LOGITS[0], (9, 1))))


@hypothesis.seed(0)
@hypothesis.settings(max_examples=60, deadline=None, database=None)
@hypothesis.given(strategies.integers(0, 999), strategies.floats(0, 3), strategies.floats(0.5, 20))
def test_metrics_have_their_properties(seed, size, factor):
    exact, other = answer(LOGITS[:9]), noisy(size, seed).first(9)
    same, found = named(compare(exact, exact)), named(compare(other, exact))
    assert (same["max_error"], same["mean_kl"], same["top1"]) == (0, 0, 1)
    assert 0 <= found["mean_error"] <= found["max_error"] + 1e-12
    assert found["mean_kl"] >= 0
    scaled = named(compare(answer(other.logits * factor), answer(exact.logits * factor)))
    assert scaled["max_error"] == pytest.approx(found["max_error"], abs=1e-5)
    shifted = named(compare(answer(other.logits + factor), exact))
    assert shifted["mean_kl"] == pytest.approx(found["mean_kl"], abs=1e-4)


def test_an_error_is_the_largest_gap_over_the_size_of_the_reference():
    found = compare(answer([[1, 8], [-1, 2], [3, 3]]), answer([[1, 7], [2, 2], [3, 3]]))
    assert found.errors.tolist() == [0.2, 1.5, 0]
    assert (named(found)["max_error"], named(found)["mean_error"]) == pytest.approx((1.5, 1.7 / 3))


@pytest.mark.parametrize(
    ("expected", "error"),
    [(answer([[0, 0], [20, 20]]), 1), (answer([[0, 0]]), 1000), (answer([[0, 0]], least_scale=4), 0.25)],
)
def test_a_position_of_zeros_borrows_a_scale(expected, error):
    assert compare(answer(expected.logits + 1), expected).errors[0] == pytest.approx(error)


def test_an_error_shows_whether_it_is_in_the_sketch_or_in_the_whole_logits():
    expected = replace(off(count=3), kept=np.array([2]), logits=np.array([[1.0, -1, 0]]), labels=np.array([-1]))
    found = compare(replace(expected, sketch=off([0.25, 0, 0], 3).sketch, logits=np.array([[1, -1, 0.5]])), expected)
    assert found.errors.tolist() == [0.25, 0, 0.5]
    assert set(named(found)) == {"max_error", "mean_error", "mean_kl", "top1"}
    assert compare(replace(expected, sketch=off(0.5, 3).sketch), expected).errors.tolist() == [0.5] * 3
    assert set(named(compare(off().sketch_only(), off().sketch_only()))) == {"max_error", "mean_error"}


def test_each_position_has_its_own_kl_and_top_token():
    found = compare(answer([[np.nan, 0], [0, 1000], [1000, 0], [0, 1]]), answer([[1, 0], [1000, 0], [1000, 0], [0, 1]]))
    assert found.kl.tolist() == [np.inf, 1000, 0, 0]
    assert found.errors[0] == np.inf
    assert found.agree[1:].tolist() == [False, True, True]
    assert np.isfinite(named(compare(answer([[0, 1000]]), answer([[1000, 0]])))["perplexity_ratio"])


def test_other_outputs_are_compared_too():
    def with_extras(hidden, logprob):
        return answer([[2, -2]], extras={"hidden": np.array([[8.0, hidden]]), "logprob": np.array([[logprob]])})

    for actual, output, error in [(with_extras(10, -0.5), "hidden", 0.25), (with_extras(8, -1.5), "logprob", 0.5)]:
        found = compare(actual, with_extras(8, -0.5))
        assert (found.output, found.errors.tolist()) == (output, [error])
    assert compare(off(1), replace(off(), output="embedding")).output == "embedding"


@pytest.mark.parametrize(
    "change", [{"logits": np.ones((2, 1))}, {"sketch": np.ones((1, 2))}, {"extras": {"hidden": np.ones((2, 1))}}]
)
def test_another_shape_is_refused_and_never_broadcast(change):
    expected = replace(off(), extras={"hidden": np.ones((2, 3))})
    with pytest.raises(Refused, match="and the reference's"):
        compare(replace(expected, **change), expected)


@pytest.mark.parametrize(
    "change",
    [{"logits": off(np.inf).logits}, {"sketch": off(np.nan).sketch}, {"extras": {"hidden": off(np.nan).sketch}}],
)
def test_nothing_is_compared_with_a_reference_that_is_not_finite(change):
    with pytest.raises(GateError, match="not finite"):
        compare(off(), replace(off(), **change))


def test_a_reference_responds_if_its_output_moves_by_a_thousandth_of_its_size():
    for logits in ([[1, 2]] * 2, [[1, 1], [2, 3], [4, 4]], [[100, -100], [100, -100], [100.2, -100]]):
        require_responsive(answer(logits))
    with pytest.raises(GateError, match="same output for any input"):
        require_responsive(answer([[100, -100], [100, -100], [100.05, -100]]))
    with pytest.raises(GateError, match="same score"):
        require_responsive(answer([[1, 1], [2, 2], [3, 3]]))


def test_chance_is_the_error_of_outputs_that_are_half_the_input_away():
    assert chance_error([off()]) == 2
    assert chance_error([off(count=1)]) == np.inf
    assert chance_error([answer([[1, -1]]), answer([[-1, 1]])]) == 2
    assert chance_error([answer([[1, -1]] * 3, least_scale=4), answer([[-1, 1]] * 3)]) == 0.5
    assert (
        chance_error([answer([[1, -1]] * 2), answer([[-2, 2]] * 2), answer([[4, -4]] * 2)])
        == (3 + 3 + 3 + 1.5 + 0.75 + 1.5) / 6
    )
    # Only the second answer has whole logits, and theirs is the larger error.
    whole = replace(answer([[2, 2]] * 2), logits=np.array([[0.0, 0], [0, 8]]))
    assert chance_error([answer([[1, 1]] * 2).sketch_only(), whole]) == (1 + 1 + 4 + 4) / 4


def test_where_the_error_is():
    found = replace(compare(off([0, 0.5, 2, 1], 4), off(count=4)), where=np.array([[0, 0], [0, 5], [1, 4], [2, 3]]))
    assert [found.first_over(limit) for limit in (0.25, 1, 9)] == [(2, 3), (1, 4), (1, 4)]
    assert found.by_position() == [[0, 0], [3, 1], [4, 2], [5, 0.5]]
    assert found.by_position(most=2) == [[0, 0], [3, 2]]
    assert replace(found, where=np.array([[0, 0], [1, 0], [2, 0], [3, 0]])).by_position()[2] == [2, 2]
    joined = Comparison.joined([found, compare(off(4.5, 1), off(count=1))])
    assert (named(joined)["mean_error"], len(joined.kl), len(joined.where)) == (1.6, 5, 5)


@pytest.mark.parametrize(
    ("ours", "theirs", "same", "compared"),
    [
        ([0, 1, 2], [0, 1, 2], 3, 3),
        ([0, 2, 2], [0, 1, 2], 1, 2),
        ([1], [0, 1], 0, 1),
        ([0], [0, 1], 1, 1),
        ([0, 1], [0], 1, 1),
    ],
)
def test_replies_are_compared_up_to_the_step_at_which_they_part(ours, theirs, same, compared):
    actual, expected = reply(np.eye(3)[ours]), reply(np.eye(3)[theirs])
    assert common_steps(actual, expected) == same
    assert [each.labels.tolist() for each in aligned(actual, expected)] == [ours[:compared], theirs[:compared]]


def test_forced_answers_are_compared_whole():
    assert len(aligned(replace(off(), labels=np.array([1, 1])), off())[0].where) == 2


def test_inner_values_align_at_their_ends():
    ones = np.ones((2, 2))
    ours = {"window": 5 * ones[:1], "nan": ones * np.nan, "wide": np.ones((2, 3)), "empty": ones[:0], "zero": 0 * ones}
    theirs = dict.fromkeys([*ours, "absent"], ones) | {"window": np.array([[9, 9], [9, 9], [4, 4]]), "zero": 0 * ones}
    assert inner_errors(ours, theirs) == {"window": 0.25, "nan": np.inf, "zero": 0}
    cached = {"cache 0.key": 1.0, "cache 0.value": 0.12345, "module layers.0.value": 2.0}
    assert by_layer(cached) == [["cache 0.value", 0.123]]
    assert by_layer(cached | {"module layers.0": 3.0}) == [["layers.0", 3]]


def test_a_fingerprint_is_short_and_never_changes():
    steps = odds_of(answer(1000 + np.log([[0.1, 0.4, 0.2, 0.2, 0.06, 0.04]] * 13))).split(" | ")
    assert steps == ["1:0.400 2:0.200 3:0.200 0:0.100 4:0.060"] * 12
    # The first and third numbers of RandomState(0), since only the direction of an embedding counts.
    vector = vector_of(np.array([0.5, 0])).split()
    assert (vector[:2], len(vector)) == (["1.764", "0.979"], 64)
    assert set(vector_of(np.zeros(2)).split()) == {"0.000"}


@pytest.mark.parametrize(
    ("old", "new", "moved"),
    [
        ("1:0.6 2:0.4", "1:0.6 2:0.4", 0),
        ("1:0.6 2:0.4 | 1:0.9 2:0.1", "1:0.8 2:0.2 | 1:0.5 2:0.5", 0.3),
        ("1:0.6 2:0.4 | 1:1 2:0", "2:0.6 1:0.4 | 2:1 1:0", 0.2),
        ("1:1 2:0 | 1:1 2:0", "1:1 2:0", 0),
        ("1:1 2:0", "3:1 4:0", 1),
        ("1:0.5 2:0.1", "1:0.5 3:0.1", 0),
        ("1:0.5 2:0.3", "1:0.6 3:0.1", (0.1 + 0.2 + 0.1) / 2),
    ],
)
def test_drift_is_the_share_of_probability_that_moved(old, new, moved):
    first, second = OutputFingerprint("", "", old), OutputFingerprint("", "", new)
    assert drift(first, second) == drift(second, first) == pytest.approx(moved)


@pytest.mark.parametrize(("new", "moved"), [("0.6 0.8", 0), ("0.4 0.3", 0.04), ("-3 -4", 1), ("0 0", 1), ("", 1)])
def test_drift_of_an_embedding_is_one_minus_the_cosine(new, moved):
    assert drift(OutputFingerprint("", "", vector="0.3 0.4"), OutputFingerprint("", "", vector=new)) == pytest.approx(
        moved
    )
