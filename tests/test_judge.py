"""What the judge makes of answers that are written by hand, and what a check needs in order to pass."""

from dataclasses import replace
from types import SimpleNamespace as Fake

import numpy as np
import pytest

from exportgate.checks.diagnosis import Mismatch
from exportgate.checks.judge import Judge
from exportgate.core.errors import GateError, Inconclusive, NotApplicable, NotChecked, OnlyMeasured, Refused
from exportgate.core.findings import Findings
from exportgate.core.precision import EXACT, Precision, Rounding
from exportgate.judge.evidence import Evidence
from exportgate.metrics.measure import MAX_ERROR, MEAN_KL, TOP1, Measure, Metric
from exportgate.pipelines.facts import DecoderFacts
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD, TokenPlan
from exportgate.probes.groups import Probes
from exportgate.run.answers import Answers
from exportgate.tasks.base import Score
from tests.answers import NATURAL, OTHER, answer, off, reply

DECODER = DecoderFacts(7, (), stop_ids=(1,), cache={"0.key": (1, 2)})
PADDED = Probe("padded", plan=TokenPlan.of([PAD, 3, 4]))
PROMPT = Probe("a prompt", plan=replace(TokenPlan.of([5]), generate=3))
SCORES = np.array([10.0, 9, 6, 0, -7, -8, -10])


def judging(ours=None, theirs=None, twin=0, precision=None, decoder=DECODER, caches=None, **more):
    """Each side answers `off()` unless its mapping says otherwise. `twin` is the error of int4's rounding."""

    def replay(probe):
        if isinstance(found := (ours or {}).get(probe, off()), Exception):
            raise found
        return found

    def reference(probe, rounding=EXACT):
        assert isinstance(probe, Probe)
        right = (theirs or {}).get(probe, off())
        shift = more.get("redrawn", twin) if rounding.draw else twin if rounding.weights == "int4" else 0
        return replace(right, sketch=right.sketch + shift)

    head = Fake(metrics=more.get("metrics", (MEAN_KL, TOP1)), score=lambda _: Score(more.get("values", {})))
    head.reads_on = False
    facts = Fake(decoder=decoder, encoder=None, samples=Fake(own=()), notes=())
    source = Fake(facts=facts, task=Fake(head=head), checkpoint=None, is_moe=False)
    groups = {"natural": (NATURAL,), "scored": (NATURAL,)} | dict.fromkeys(
        ["prompts", "stepwise", "batched", "long"], ()
    )
    runner = Fake(replay=replay, cache=(caches or {}).get)
    precision = precision or (Precision("int4", Rounding("int4")) if twin else Precision())
    original = Fake(answer=reference, lacks=lambda *_: False, name="the reference")
    probes = Probes(groups, NATURAL, Fake(inputs_cut=0, longest=40))
    answers = Answers(source, probes, original, runner, precision, lambda: None)
    cell = Fake(model=Fake(source=Fake(miniature=more.get("miniature"))))
    artifact = Fake(wiring=Fake(decoder=Fake(stateful=more.get("stateful", False))))
    run = Fake(answers=answers, runner=runner, cell=cell, artifact=artifact, budgets=more.get("budgets", {}))
    run.stored, cell.target, artifact.precision = None, None, precision
    run.closest = [more.get("exact_twin", answers)]
    return Judge(run, evidence := Evidence()), evidence


def assert_inconclusive(evidence, why):
    with pytest.raises(Inconclusive, match=why):
        evidence.require_proof()


def assert_proven(evidence, compared):
    evidence.require_proof()
    assert evidence.compared == compared


def test_each_metric_keeps_its_worst_value_and_the_check_its_tightest_measure():
    evidence, share, tight = Evidence(), Metric("error", 1), Measure(TOP1, 0.5, 0.25)
    evidence.add(2, {MAX_ERROR: 3, share: 0.5}, [Measure(MAX_ERROR, 3, 30)])
    evidence.add(3, {MAX_ERROR: 1, share: 0.25}, [tight])
    evidence.record(size=1)
    evidence.add(0, {share: 0.75}, [Measure(MAX_ERROR, 1, 30)])
    assert evidence == Evidence(5, {"max_error": 3, "error": 0.25, "size": 1}, tight)


def test_assert_none_counts_what_it_was_given():
    judge, evidence = judging()
    judge.assert_none(Findings(0))
    judge.assert_within()
    with pytest.raises(GateError, match="nothing to compare"):
        evidence.require_proof()
    judge.assert_none(Findings(3))
    judge.assert_within(Measure(MAX_ERROR, 1, 2), Measure(TOP1, 1, 1))
    assert_proven(evidence, 5)
    assert (evidence.metrics, evidence.worst.fraction_used) == ({"max_error": 1, "top1": 1}, 0.5)
    judge.assert_none(Findings(1, doubt="unseen"))
    judge.assert_none(Findings(1))
    assert_inconclusive(evidence, "unseen")


@pytest.mark.parametrize(
    ("problems", "message"), [("a", "a"), ("abcd", "a\nb\nc\nd"), ("abcde", "a\nb\nc\nd\n... and 1 more")]
)
def test_any_problem_fails(problems, message):
    with pytest.raises(AssertionError) as failure:
        judging()[0].assert_none(Findings(9, list(problems)))
    assert str(failure.value) == message


def test_a_match_counts_every_position_and_keeps_the_curve_of_the_worst_probe():
    judge, evidence = judging({NATURAL: off([0, 0.25])}, twin=0.125)
    judge.assert_matches_reference([OTHER, NATURAL, PADDED])
    assert_proven(evidence, 6)
    assert (evidence.metrics["cases"], evidence.metrics["max_error"]) == (3, 0.25)
    assert evidence.details["by_position"] == {"probe": "natural", "limit": 0.5, "points": [[0, 0], [1, 0.25]]}


@pytest.mark.parametrize(
    ("ours", "message", "first"),
    [
        (off([0.01, 1]), "differ from the reference's: max_error is 1,", (0, 0)),
        (off([9, np.nan]), "NaN or infinity in logits", (0, 1)),
        (Refused("it raised"), "It raised", None),
    ],
)
def test_a_wrong_answer_to_any_probe_fails_and_can_be_tried_again(ours, message, first):
    judge, evidence = judging({OTHER: ours})
    with pytest.raises(Mismatch, match=message) as failure:
        judge.assert_matches_reference([NATURAL, OTHER])
    mismatch, compared = failure.value, evidence.compared
    assert mismatch.attempt(mismatch.probe, judge._run.runner).first == first
    assert mismatch.attempt(mismatch.probe, Fake(replay=lambda probe: off())) is None
    assert (mismatch.probe, evidence.compared) == (OTHER, compared)


def test_an_exact_twin_is_the_reference_and_the_original_is_asked_too_on_request():
    # The artifact is 0.5 off the original, which int4 explains, and 0.01 off its own weights, which nothing does.
    twin = judging({OTHER: off(0.5)}, {OTHER: off(0.49)})[0]._run.answers
    with pytest.raises(Mismatch, match=r"over the limit of 0\.001"):
        judging({OTHER: off(0.5)}, twin=0.25, exact_twin=twin)[0].assert_matches_reference([OTHER])
    twin = judging({OTHER: off(9)}, {OTHER: off(9)})[0]._run.answers
    judge, _ = judging({OTHER: off(9)}, twin=0.125, exact_twin=twin)
    judge.assert_matches_reference([OTHER])
    with pytest.raises(Mismatch, match="max_error is 9"):
        judge.assert_matches_reference([OTHER], original_too=True)


def test_far_positions_are_not_checked_if_no_probe_reaches_them():
    far = Probe("far", plan=replace(OTHER.plan, gaps=(0, 5000)))
    with pytest.raises(NotChecked, match="positions past 40"):
        judging()[0].assert_matches_far_off([])
    with pytest.raises(Mismatch):
        judging({far: off(1)})[0].assert_matches_far_off([far])
    judge, evidence = judging({far: off(1)}, {far: off(1)})
    judge.assert_matches_far_off([far])
    assert_proven(evidence, 2)


def test_a_graph_that_ignores_gaps_gets_a_real_long_input_or_is_inconclusive(monkeypatch):
    far = Probe("far", plan=replace(OTHER.plan, gaps=(0, 5000)))
    monkeypatch.setattr(Judge, "_far_without_gaps", lambda _: [PADDED])
    judge, evidence = judging()
    judge.assert_matches_far_off([far])
    assert_proven(evidence, 2)
    with pytest.raises(Mismatch):
        judging({PADDED: off(1)})[0].assert_matches_far_off([far])
    monkeypatch.setattr(Judge, "_far_without_gaps", lambda _: [])
    with pytest.raises(Inconclusive, match="does not read them"):
        judging()[0].assert_matches_far_off([far])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_twin_that_overflows_sets_no_limit():
    judge, evidence = judging({OTHER: off(0.25)}, twin=np.inf)
    judge.assert_matches_reference([OTHER])
    assert_inconclusive(evidence, "overflows")


def test_a_window_that_has_begun_to_move_is_not_taken_for_a_changed_past():
    longer = Probe("longer", plan=TokenPlan.of([1, 2, 3, 4]))
    seen = {NATURAL: {"0.key": np.ones((2, 2))}, longer: {"0.key": np.zeros((3, 2))}}
    judge, evidence = judging(caches=seen, decoder=replace(DECODER, boundaries=((4, "window"),)))
    judge.assert_cache_keeps_its_past([NATURAL, longer])
    assert (evidence.doubts, evidence.not_checked) == ([], ["its cache's earlier entries, which a window of 4 moves"])
    judge, evidence = judging(caches=seen, decoder=replace(DECODER, boundaries=((5, "window"),)), stateful=True)
    judge.assert_cache_keeps_its_past([NATURAL, longer])
    assert_inconclusive(evidence, "no tensor of its cache")


def test_only_a_cache_that_the_runtime_keeps_inside_is_not_checked():
    unseen = {NATURAL: {}, OTHER: {}}
    judge, evidence = judging(caches=unseen, stateful=True)
    judge.assert_cache_keeps_its_past([NATURAL, OTHER])
    judge.assert_padding_leaves_state([NATURAL, OTHER, OTHER])
    assert (evidence.doubts, len(evidence.not_checked)) == ([], 2)
    judge, evidence = judging(caches=unseen)
    judge.assert_padding_leaves_state([NATURAL, OTHER])
    assert_inconclusive(evidence, "recurrent state was not seen")


def test_a_near_miss_gets_more_twins_except_while_shrinking():
    judge, evidence = judging({OTHER: off(0.75), PADDED: off(9)}, twin=0.125, redrawn=0.25)
    judge.assert_matches_reference([OTHER])
    assert_proven(evidence, 2)
    with pytest.raises(Mismatch) as failure:
        judge.assert_matches_reference([PADDED])
    assert failure.value.attempt(OTHER, judge._run.runner)


def test_an_error_near_chance_that_the_twin_explains_is_inconclusive():
    judge, evidence = judging({OTHER: off(1.5)}, twin=0.8)
    judge.assert_matches_reference([OTHER, NATURAL])
    judge.assert_within_budget([NATURAL])
    assert_inconclusive(evidence, "On other, its error is near that of unrelated outputs")


def test_against_itself_only_the_effect_of_the_plan_counts():
    (row,) = PADDED.rows_alone()
    judge, evidence = judging({PADDED: off(0.5), row: off(0.5)}, twin=0.5)
    judge.assert_matches_itself([PADDED])
    assert_proven(evidence, 2)
    for ours, message in [({PADDED: off(0.01)}, "its own when fed plainly"), ({row: off([0, np.nan])}, "not finite")]:
        with pytest.raises(Mismatch, match=message):
            judging(ours, twin=0.5, redrawn=0)[0].assert_matches_itself([PADDED])


@pytest.mark.parametrize(
    ("decoder", "why"),
    [
        (replace(DECODER, ignored=("attention_mask",)), "takes no attention_mask"),
        (DECODER, "the original's answer too"),
        (None, "the original's answer too"),
    ],
)
def test_an_original_that_leaks_padding_must_be_followed_and_the_claim_is_not_checked(decoder, why):
    judge, evidence = judging({PADDED: off(0.5)}, {PADDED: off(0.5)}, decoder=decoder)
    judge.assert_matches_itself([PADDED])
    assert_proven(evidence, 2)
    (unchecked,) = evidence.not_checked
    assert why in unchecked
    with pytest.raises(Mismatch):
        judging({PADDED: off(0.75)}, {PADDED: off(0.5)}, decoder=decoder)[0].assert_matches_itself([PADDED])


def caches(after):
    window = np.ones((2, 2))
    before = {"0.key": np.array([[0.5, 0.5], [0.25, 0.25]]), "window": window}
    return {NATURAL: before, OTHER: {"0.key": np.array(after), "window": -window}, PADDED: {}}


def test_a_cache_may_grow_and_its_past_may_change_by_a_fiftieth():
    judge, evidence = judging(caches=caches([[0.5, 0.5], [0.259, 0.259], [7, 7]]))
    judge.assert_cache_keeps_its_past([NATURAL, PADDED, OTHER])
    assert_proven(evidence, 1)
    assert evidence.metrics == {"cached_tensors": 1, "cache_change": pytest.approx(0.018)}
    for value in (0.261, np.nan):
        judge, _ = judging(caches=caches([[0.5, 0.5], [value, value], [7, 7]]))
        with pytest.raises(AssertionError, match=r"earlier entries of 0\.key"):
            judge.assert_cache_keeps_its_past([NATURAL, OTHER])


@pytest.mark.parametrize("seen", [{NATURAL: {}, OTHER: {}}, caches([[9, 9], [9, 9]])])
def test_a_cache_that_is_not_seen_to_grow_is_inconclusive_unless_the_model_has_none(seen):
    judge, evidence = judging(caches=seen)
    judge.assert_cache_keeps_its_past([NATURAL, OTHER])
    assert_inconclusive(evidence, "no tensor of its cache")
    judge, evidence = judging(caches=seen, decoder=replace(DECODER, cache={}))
    judge.assert_cache_keeps_its_past([NATURAL, OTHER])
    assert (evidence.compared, evidence.doubts) == (0, [])


def test_two_answers_are_the_same_within_a_hundred_thousandth():
    judge, evidence = judging()
    judge.assert_same(OTHER, off(), off(9e-6), "again")
    assert_proven(evidence, 1)
    for first, second, message in [(0, 2e-5, "change is 2"), (0, np.nan, "change is inf"), (np.nan, 0, "not finite")]:
        with pytest.raises(AssertionError, match=message):
            judge.assert_same(OTHER, off(first), off(second), "again")


def picking(*tokens, stopped=False):
    """A reply whose scores are SCORES, except that each of these tokens is lifted to the top."""
    return reply([np.where(np.arange(7) == token, 10 + bool(token), SCORES) for token in tokens], stopped)


@pytest.mark.parametrize(("ours", "compared"), [((0, 0, 0), 3), ((0, 0), 2), ((0, 1, 6), 2), ((1, 6, 6), 1)])
def test_replies_are_alike_up_to_a_near_tie(ours, compared):
    judge, evidence = judging({PROMPT: picking(*ours)}, {PROMPT: picking(0, 0, 0)}, twin=0.8)
    judge.assert_generates_alike([PROMPT, PROMPT])
    assert_proven(evidence, 2 * compared)
    assert ("tie_gap" in evidence.metrics, bool(evidence.worst)) == (1 in ours, 1 in ours)


def test_a_far_token_is_in_doubt_if_rounding_explains_it():
    judge, evidence = judging({PROMPT: picking(0, 2)}, {PROMPT: picking(0, 0)}, twin=0.8)
    judge.assert_generates_alike([PROMPT])
    assert_inconclusive(evidence, "token 2 is id 2, and the reference's is 0. That is no near-tie")


@pytest.mark.parametrize(
    ("ours", "twin", "message", "forced"),
    [
        (picking(0, 6, 0), 0.8, "token 2 is id 6", (5, 0)),
        (picking(0, 1, 0), 0, "token 2 is id 1", (5, 0)),
        (Refused("it raised"), 0, "It raised", (5, 0, 0)),
    ],
)
def test_a_token_that_is_no_tie_fails_with_the_steps_that_led_to_it(ours, twin, message, forced):
    judge, _ = judging({PROMPT: ours}, {PROMPT: picking(0, 0, 0)}, twin=twin)
    with pytest.raises(Mismatch, match=message) as failure:
        judge.assert_generates_alike([PROMPT])
    assert failure.value.probe.plan.rows == (forced,)
    assert failure.value.attempt(OTHER, Fake(replay=lambda probe: off(9)))


def test_a_token_that_nan_picked_is_neither_right_nor_a_near_tie():
    # What follows a near-tie continues another text, and is not judged.
    ours = reply([*picking(1).logits, SCORES * np.nan])
    judging({PROMPT: ours}, {PROMPT: picking(0, 0)}, twin=0.8)[0].assert_generates_alike([PROMPT])
    for theirs in (picking(0, 0), picking(0, 1)):
        judge, _ = judging({PROMPT: reply([SCORES, SCORES * np.nan])}, {PROMPT: theirs}, twin=0.8)
        with pytest.raises(AssertionError, match="not finite while generating"):
            judge.assert_generates_alike([PROMPT])


def stopping(folder, ours, theirs, says=None):
    """Each side stops at its own end tokens. The artifact `says` that token, or else the one that is favoured."""
    probes = {token: replace(PROMPT, plan=replace(PROMPT.plan, generate=2, favoured=token)) for token in range(7)}

    def replies(ends, says):
        said = {probe: token if says is None else says for token, probe in probes.items()}
        return {p: picking(t, stopped=True) if t in ends else picking(t, t) for p, t in said.items()}

    judge, evidence = judging(replies(ours, says), replies(theirs, None), decoder=replace(DECODER, stop_ids=theirs))
    judge._run.artifact.folder, judge._run.artifact.wiring.decoder.stop_ids = folder, ours
    judge.assert_stops_alike([PROMPT])
    return evidence


def test_each_end_token_of_either_side_is_said(tmp_path):
    (tmp_path / "generation_config.json").write_text("{}")
    assert_proven(evidence := stopping(tmp_path, (1, 2, 99), (1, 2)), 2)
    assert evidence.metrics == {"stops_reached": 2}
    with pytest.raises(AssertionError, match="At id 2 the artifact stops and the reference does not"):
        stopping(tmp_path, (1, 2), (1,))
    with pytest.raises(AssertionError, match="At id 2 the reference stops and the artifact does not"):
        stopping(tmp_path, (1,), (1, 2))
    with pytest.raises(AssertionError, match="cannot be made to say id 1"):
        stopping(tmp_path, (0, 1), (0, 1), says=0)
    with pytest.raises(NotApplicable, match="no end token"):
        stopping(tmp_path, (), ())


def test_a_bare_graph_has_no_end_tokens_to_check(tmp_path):
    for folder in (None, tmp_path):
        with pytest.raises(NotApplicable, match="no generation settings"):
            stopping(folder, (1,), (1,))


OWN_RATE = Metric("own_transcript_cer", budget="max_cer")
SWAPPED, RATE = answer([[-1, 1], [1, -1]]), Metric("cer", budget="max_cer")


@pytest.mark.parametrize(
    ("ours", "setting", "message"),
    [
        (SWAPPED, {}, "Broken .fp32 does not explain the error.: mean_kl is 1.52, over the limit of 1e-06"),
        (SWAPPED, {"twin": 1.5}, "Lossy, not broken"),
        (SWAPPED, {"precision": Precision("int8", None), "miniature": "llama"}, "no known recipe"),
        (SWAPPED, {"twin": 1.5, "miniature": "llama", "budgets": {"min_top1": 0.5}}, "your budget min_top1"),
        (off(1), {"twin": 0.125, "miniature": "llama"}, "Broken .*max_error is 1, over the limit of 0.5"),
        (
            off(),
            {"metrics": (RATE, OWN_RATE), "values": {RATE: 0, OWN_RATE: 1}, "budgets": {"max_cer": 0.5}},
            "CER is the model's own",
        ),
        (off(), {"metrics": (RATE, TOP1), "values": {RATE: 0, TOP1: 0}, "budgets": {"min_top1": 1}}, "Lossy, not"),
        (off(), {"metrics": (RATE,), "values": {RATE: 1}, "budgets": {"max_cer": 0.5}}, "Lossy, not broken"),
    ],
)
def test_a_loss_over_the_budget_fails_and_says_of_what_kind_it_is(ours, setting, message):
    with pytest.raises(AssertionError, match=message):
        judging({NATURAL: ours}, **setting)[0].assert_within_budget([NATURAL])


@pytest.mark.parametrize("setting", [{}, {"twin": 0.125, "miniature": "llama"}])
def test_a_loss_within_the_budget_counts_its_positions(setting):
    judge, evidence = judging({NATURAL: off(0.25)}, **setting)
    judge.assert_within_budget([NATURAL])
    assert_proven(evidence, 2)
    assert (evidence.metrics["max_error"], evidence.worst.holds) == (0.25, True)


def test_a_miniatures_loss_on_other_inputs_is_only_measured():
    judge, evidence = judging({OTHER: SWAPPED}, miniature="llama")
    judge.assert_within_budget([OTHER])
    with pytest.raises(OnlyMeasured, match="no default budgets"):
        evidence.require_proof()


def test_a_miniature_near_chance_is_not_within_a_budget():
    judge, evidence = judging({NATURAL: SWAPPED}, twin=1.5, miniature="llama")
    judge.assert_within_budget([NATURAL])
    assert_inconclusive(evidence, "near that of unrelated outputs")
