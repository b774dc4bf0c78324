"""The limits that turn an error into a verdict, on arrays alone."""

import numpy as np
import pytest

from exportgate.core.errors import GateError
from exportgate.core.precision import EXACT, Precision, Rounding
from exportgate.judge.near_ties import TIE_GAP, near_tie
from exportgate.judge.tolerances import USUAL_ERROR, Tolerances, is_noise, largest_error
from exportgate.metrics.comparison import compare
from exportgate.metrics.measure import MAX_ERROR, MEAN_ERROR, MEAN_KL, TOP1, Measure, Metric
from exportgate.metrics.token_choice import TokenChoice
from exportgate.plan.sides import ReferenceSide
from exportgate.scoring.budget_measures import budget_measures
from tests.answers import LOGITS, NATURAL, OTHER, answer, noisy, off
from tests.judging import Rounds, make_setup


class Rules:
    """The tolerances of a precision, where the reference and the artifact answer as two functions say."""

    def __init__(self, precision, reference, artifact=None, redraws=True):
        def respond(request):
            if isinstance(request.side, ReferenceSide):
                return reference(request.probe, request.side.rounding)
            return artifact(request.probe)

        self.rounds = Rounds(respond)
        self.tolerances = Tolerances(make_setup(precision).original, self.rounds.answers, redraws)

    def against_reference(self, probe, found):
        return self.rounds.settle(lambda _: self.tolerances.against_reference(probe, found))

    def against_itself(self, probe, found):
        return self.rounds.settle(lambda _: self.tolerances.against_itself(probe, found))

    def on_natural_input(self):
        return self.rounds.settle(lambda _: self.tolerances.on_natural_input())

    def tie(self, scores, token):
        error_limit = largest_error(self.against_reference(OTHER, compare(off(), off())))
        return near_tie(TokenChoice.among(np.array(scores, np.float32), token), error_limit)


def holds(actual, twin=None, precision="int8"):
    stated = Precision(precision, Rounding(precision)) if twin else Precision()
    rules = Rules(stated, lambda probe, rounding: answer(LOGITS) if rounding == EXACT else twin, None)
    return all(measure.holds for measure in rules.against_reference(NATURAL, compare(actual, answer(LOGITS))))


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
    rules = Rules(Precision("int4", None), lambda probe, rounding: answer(LOGITS), lambda probe: unrelated)
    assert not all(measure.holds for measure in rules.against_reference(NATURAL, compare(unrelated, answer(LOGITS))))


def test_a_near_miss_passes_only_if_another_draw_of_the_rounding_shows_it_too():
    def passes(actual, second, probe=OTHER):
        def reference(probe, rounding):
            return answer(LOGITS) if rounding == EXACT else second if rounding.draw else noisy(0.02, seed=2)

        rules = Rules(Precision("int8", Rounding("int8")), reference, None)
        return all(measure.holds for measure in rules.against_reference(probe, compare(actual, answer(LOGITS))))

    assert passes(noisy(0.06), second=noisy(0.06, seed=3))
    assert not passes(noisy(0.06), second=noisy(0.02, seed=3))
    assert not passes(noisy(0.06), second=noisy(0.06, seed=3), probe=NATURAL), "natural text got a second chance"
    assert not passes(noisy(0.5), second=noisy(0.5, seed=3))


INT4, UNKNOWN = Precision("int4", Rounding("int4")), Precision("int4", None)


def rules_with(error, precision=INT4):
    """Its twin, or with none its artifact, has this error. That of unrelated outputs is 2."""
    return Rules(precision, lambda probe, rounding: off(error * (rounding != EXACT)), lambda probe: off(error))


def limits(measures):
    return {measure.metric: measure.limit for measure in measures}


def test_fp32_has_fixed_limits_and_a_mean_needs_sixteen_positions():
    rules = rules_with(0, Precision())
    assert limits(rules.against_reference(OTHER, compare(off(0, 16), off(0, 16)))) == {
        MAX_ERROR: 1e-3,
        MEAN_ERROR: 2e-4,
        MEAN_KL: 1e-7,
    }
    assert limits(rules.against_reference(OTHER, compare(off(0, 15), off(0, 15)))) == {MAX_ERROR: 1e-3}
    assert [is_noise(compare(off(error), off())) for error in (9e-4, 11e-4)] == [True, False]


@pytest.mark.parametrize(
    ("precision", "error", "count", "limit", "doubt"),
    [
        (INT4, 0.1, 16, 2.5 * 0.1, 1.05),
        (INT4, 0.1, 15, 4 * 0.1, 1.05),
        (INT4, 0.8, 128, (0.8 + 2) / 2, 1.4),
        (INT4, 0.8, 127, 0.8 * 2, 1.4),
        (INT4, 1.5, 128, 1.4 * 1.5, 1.6),
        (INT4, 1.21, 121, (1.4 + 1 / 11) * 1.21, 1.6),
        (INT4, 1, 4, 1.4 + 1 / 2, 1.5),
        (UNKNOWN, 0.8, 1, 4 * 0.8, 1.4),
        (UNKNOWN, 0.8, 127, 2.5 * 0.8, 1.4),
        (UNKNOWN, 0.8, 128, (0.8 + 2) / 2, 1.4),
    ],
)
def test_the_mean_error_is_held_to_its_margin_and_short_of_chance(precision, error, count, limit, doubt):
    found = compare(off(0.5, count), off(0, count))
    measures = {measure.metric: measure for measure in rules_with(error, precision).against_reference(NATURAL, found)}
    assert measures[MAX_ERROR].limit == pytest.approx(4 * error, rel=1e-5)
    mean = measures[MEAN_ERROR]
    assert (mean.value, mean.limit, mean.doubt) == pytest.approx((0.5, limit, doubt), rel=1e-5)
    assert "int4" in mean.basis


def test_kl_may_be_six_times_the_twins():
    def reference(probe, rounding):
        return answer(LOGITS) if rounding == EXACT else noisy(0.1)

    found = compare(noisy(0.1), answer(LOGITS))
    assert limits(Rules(INT4, reference, None).against_reference(OTHER, found))[MEAN_KL] == 6 * found.kl.mean()


def test_a_twin_with_no_logits_explains_no_kl():
    rules = Rules(INT4, lambda probe, rounding: off(0.1 * (rounding != EXACT)).sketch_only(), None)
    assert limits(rules.against_reference(OTHER, compare(off(0, 16), off(0, 16))))[MEAN_KL] == 1e-7


def test_noise_is_no_fault_even_where_every_position_is_alike():
    rules = Rules(INT4, lambda probe, rounding: answer([[1, -1]] * 2), None)
    assert all(
        each.holds and not each.in_doubt
        for each in rules.against_reference(NATURAL, compare(off(1e-4, 16), off(0, 16)))
    )


@pytest.mark.parametrize(("error", "collapsed"), [(1.55, False), (1.65, True)])
def test_with_no_twin_an_artifact_near_chance_has_collapsed(error, collapsed):
    over = [measure for measure in rules_with(error, UNKNOWN).on_natural_input() if not measure.holds]
    assert limits(over) == ({USUAL_ERROR: 1.6} if collapsed else {})


@pytest.mark.parametrize("errors", [{NATURAL: 0.25, OTHER: 0.125}, {NATURAL: 0.125, OTHER: 0.25}])
def test_the_prediction_is_the_worse_of_the_probes_and_that_of_natural_input(errors):
    rules = Rules(INT4, lambda probe, rounding: off(errors[probe] * (rounding == INT4.twin)), None)
    assert limits(rules.against_reference(OTHER, compare(off(), off())))[MAX_ERROR] == 1


@pytest.mark.parametrize(
    ("precision", "error", "redraws", "draws"),
    [
        (INT4, 0.125, True, 0),
        (INT4, 0.13, True, 6),
        (INT4, 0.375, True, 6),
        (INT4, 0.38, True, 0),
        (INT4, 0.13, False, 0),
        (Precision(), 2e-3, True, 6),
    ],
)
def test_only_an_error_up_to_three_times_the_limit_gets_six_more_draws(precision, error, redraws, draws):
    asked = []

    def reference(probe, rounding):
        asked.extend([(probe, rounding)] if rounding.draw else [])
        return off(1 / 32 * (rounding.weights == "int4"))

    Rules(precision, reference, None, redraws).against_reference(OTHER, compare(off(error), off()))
    assert asked == [(OTHER, Rounding(precision.twin.weights, draw=draw + 1)) for draw in range(draws)]


@pytest.mark.parametrize(
    ("precision", "limit"),
    [
        (INT4, 1e-3),
        (Precision("int4", Rounding("int4", None, "fp16")), 0.5),
        (Precision("int4", None, "fp16"), 0.5),
        (UNKNOWN, 2),
    ],
)
def test_against_itself_rounded_weights_excuse_nothing(precision, limit):
    def reference(probe, rounding):
        return off({EXACT: 0, Rounding(activations="fp16"): 0.125}.get(rounding, 0.25) * (probe == OTHER))

    rules = Rules(precision, reference, lambda probe: off(0.5))
    assert limits(rules.against_itself(OTHER, compare(off(), off())))[MAX_ERROR] == limit


@pytest.mark.parametrize(
    ("error", "token", "gap", "verdict"),
    [
        (0.8, 1, 1, "near-tie"),
        (0.8, 2, 4, "in doubt"),
        (0.8, 6, 20, "fault"),
        (0.8, 7, np.inf, "fault"),
        (0.01, 1, 1, "fault"),
    ],
)
def test_only_a_token_close_to_the_top_is_a_near_tie_however_lossy_the_twin(error, token, gap, verdict):
    scores, unit = [10, 9, 6, 0, -7, -8, -10], (430 / 7) ** 0.5
    tie = rules_with(error).tie(scores, token)
    limit = min(2 * 4 * error, 10 / unit)
    assert (tie.metric, tie.value, tie.limit, tie.doubt) == (
        TIE_GAP,
        pytest.approx(gap / unit),
        pytest.approx(limit, rel=1e-4),
        pytest.approx(np.log(20) / unit),
    )
    assert ("fault" if not tie.holds else "in doubt" if tie.in_doubt else "near-tie") == verdict


def test_tokens_that_the_settings_rule_out_are_no_near_tie_and_set_no_scale():
    scores = np.array([4, -np.inf, 3, -np.inf, 0])
    assert TokenChoice.among(scores, 2) == TokenChoice(2, 0, 1, 1, pytest.approx((25 / 3) ** 0.5))
    assert not near_tie(TokenChoice.among(scores, 1), np.inf).holds


def test_among_flat_scores_a_near_tie_is_within_half_the_way_to_the_median():
    tie = rules_with(0.8).tie([0.5, 0.5, 0.25, -0.5, -0.5], 1)
    assert (tie.value, tie.doubt) == (0, pytest.approx(tie.limit / 2))
    assert tie.limit == pytest.approx(0.25 / (1.0625 / 5) ** 0.5)


def verdicts(precision, count, seeds, noise=0.25, columns=256):
    """For an artifact with the twin's noise, and for one with unrelated logits. This noise is an error of 0.8."""
    draw = np.random.default_rng(count).normal
    natural = draw(size=(200, columns))
    lossy = answer(natural + noise * draw(size=natural.shape)).sketch_only()
    for _ in range(seeds):
        right, twin, sound, unrelated = draw(size=(4, count, columns))
        answers = {
            (NATURAL, True): answer(natural),
            (NATURAL, False): lossy,
            (OTHER, True): answer(right),
            (OTHER, False): answer(right + noise * twin),
        }
        ask = lambda probe, rounding: answers[probe, rounding == EXACT].sketch_only()  # noqa: B023, E731
        rules, found = Rules(precision, ask, lambda probe: lossy), []
        for logits in (right + noise * sound, unrelated):
            measures = rules.against_reference(OTHER, compare(answer(logits).sketch_only(), ask(OTHER, EXACT)))
            found.append(all(each.holds and not each.in_doubt for each in measures))
        yield tuple(found)


@pytest.mark.parametrize("precision", [INT4, UNKNOWN])
@pytest.mark.parametrize("count", [1, 8, 40, 200])
def test_at_any_length_a_lossy_artifact_passes_and_unrelated_logits_do_not(precision, count):
    assert set(verdicts(precision, count, seeds=20)) == {(True, False)}


@pytest.mark.parametrize(
    ("best", "value", "limit", "load"),
    [
        (0, 1, 4, 0.25),
        (0, 4, 4, 1),
        (0, 0, 0, 0),
        (0, 1e-9, 0, np.inf),
        (0, 0.25, 0.125, 2),
        (0, np.inf, np.inf, np.inf),
        (1, 0.5, 0.75, 2),
        (1, 1, 0.75, 0),
        (1, np.nan, 0.75, np.inf),
        (np.inf, 0.5, 2, 4),
        (np.inf, 0, 2, np.inf),
        (np.inf, np.nan, 2, np.inf),
    ],
)
@pytest.mark.parametrize("name", ["top1", "speedup", "max_error"])
def test_which_way_is_better_comes_from_the_metric_whatever_its_name(name, best, value, limit, load):
    measure = Measure(Metric(name, best), value, limit, "why")
    assert (measure.fraction_used, measure.holds, measure.in_doubt) == (load, load <= 1, False)
    assert f", {'under' if best else 'over'} the limit of {limit:.3g} (why)" in str(measure)


def test_a_value_is_in_doubt_only_past_the_mark():
    assert [Measure(MAX_ERROR, value, 9, doubt=2).in_doubt for value in (1, 2, 3, np.nan)] == [False, False, True, True]
    assert [Measure(TOP1, value, 0, doubt=0.5).in_doubt for value in (0.6, 0.4)] == [False, True]
    assert Measure(MAX_ERROR, 1, 9, doubt=0).in_doubt


@pytest.mark.parametrize(
    ("count", "own", "precision", "expected"),
    [
        (128, {}, "int8", {MEAN_KL: 0.02, TOP1: 0.9}),
        (100, {}, "int8", {MEAN_KL: 0.02, TOP1: 0.9 - 3 * 0.03 - 0.01}),
        (1, {}, "int4", {MEAN_KL: 0.25, TOP1: 0}),
        (1, {"min_top1": 0.95, "size_mb": 3}, "fp32", {MEAN_KL: 1e-6, TOP1: 0.95}),
        (1, {"max_kl": 0.5}, None, {MEAN_KL: 0.5}),
    ],
)
def test_only_a_default_budget_allows_for_few_positions(count, own, precision, expected):
    values = {MEAN_KL: 0.1, TOP1: 0.8, MAX_ERROR: 9}
    measures = budget_measures([MAX_ERROR, MEAN_KL, TOP1], values, count, own, precision)
    assert limits(measures) == pytest.approx(expected)
    assert all(each.value == values[each.metric] for each in measures)
    assert all(each.basis.startswith("your" if each.metric.budget in own else "the default") for each in measures)


def test_a_budget_that_cannot_be_measured_is_an_error():
    assert budget_measures([TOP1], {}, 1, {}, "fp32") == []
    with pytest.raises(GateError, match="too few inputs to measure min_top1"):
        budget_measures([MEAN_KL, TOP1], {MEAN_KL: 0}, 1, {"min_top1": 1, "max_kl": 1}, "fp32")
