"""The limits that turn an error into a verdict, on arrays alone."""

import numpy as np
import pytest

from exportgate.core.precision import EXACT, Precision, Rounding
from exportgate.parity.comparison import compare
from exportgate.parity.metrics import Measure, Metric
from exportgate.parity.policy import Policy
from tests.answers import LOGITS, NATURAL, OTHER, answer, noisy


def holds(actual, twin=None, precision="int8"):
    stated = Precision(precision, Rounding(precision)) if twin else Precision()
    policy = Policy(stated, [NATURAL], lambda probe, rounding: answer(LOGITS) if rounding == EXACT else twin, None)
    return all(measure.holds for measure in policy.broken(NATURAL, compare(actual, answer(LOGITS))))


def test_fp32_allows_noise_and_no_shift():
    assert holds(noisy(1e-5))
    assert not holds(answer(LOGITS + 0.01))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_value_that_is_not_finite_fails(value):
    logits = LOGITS.copy()
    logits[7, 7] = value
    assert not holds(answer(logits))
    assert not Measure(Metric("any"), np.nan, 1).holds


def test_a_twin_explains_error_of_its_own_size_only():
    assert holds(noisy(0.02), twin=noisy(0.02, seed=2))
    assert not holds(noisy(0.08), twin=noisy(0.02, seed=2))


def test_unrelated_logits_fail_however_lossy_the_twin():
    assert holds(noisy(0.8), twin=noisy(0.8, seed=2), precision="int4")
    assert not holds(answer(LOGITS[::-1]), twin=noisy(0.8, seed=2), precision="int4")


def test_unrelated_logits_fail_with_no_twin_too():
    unrelated = answer(LOGITS[::-1])
    policy = Policy(Precision("int4", None), [NATURAL], lambda probe, rounding: answer(LOGITS), lambda probe: unrelated)
    assert not all(measure.holds for measure in policy.broken(NATURAL, compare(unrelated, answer(LOGITS))))


def test_a_near_miss_passes_only_if_another_draw_of_the_rounding_shows_it_too():
    def passes(actual, second, probe=OTHER):
        def reference(probe, rounding):
            return answer(LOGITS) if rounding == EXACT else second if rounding.draw else noisy(0.02, seed=2)

        policy = Policy(Precision("int8", Rounding("int8")), [NATURAL], reference, None)
        return all(measure.holds for measure in policy.broken(probe, compare(actual, answer(LOGITS))))

    assert passes(noisy(0.06), second=noisy(0.06, seed=3))
    assert not passes(noisy(0.06), second=noisy(0.02, seed=3))
    assert not passes(noisy(0.06), second=noisy(0.06, seed=3), probe=NATURAL), "natural text got a second chance"
    assert not passes(noisy(0.5), second=noisy(0.5, seed=3))
