"""How far one answer is from another, on arrays alone."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from exportgate.core.errors import GateError
from exportgate.parity.comparison import compare, require_responsive
from tests.answers import LOGITS, answer, noisy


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
