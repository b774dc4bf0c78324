"""What judging makes of answers that are written by hand, and what a check needs in order to pass."""

from dataclasses import replace

import numpy as np
import pytest

from exportgate.core.errors import GateError, Inconclusive, NotApplicable, NotChecked, OnlyMeasured, Refused
from exportgate.core.precision import Precision, Rounding
from exportgate.judge import consistency, matching
from exportgate.judge.cache_state import cache_keeps_its_past, padding_leaves_state
from exportgate.judge.evidence import Evidence
from exportgate.judge.generation import generates_alike, stops_alike
from exportgate.judge.matching import matches_at_far_positions, matches_itself, matches_reference
from exportgate.judge.proving import Prove
from exportgate.judge.quality import within_budget
from exportgate.metrics.measure import MAX_ERROR, MEAN_KL, TOP1, Measure, Metric
from exportgate.models.capabilities import Capabilities
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD, TokenPlan
from exportgate.plan.probe_requests import Feed, OverwrittenOutputs, Trace
from exportgate.plan.readings import MakeFarProbesWithoutGaps, MakeFurtherInputs, Spell
from exportgate.plan.sides import ArtifactSide, ReferenceSide
from exportgate.tasks.base import Score
from exportgate.tasks.heads.generation import NextToken
from tests.answers import NATURAL, OTHER, answer, off, reply
from tests.judging import DECODER, FACTS, Rounds, make_setup

PADDED = Probe("padded", plan=TokenPlan.of([PAD, 3, 4]))
PROMPT = Probe("a prompt", plan=replace(TokenPlan.of([5]), generate=3))
SCORES = np.array([10.0, 9, 6, 0, -7, -8, -10])


class StatedScores(NextToken):
    """A head that has the given metrics, and these values beside those of the logits."""

    reads_on = False

    def __init__(self, metrics, values):
        self.metrics, self.values = metrics, values

    def score(self, compared):
        return Score(self.values)


def judging(ours=None, theirs=None, twin=0, precision=None, decoder=DECODER, **more):
    """Return the `prove` of a cell whose sides answer `off()`, unless their mappings say otherwise.

    `twin` is the error of int4's rounding, and `exact_twin` is the mapping of a reference with the artifact's weights.
    """

    def of_reference(request):
        rounding = request.side.rounding
        known = more["exact_twin"] if request.side.exact_weights else more.get("cut") if request.shared else theirs
        right = (known or {}).get(request.probe, off())
        shift = more.get("redrawn", twin) if rounding.draw else twin if rounding.weights == "int4" else 0
        return replace(right, sketch=right.sketch + shift)

    def respond(request):
        match request:
            case Feed(side=ReferenceSide()):
                return of_reference(request)
            case Feed():
                return (ours or {}).get(request, (ours or {}).get(request.probe, off()))
            case Trace():
                return more["caches"][request.probe]
            case OverwrittenOutputs():
                return more.get("overwritten", {})
            case MakeFarProbesWithoutGaps():
                return more["far"]
            case MakeFurtherInputs():
                return ()
            case Spell():
                return [""] * len(request.rows)
        raise AssertionError(request)

    setup = make_setup(
        precision or (Precision("int4", Rounding("int4")) if twin else Precision()),
        replace(FACTS, decoder=decoder),
        head=StatedScores(more.get("metrics", (MEAN_KL, TOP1)), more.get("values", {})),
        capabilities=more.get("capabilities", Capabilities()),
        budgets=more.get("budgets", {}),
        is_miniature=more.get("miniature", False),
    )
    if "exact_twin" in more:
        exact = replace(setup.original, reference=ReferenceSide(exact_weights=True), precision=Precision())
        setup = replace(setup, closest=(exact,))
    return Prove(setup, Rounds(respond).settle, Evidence())


def tried_again(prove, probe):
    return prove.settle(lambda answers: matching.try_again(answers, prove.evidence.mismatch, probe))


def assert_inconclusive(prove, why):
    with pytest.raises(Inconclusive, match=why):
        prove.evidence.require_proof()


def assert_proven(prove, compared):
    prove.evidence.require_proof()
    assert prove.evidence.compared == compared


def finding(evidence):
    return lambda setup, answers: evidence


def test_each_metric_keeps_its_worst_value_and_the_check_its_tightest_measure():
    evidence, later = Evidence(), Evidence()
    share, tight = Metric("error", 1), Measure(TOP1, 0.5, 0.25)
    evidence.add(2, {MAX_ERROR: 3, share: 0.5}, [Measure(MAX_ERROR, 3, 30)])
    evidence.add(3, {MAX_ERROR: 1, share: 0.25}, [tight])
    later.record(size=1)
    later.add(1, {share: 0.75}, [Measure(MAX_ERROR, 1, 30)])
    evidence.merge(later)
    assert (evidence.compared, evidence.worst) == (6, tight)
    assert evidence.metrics == {"max_error": 3, "error": 0.25, "size": 1}


def test_a_later_step_takes_nothing_away_from_an_earlier_one():
    first = Evidence(1, ["a"], "mismatch", True, ["b"], ["c"], "d", details={"e": 1}, samples=[{"f": 1}])
    merged = Evidence()
    for step in (first, Evidence()):
        merged.merge(step)
    assert merged == first


def test_a_check_counts_what_each_of_its_steps_compared():
    prove = judging()
    prove(finding(Evidence.of_problems(0, [])))
    prove(finding(Evidence.of_measures()))
    with pytest.raises(GateError, match="nothing to compare"):
        prove.evidence.require_proof()
    prove(finding(Evidence.of_problems(3, [])))
    prove(finding(Evidence.of_measures(Measure(MAX_ERROR, 1, 2), Measure(TOP1, 1, 1))))
    assert_proven(prove, 5)
    assert (prove.evidence.metrics, prove.evidence.worst.fraction_used) == ({"max_error": 1, "top1": 1}, 0.5)
    prove(finding(Evidence(1, doubts=["unseen"])))
    prove(finding(Evidence(1)))
    assert_inconclusive(prove, "unseen")


@pytest.mark.parametrize(
    ("problems", "message"), [("a", "a"), ("abcd", "a\nb\nc\nd"), ("abcde", "a\nb\nc\nd\n... and 1 more")]
)
def test_any_problem_fails(problems, message):
    with pytest.raises(AssertionError) as failure:
        judging()(finding(Evidence.of_problems(9, problems)))
    assert str(failure.value) == message


def test_a_match_counts_every_position_and_keeps_the_curve_of_the_worst_probe():
    prove = judging({NATURAL: off([0, 0.25])}, twin=0.125)
    prove(matches_reference, [OTHER, NATURAL, PADDED])
    assert_proven(prove, 6)
    assert (prove.evidence.metrics["cases"], prove.evidence.metrics["max_error"]) == (3, 0.25)
    assert prove.evidence.details["by_position"] == {"probe": "natural", "limit": 0.5, "points": [[0, 0], [1, 0.25]]}


@pytest.mark.parametrize(
    ("ours", "message", "first"),
    [
        (off([0.01, 1]), "differ from the reference's: max_error is 1,", (0, 0)),
        (off([9, np.nan]), "NaN or infinity in logits", (0, 1)),
        (Refused("it raised"), "It raised", None),
    ],
)
def test_a_wrong_answer_to_any_probe_fails_and_can_be_tried_again(ours, message, first):
    prove = judging({OTHER: ours})
    with pytest.raises(AssertionError, match=message):
        prove(matches_reference, [NATURAL, OTHER, PADDED])
    assert prove.evidence.mismatch.probe == OTHER
    assert tried_again(prove, OTHER).first == first
    assert tried_again(prove, PADDED) is None


@pytest.mark.parametrize("judge", [matches_reference, matches_itself])
def test_an_answer_that_was_cut_from_a_shared_pass_accuses_nobody(judge):
    sharing = replace(DECODER, depends_only_on_prefix=True)
    prove = judging({PADDED: off(1)}, {PADDED: off(1)}, decoder=sharing, cut={})
    prove(judge, [PADDED])
    assert_proven(prove, 2)
    with pytest.raises(AssertionError, match="max_error is 1,"):
        judging({PADDED: off(1)}, decoder=sharing, cut={})(judge, [PADDED])


def test_an_exact_twin_is_the_reference_and_the_source_is_asked_too_on_request():
    # The artifact is 0.5 off the source, which int4 explains, and 0.01 off its own weights, which nothing does.
    with pytest.raises(AssertionError, match=r"own weights in it.*over the limit of 0\.001"):
        judging({OTHER: off(0.5)}, twin=0.25, exact_twin={OTHER: off(0.49)})(matches_reference, [OTHER])
    prove = judging({OTHER: off(9)}, twin=0.125, exact_twin={OTHER: off(9)})
    prove(matches_reference, [OTHER])
    with pytest.raises(AssertionError, match="max_error is 9"):
        prove(matching.matches_source_itself, [OTHER])


FAR = Probe("far", plan=replace(OTHER.plan, gaps=(0, 5000)))


def test_far_positions_are_not_checked_if_no_probe_reaches_them():
    with pytest.raises(NotChecked, match="positions past 40"):
        judging()(matches_at_far_positions, [])
    with pytest.raises(AssertionError, match="differ from the reference's"):
        judging({FAR: off(1)})(matches_at_far_positions, [FAR])
    with pytest.raises(AssertionError, match="It raised"):
        judging({FAR: Refused("it raised")})(matches_at_far_positions, [FAR])
    prove = judging({FAR: off(1)}, {FAR: off(1)})
    prove(matches_at_far_positions, [FAR])
    assert_proven(prove, 2)


def test_a_graph_that_ignores_gaps_gets_a_real_long_input_or_is_inconclusive():
    prove = judging(far=[PADDED])
    prove(matches_at_far_positions, [FAR])
    assert_proven(prove, 2)
    with pytest.raises(AssertionError, match="on:        padded"):
        judging({PADDED: off(1)}, far=[PADDED])(matches_at_far_positions, [FAR])
    with pytest.raises(Inconclusive, match="does not read them"):
        judging(far=[])(matches_at_far_positions, [FAR])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_twin_that_overflows_sets_no_limit():
    prove = judging({OTHER: off(0.25)}, twin=np.inf)
    prove(matches_reference, [OTHER])
    assert_inconclusive(prove, "overflows")


INSIDE = Capabilities(keeps_cache_inside=True)


def test_a_window_that_has_begun_to_move_is_not_taken_for_a_changed_past():
    longer = Probe("longer", plan=TokenPlan.of([1, 2, 3, 4]))
    seen = {NATURAL: {"0.key": np.ones((2, 2))}, longer: {"0.key": np.zeros((3, 2))}}
    prove = judging(caches=seen, decoder=replace(DECODER, boundaries=((4, "window"),)))
    prove(cache_keeps_its_past, [NATURAL, longer])
    assert prove.evidence.doubts == []
    assert prove.evidence.not_checked == ["its cache's earlier entries, which a window of 4 moves"]
    prove = judging(caches=seen, decoder=replace(DECODER, boundaries=((5, "window"),)), capabilities=INSIDE)
    prove(cache_keeps_its_past, [NATURAL, longer])
    assert_inconclusive(prove, "no tensor of its cache")


def test_only_a_cache_that_the_runtime_keeps_inside_is_not_checked():
    unseen = {NATURAL: {}, OTHER: {}}
    prove = judging(caches=unseen, capabilities=INSIDE)
    prove(cache_keeps_its_past, [NATURAL, OTHER])
    prove(padding_leaves_state, [NATURAL, OTHER, OTHER])
    assert (prove.evidence.doubts, len(prove.evidence.not_checked)) == ([], 2)
    prove = judging(caches=unseen)
    prove(padding_leaves_state, [NATURAL, OTHER])
    assert_inconclusive(prove, "recurrent state was not seen")


def test_padding_may_not_move_recurrent_state():
    def states(last):
        return {probe: {"0.conv_state": np.full((1, 2), value)} for probe, value in ((NATURAL, 1), (OTHER, 1), last)}

    prove = judging(caches=states((PADDED, 1 + 9e-6)))
    prove(padding_leaves_state, [NATURAL, OTHER, PADDED])
    assert_proven(prove, 2)
    with pytest.raises(AssertionError, match=r"in 0\.conv_state, over padding"):
        judging(caches=states((PADDED, 1 + 2e-5)))(padding_leaves_state, [NATURAL, OTHER, PADDED])


def test_a_near_miss_gets_more_twins_except_while_shrinking():
    prove = judging({OTHER: off(0.75), PADDED: off(9)}, twin=0.125, redrawn=0.25)
    prove(matches_reference, [OTHER])
    assert_proven(prove, 2)
    with pytest.raises(AssertionError):
        prove(matches_reference, [PADDED])
    assert tried_again(prove, OTHER)


def test_an_error_near_chance_that_the_twin_explains_is_inconclusive():
    prove = judging({OTHER: off(1.5)}, twin=0.8)
    prove(matches_reference, [OTHER, NATURAL])
    prove(within_budget, [NATURAL])
    assert_inconclusive(prove, "On other, its error is near that of unrelated outputs")


def test_against_itself_only_the_effect_of_the_plan_counts():
    (row,) = PADDED.rows_alone()
    prove = judging({PADDED: off(0.5), row: off(0.5)}, twin=0.5)
    prove(matches_itself, [PADDED])
    assert_proven(prove, 2)
    assert prove.evidence.not_checked == []
    for ours, message in [({PADDED: off(0.01)}, "its own for each row alone"), ({row: off([0, np.nan])}, "not finite")]:
        prove = judging(ours, twin=0.5, redrawn=0)
        with pytest.raises(AssertionError, match=message):
            prove(matches_itself, [PADDED])
        assert prove.evidence.mismatch.against_itself
        assert tried_again(prove, PADDED)


@pytest.mark.parametrize(
    ("decoder", "why"),
    [
        (replace(DECODER, ignored=("attention_mask",)), "takes no attention_mask"),
        (DECODER, "the original's answer too"),
        (None, "the original's answer too"),
    ],
)
def test_an_original_that_leaks_padding_must_be_followed_and_the_claim_is_not_checked(decoder, why):
    prove = judging({PADDED: off(0.5)}, {PADDED: off(0.5)}, decoder=decoder)
    prove(matches_itself, [PADDED])
    assert_proven(prove, 2)
    (unchecked,) = prove.evidence.not_checked
    assert why in unchecked
    with pytest.raises(AssertionError, match="its own for each row alone"):
        judging({PADDED: off(0.75)}, {PADDED: off(0.5)}, decoder=decoder)(matches_itself, [PADDED])


def caches(after):
    window = np.ones((2, 2))
    before = {"0.key": np.array([[0.5, 0.5], [0.25, 0.25]]), "window": window}
    return {NATURAL: before, OTHER: {"0.key": np.array(after), "window": -window}, PADDED: {}}


def test_a_cache_may_grow_and_its_past_may_change_by_a_fiftieth():
    prove = judging(caches=caches([[0.5, 0.5], [0.259, 0.259], [7, 7]]))
    prove(cache_keeps_its_past, [NATURAL, PADDED, OTHER])
    assert_proven(prove, 1)
    assert prove.evidence.metrics == {"cached_tensors": 1, "cache_change": pytest.approx(0.018)}
    for value in (0.261, np.nan):
        prove = judging(caches=caches([[0.5, 0.5], [value, value], [7, 7]]))
        with pytest.raises(AssertionError, match=r"earlier entries of 0\.key"):
            prove(cache_keeps_its_past, [NATURAL, OTHER])


@pytest.mark.parametrize("seen", [{NATURAL: {}, OTHER: {}}, caches([[9, 9], [9, 9]])])
def test_a_cache_that_is_not_seen_to_grow_is_inconclusive_unless_the_model_has_none(seen):
    prove = judging(caches=seen)
    prove(cache_keeps_its_past, [NATURAL, OTHER])
    assert_inconclusive(prove, "no tensor of its cache")
    prove = judging(caches=seen, decoder=replace(DECODER, cache={}))
    prove(cache_keeps_its_past, [NATURAL, OTHER])
    assert (prove.evidence.compared, prove.evidence.doubts) == (0, [])


def test_a_repeated_call_is_the_same_within_a_hundred_thousandth():
    def calls(first, second):
        return {Feed(ArtifactSide(), OTHER, repeat=1): off(first), Feed(ArtifactSide(), OTHER, repeat=2): off(second)}

    prove = judging(calls(0, 9e-6), overwritten={"logits": False})
    prove(consistency.repeats_itself, [OTHER])
    assert_proven(prove, 2)
    for first, second, message in [(0, 2e-5, "change is 2"), (0, np.nan, "change is inf"), (np.nan, 0, "not finite")]:
        with pytest.raises(AssertionError, match=message):
            judging(calls(first, second))(consistency.repeats_itself, [OTHER])
    with pytest.raises(AssertionError, match="overwrites the output logits"):
        judging(overwritten={"logits": True})(consistency.repeats_itself, [OTHER])


def test_a_moved_copy_must_answer_as_the_files_do():
    with pytest.raises(AssertionError, match="a moved copy"):
        judging({Feed(ArtifactSide(moved=True), NATURAL): off(2e-5)})(consistency.moved_copy_answers_alike)


def picking(*tokens, stopped=False):
    """A reply whose scores are SCORES, except that each of these tokens is lifted to the top."""
    return reply([np.where(np.arange(7) == token, 10 + bool(token), SCORES) for token in tokens], stopped)


@pytest.mark.parametrize(("ours", "compared"), [((0, 0, 0), 3), ((0, 0), 2), ((0, 1, 6), 2), ((1, 6, 6), 1)])
def test_replies_are_alike_up_to_a_near_tie(ours, compared):
    prove = judging({PROMPT: picking(*ours)}, {PROMPT: picking(0, 0, 0)}, twin=0.8)
    prove(generates_alike, [PROMPT, PROMPT])
    assert_proven(prove, 2 * compared)
    assert ("tie_gap" in prove.evidence.metrics, bool(prove.evidence.worst)) == (1 in ours, 1 in ours)


def test_a_far_token_is_in_doubt_if_rounding_explains_it():
    prove = judging({PROMPT: picking(0, 2)}, {PROMPT: picking(0, 0)}, twin=0.8)
    prove(generates_alike, [PROMPT])
    assert_inconclusive(prove, "token 2 is id 2, and the reference's is 0. That is no near-tie")


@pytest.mark.parametrize(
    ("ours", "twin", "message", "forced"),
    [
        (picking(0, 6, 0), 0.8, "token 2 is id 6", (5, 0)),
        (picking(0, 1, 0), 0, "token 2 is id 1", (5, 0)),
        (Refused("it raised"), 0, "It raised", (5, 0, 0)),
    ],
)
def test_a_token_that_is_no_tie_fails_with_the_steps_that_led_to_it(ours, twin, message, forced):
    prove = judging({PROMPT: ours, OTHER: off(9)}, {PROMPT: picking(0, 0, 0)}, twin=twin)
    with pytest.raises(AssertionError, match=message):
        prove(generates_alike, [PROMPT])
    assert prove.evidence.mismatch.probe.plan.rows == (forced,)
    assert tried_again(prove, OTHER)


def test_a_token_that_nan_picked_is_neither_right_nor_a_near_tie():
    # What follows a near-tie continues another text, and is not judged.
    ours = reply([*picking(1).logits, SCORES * np.nan])
    judging({PROMPT: ours}, {PROMPT: picking(0, 0)}, twin=0.8)(generates_alike, [PROMPT])
    for theirs in (picking(0, 0), picking(0, 1)):
        prove = judging({PROMPT: reply([SCORES, SCORES * np.nan])}, {PROMPT: theirs}, twin=0.8)
        with pytest.raises(AssertionError, match="not finite while generating"):
            prove(generates_alike, [PROMPT])


def stopping(ours, theirs, says=None):
    """Each side stops at its own end tokens. The artifact `says` that token, or else the one that is favoured."""
    probes = {token: replace(PROMPT, plan=replace(PROMPT.plan, generate=2, favoured=token)) for token in range(7)}

    def replies(ends, says):
        said = {probe: token if says is None else says for token, probe in probes.items()}
        return {p: picking(t, stopped=True) if t in ends else picking(t, t) for p, t in said.items()}

    prove = judging(
        replies(ours or (), says),
        replies(theirs, None),
        decoder=replace(DECODER, stop_ids=theirs),
        capabilities=Capabilities(stop_ids=ours),
    )
    prove(stops_alike, [PROMPT])
    return prove


def test_each_end_token_of_either_side_is_said():
    assert_proven(prove := stopping((1, 2, 99), (1, 2)), 2)
    assert prove.evidence.metrics == {"stops_reached": 2}
    with pytest.raises(AssertionError, match="At id 2 the artifact stops and the reference does not"):
        stopping((1, 2), (1,))
    with pytest.raises(AssertionError, match="At id 2 the reference stops and the artifact does not"):
        stopping((1,), (1, 2))
    with pytest.raises(AssertionError, match="cannot be made to say id 1"):
        stopping((0, 1), (0, 1), says=0)
    with pytest.raises(NotApplicable, match="no end token"):
        stopping((), ())


def test_a_bare_graph_has_no_end_tokens_to_check():
    with pytest.raises(NotApplicable, match="no generation settings"):
        stopping(None, (1,))


OWN_RATE = Metric("own_transcript_cer", budget="max_cer")
SWAPPED, RATE = answer([[-1, 1], [1, -1]]), Metric("cer", budget="max_cer")


@pytest.mark.parametrize(
    ("ours", "setting", "message"),
    [
        (SWAPPED, {}, "Broken .fp32 does not explain the error.: mean_kl is 1.52, over the limit of 1e-06"),
        (SWAPPED, {"twin": 1.5}, "Lossy, not broken"),
        (SWAPPED, {"precision": Precision("int8", None), "miniature": True}, "no known recipe"),
        (SWAPPED, {"twin": 1.5, "miniature": True, "budgets": {"min_top1": 0.5}}, "your budget min_top1"),
        (off(1), {"twin": 0.125, "miniature": True}, "Broken .*max_error is 1, over the limit of 0.5"),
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
        judging({NATURAL: ours}, **setting)(within_budget, [NATURAL])


@pytest.mark.parametrize("setting", [{}, {"twin": 0.125, "miniature": True}])
def test_a_loss_within_the_budget_counts_its_positions(setting):
    prove = judging({NATURAL: off(0.25)}, **setting)
    prove(within_budget, [NATURAL])
    assert_proven(prove, 2)
    assert (prove.evidence.metrics["max_error"], prove.evidence.worst.holds) == (0.25, True)


def test_a_miniatures_loss_on_other_inputs_is_only_measured():
    prove = judging({OTHER: SWAPPED}, miniature=True)
    prove(within_budget, [OTHER])
    with pytest.raises(OnlyMeasured, match="no default budgets"):
        prove.evidence.require_proof()


def test_a_miniature_near_chance_is_not_within_a_budget():
    prove = judging({NATURAL: SWAPPED}, twin=1.5, miniature=True)
    prove(within_budget, [NATURAL])
    assert_inconclusive(prove, "near that of unrelated outputs")
