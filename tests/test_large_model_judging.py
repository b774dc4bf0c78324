"""What a large model is spared: its twin on most probes, and most of the judging texts. No verdict may suffer."""

from dataclasses import replace

import numpy as np
import pytest

from exportgate.core.errors import Inconclusive
from exportgate.core.precision import Precision, Rounding
from exportgate.judge.evidence import Evidence
from exportgate.judge.generation import generates_alike
from exportgate.judge.larger_samples import growing_samples
from exportgate.judge.matching import matches_reference
from exportgate.judge.proving import Prove
from exportgate.judge.quality_report import advice
from exportgate.metrics.measure import MEAN_KL
from exportgate.metrics.odds import Losses, Odds
from exportgate.pipelines.facts import Parameters
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import TokenPlan
from exportgate.plan import asks, early_look
from exportgate.plan.answers import Answers
from exportgate.plan.pairing import LARGE_MODEL
from exportgate.plan.probe_requests import Feed, LossesAgainst, NextTokenOdds
from exportgate.plan.readings import PredictCosts, ReadJudgingTexts
from exportgate.plan.setup import Quantisation
from exportgate.plan.sides import ARTIFACT, REFERENCE, ReferenceSide
from exportgate.probes.judging_reader import JudgingText, early_sample, usual_sample
from exportgate.scoring.scores import score_passages
from tests.answers import LOGITS, NATURAL, OTHER, answer, noisy, off
from tests.judging import FACTS, PROBES, Rounds, make_setup
from tests.test_judge import PROMPT, picking

INT4 = Precision("int4", Rounding("int4"))
TWIN = ReferenceSide(INT4.twin)
TEXTS = tuple(JudgingText(kind, f"{kind} {n}", (n + 1,) * 200) for kind in "abcde" for n in range(16))


def of_size(parameters):
    return replace(FACTS, parameters=Parameters(parameters, 0, parameters, ()))


def verdict(parameters, check, probe, ours, theirs, twin_errors):
    """Return how a check ends, and the probes that a twin was asked."""

    def respond(request):
        if request.side == ARTIFACT:
            return ours
        right = theirs if request.probe == probe else off()
        error = 0 if request.side == REFERENCE else twin_errors[request.probe != NATURAL]
        return replace(right, sketch=right.sketch + error)

    rounds = Rounds(respond)
    prove = Prove(make_setup(INT4, of_size(parameters)), rounds.settle, Evidence())
    try:
        prove(check, [probe])
        prove.evidence.require_proof()
        ending = "passed"
    except AssertionError:
        ending = "failed"
    except Inconclusive:
        ending = "inconclusive"
    return ending, {request.probe for request in rounds.asked if request.side == TWIN}


@pytest.mark.parametrize("error", [0.001, 0.03, 0.1, 0.3, 1, 5])
@pytest.mark.parametrize("twin_errors", [(0.01, 0.001), (0.01, 0.05), (0.01, 0.8), (0.8, 0.01)])
def test_a_large_model_gets_the_verdict_of_a_small_one(error, twin_errors):
    case = matches_reference, OTHER, off(error), off(), twin_errors
    assert verdict(LARGE_MODEL + 1, *case)[0] == verdict(1, *case)[0]


@pytest.mark.parametrize(
    ("error", "ending", "asked"),
    [(0.03, "passed", {NATURAL}), (0.1, "passed", {NATURAL, OTHER}), (5, "failed", {NATURAL, OTHER})],
)
def test_its_twin_gets_a_probe_only_if_the_limits_from_natural_input_are_too_tight(error, ending, asked):
    assert verdict(LARGE_MODEL + 1, matches_reference, OTHER, off(error), off(), (0.01, 0.05)) == (ending, asked)


@pytest.mark.parametrize(
    ("twin_errors", "ending", "prompt_is_asked"),
    [((0.8, 0), "passed", False), ((0, 0.8), "passed", True), ((0, 0), "failed", True)],
)
def test_a_tie_that_natural_input_does_not_explain_is_put_to_the_twin(twin_errors, ending, prompt_is_asked):
    found, asked = verdict(LARGE_MODEL + 1, generates_alike, PROMPT, picking(0, 1), picking(0, 0), twin_errors)
    assert (found, PROMPT.forced() in asked) == (ending, prompt_is_asked)


@pytest.mark.parametrize(
    ("parameters", "is_moe", "is_planned"), [(1, False, True), (LARGE_MODEL + 1, True, True), (10**9, False, False)]
)
def test_the_twin_is_planned_for_each_probe_unless_it_is_deferred(parameters, is_moe, is_planned):
    probes = replace(PROBES, groups={**PROBES.groups, "text": (OTHER,)})
    setup = make_setup(INT4, of_size(parameters), probes, is_moe=is_moe)
    planned = {request.probe for request in asks.against_reference("text").requests(setup) if request.side == TWIN}
    assert planned == ({NATURAL, OTHER} if is_planned else {NATURAL})


@pytest.mark.parametrize(
    ("parameters", "precision", "budgets", "count"),
    [
        (7e9, INT4, {}, 10),
        (2e9, INT4, {}, 0),
        (7e9, Precision(), {}, 0),
        (7e9, INT4, {"max_kind_kl": 1}, 0),
        (7e9, INT4, {"max_p99_kl": 1}, 0),
    ],
)
def test_only_a_very_large_rounded_model_gets_an_early_look(parameters, precision, budgets, count):
    setup = make_setup(precision, of_size(int(parameters)))
    texts = early_look.early_texts(setup.source, setup.original, budgets, Answers({ReadJudgingTexts(): TEXTS}))
    assert len(texts) == count
    assert set(texts) <= set(usual_sample(TEXTS))


def test_the_early_look_is_planned_has_twice_the_interval_and_leads_on_to_the_usual_samples():
    natural = Probe("natural", plan=TokenPlan.of([1] * len(LOGITS), keep=len(LOGITS)))
    probes = replace(PROBES, groups={"natural": (natural,), "scored": (natural,)})
    setup = make_setup(INT4, of_size(7 * 10**9), probes, early_texts=tuple(early_sample(TEXTS)))

    def respond(request):
        match request:
            case ReadJudgingTexts():
                return TEXTS
            case Feed():
                return answer(LOGITS)
            case NextTokenOdds():
                return Odds.of(answer(LOGITS))
            case LossesAgainst():
                return Losses.estimated(noisy(0.1 + 0.02 * request.probe.plan.rows[0][0]), request.odds)

    rounds = Rounds(respond)
    early = rounds.settle(lambda answers: next(growing_samples(setup, answers, [natural])))
    asked = {request for request in rounds.asked if isinstance(request, NextTokenOdds)}
    assert asked == set(asks.EARLY_LOOK.requests(setup))
    plain, value = score_passages(early.passages).intervals[MEAN_KL], early.values[MEAN_KL]
    assert plain[0] < value < plain[1]
    np.testing.assert_allclose(np.subtract(early.intervals[MEAN_KL], value), 2 * np.subtract(plain, value))
    samples = rounds.settle(lambda answers: list(growing_samples(setup, answers, [natural])))
    assert [sample.inputs for sample in samples] == [10, 25, 80]


@pytest.mark.parametrize(("parameters", "is_measured"), [(2 * 10**9, True), (7 * 10**9, False)])
def test_a_very_large_model_over_its_budget_is_not_held_up_to_find_its_costliest_modules(parameters, is_measured):
    setup = make_setup(INT4, of_size(parameters), quantisation=Quantisation(None, "onnx-auto"))
    rounds = Rounds(lambda request: {"head.weight": 1.0})
    said = " ".join(rounds.settle(lambda answers: advice(setup, answers)))
    assert rounds.asked == ([PredictCosts(INT4.twin)] if is_measured else [])
    assert ("head (100%)" in said) == is_measured
    assert "onnx-auto" in said
