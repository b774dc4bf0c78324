"""Holds an artifact's answers to probes against the reference's, or against its own, at every position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from exportgate.core.errors import Inconclusive, NotApplicable, NotChecked, NotRecorded, Refused
from exportgate.core.precision import EXACT
from exportgate.judge.comparing import comparison, require_more_than_text
from exportgate.judge.evidence import BY_POSITION, Evidence, Mismatch
from exportgate.judge.router_ties import routed_like_artifact
from exportgate.judge.tolerances import (
    FP32_LIMITS,
    NEAR_MISS,
    Tolerances,
    all_hold,
    doubts_about,
    fp32_measures,
    hold_beyond_doubt,
    is_noise,
    largest_error,
)
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import Comparison, compare
from exportgate.metrics.measure import CHANGED_SHARE, MAX_ERROR, Measure
from exportgate.models.capabilities import Returns
from exportgate.pipelines.probe import Position, Probe
from exportgate.plan.answers import Answers
from exportgate.plan.pairing import Pairing
from exportgate.plan.probe_requests import Feed
from exportgate.plan.readings import MakeFarProbesWithoutGaps
from exportgate.plan.setup import Setup

# A difference between two answers, and its errors with their limits.
Held = tuple[Comparison, list[Measure]]


@dataclass(frozen=True)
class WrongAnswer:
    """What is wrong with the answer to one probe."""

    summary: str
    # The first position that is wrong. None if there was no answer.
    first: Position | None = None
    # The first limit that it breaks, if it is a matter of size.
    measure: Measure | None = None


def matches_reference(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    """Fed the same tokens in the same steps, it answers as the reference does, or as its exact twin if it has one."""
    require_more_than_text(setup)
    return _match_all(setup.closest, answers, probes, against_itself=False)


def matches_source_itself(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    """It answers as its exact twin does, if it has one, and also as the source does with its own weights."""
    require_more_than_text(setup)
    pairings = dict.fromkeys([*setup.closest, setup.original])
    return _match_all(list(pairings), answers, probes, against_itself=False)


def matches_at_far_positions(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    """It answers as the reference does at far positions, which the probes reach by gaps in position_ids.

    Gaps prove nothing of an artifact that ignores them, so that one gets a real long input.
    """
    require_more_than_text(setup)
    if not probes:
        longest = setup.probes.coverage.longest
        raise NotChecked(f"positions past {longest}, since a real input up to its limit is too costly")
    if any(_ignores_gaps(setup.original, answers, probe) for probe in probes):
        probes = answers.get(MakeFarProbesWithoutGaps())
    if not probes:
        raise Inconclusive("It takes position_ids and does not read them. Raise probe_length to its limit.")
    evidence = matches_reference(setup, answers, probes)
    if any(probe.plan and len(set(probe.plan.gaps)) == 1 for probe in probes):
        longest = setup.probes.coverage.longest
        evidence.not_checked.append(f"attention over more than {longest} tokens, since a real input is too costly")
    return evidence


def survives_degenerate_input(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    """Its outputs are finite wherever the reference's are, and in fp32 they are the reference's.

    On such input a norm magnifies rounding without bound, so no limit would be fair to a rounded artifact's values.
    """
    require_more_than_text(setup)
    pairing = setup.closest[0]
    evidence = Evidence()
    for probe in _taken_by_the_source(pairing, answers, probes):
        case = Mismatch(probe, pairing)
        try:
            answer = answers.get(pairing.actual(probe))
        except Refused as error:
            return of_mismatch(case, str(error))
        if not answer.is_finite:
            return of_mismatch(case, f"there is NaN or infinity in {answer.output}")
        evidence.compared += len(answer.where)
    if not evidence.compared and pairing.is_recorded:
        raise NotRecorded("degenerate input, to which the recording has no answer")
    if not evidence.compared:
        raise NotApplicable("the original has no finite answer to such input")
    evidence.merge(
        _match_all(
            [each for each in setup.closest if each.precision.twin == EXACT], answers, probes, against_itself=False
        )
    )
    return evidence


def matches_itself(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    """The artifact answers as it does to each row alone, unpadded and in one step.

    Where the source differs from itself too, the artifact must differ from itself in the same way.
    """
    if setup.capabilities.returns is not Returns.VALUES:
        raise NotApplicable(f"it gives only {setup.capabilities.returns.value}")
    evidence = _match_all(setup.closest, answers, probes, against_itself=True)
    taken = _taken_by_the_source(setup.closest[0], answers, probes, alone_too=True)
    if not evidence.problems and any(_source_differs(setup.closest[0], answers, probe) for probe in taken):
        decoder = setup.source.facts.decoder
        why = "they change the original's answer too"
        if decoder and decoder.ignored:
            why = f"the original's forward takes no {' and '.join(decoder.ignored)}"
        evidence.not_checked.append(f"that padding and steps change no answer, since {why}")
    return evidence


def try_again(
    answers: Answers, mismatch: Mismatch, probe: Probe, repeat: int = 0, broken: Measure | None = None
) -> WrongAnswer | None:
    """Judge another probe as a failed one was judged, and return what is wrong with its answer.

    `broken` is the limit that the failed one broke. A mean is not judged on few positions, so a smaller probe would
    otherwise pass for its size alone. A diagnosis tries a hundred probes, which is too many to draw more twins for.
    """
    pairing = mismatch.pairing
    tolerances = Tolerances(pairing, answers, redraws=False)
    try:
        if mismatch.against_itself:
            found, measures = _held_against_itself(tolerances, probe, repeat)
        else:
            judged = tolerances.judge(probe, Feed(pairing.artifact, probe, repeat), pairing.expected_in_own_pass(probe))
            found, measures = judged.found, judged.measures
    except Refused as error:
        return WrongAnswer(str(error))
    except NotApplicable:
        # The source itself refuses this probe.
        return None

    values = found.metrics()
    if broken and broken.metric in values and all(measure.metric != broken.metric for measure in measures):
        measures = [*measures, replace(broken, value=values[broken.metric])]
    return _what_is_wrong(mismatch, found, measures)


def of_mismatch(mismatch: Mismatch, summary: str) -> Evidence:
    """Return the evidence of one wrongly answered probe."""
    sentence = summary[:1].upper() + summary[1:]
    problem = f"{sentence}\n  on:        {mismatch.probe.name} ({mismatch.probe.describe()})"
    return Evidence(problems=[problem], mismatch=mismatch)


def _match_all(
    pairings: Sequence[Pairing], answers: Answers, probes: Sequence[Probe], against_itself: bool
) -> Evidence:
    """Return the evidence up to the first probe that is answered wrongly."""
    evidence = Evidence(recorded={"cases": len(probes)})
    for pairing in pairings:
        if unrecorded := [probe for probe in probes if not _is_recorded(pairing, answers, probe, against_itself)]:
            others = f" and {len(unrecorded) - 1} more" if len(unrecorded) > 1 else ""
            evidence.not_checked.append(f"{unrecorded[0].name}{others}, to which the recording has no answer")
        for probe in _taken_by_the_source(pairing, answers, probes, alone_too=against_itself):
            evidence.merge(_match(answers, Mismatch(probe, pairing, against_itself)))
            if evidence.problems:
                return evidence
    return evidence


def _taken_by_the_source(
    pairing: Pairing, answers: Answers, probes: Sequence[Probe], alone_too: bool = False
) -> list[Probe]:
    """Return the probes without the tentative ones that the source refuses, whole or (`alone_too`) row by row."""

    def is_taken(probe: Probe) -> bool:
        parts = [probe, *probe.rows_alone()] if alone_too else [probe]
        try:
            return all(answer.is_finite for answer in answers.get_all(map(pairing.expected, parts)))
        except NotApplicable:
            return False

    recorded = [probe for probe in probes if _is_recorded(pairing, answers, probe, alone_too)]
    return [probe for probe in recorded if not probe.tentative or is_taken(probe)]


def _is_recorded(pairing: Pairing, answers: Answers, probe: Probe, alone_too: bool) -> bool:
    """Return False if the reference is a recording with no answer to a probe, or (`alone_too`) to a row of it."""
    if not pairing.is_recorded:
        return True
    parts = [probe, *probe.rows_alone()] if alone_too else [probe]
    return not any(isinstance(answers.value_or_error(pairing.expected(part)), NotRecorded) for part in parts)


def _match(answers: Answers, case: Mismatch) -> Evidence:
    """Return the evidence of one probe. The `case` says how it is held, and is its mismatch if it fails."""
    probe, tolerances = case.probe, Tolerances(case.pairing, answers)
    try:
        if case.against_itself:
            found, measures = _held_against_itself(tolerances, probe)
        else:
            judged = tolerances.judge(probe, case.pairing.actual(probe))
            found, measures = judged.found, judged.measures
    except Refused as error:
        return of_mismatch(case, str(error))
    except NotRecorded:
        return _unconfirmed(answers, case)
    wrong = _what_is_wrong(case, found, measures)
    evidence = of_mismatch(case, wrong.summary) if wrong else Evidence(doubts=doubts_about(probe, measures))
    evidence.add(len(found.errors), found.metrics(), measures)
    curve = {"probe": probe.name, "limit": largest_error(measures), "points": found.by_position()}
    evidence.details[BY_POSITION] = curve
    return evidence


def _unconfirmed(answers: Answers, case: Mismatch) -> Evidence:
    """Return the evidence of a probe that is over its limit, where twins or the routers' ties might explain that."""
    pairing, probe = case.pairing, case.probe
    found = comparison(answers, pairing.actual(probe), pairing.expected(probe))
    # A tie changes nothing before its own position.
    if pairing.is_moe and found.errors.min() > NEAR_MISS * FP32_LIMITS[MAX_ERROR]:
        return of_mismatch(case, f"the values of {found.output} differ from the reference's at every position")
    why = "a near-tie among its experts" if pairing.is_moe else "the last bits of its weights"
    over = f"On {probe.name}, its error of {found.errors.max():.2g} is over the limit, and {why} may be the cause."
    return Evidence(doubts=[f"{over} A recording cannot tell, and the source itself would."])


def _what_is_wrong(case: Mismatch, found: Comparison, measures: Sequence[Measure]) -> WrongAnswer | None:
    """Return the first limit that an answer breaks, and where, or None if it breaks none."""
    over = [measure for measure in measures if not measure.holds]
    if not over:
        return None
    if not np.isfinite(found.errors).all():
        first_not_finite = found.first_over(math.nextafter(math.inf, 0))
        return WrongAnswer(f"there is NaN or infinity in {found.output}", first_not_finite)
    if case.against_itself:
        other = "its own for each row alone, unpadded and in one step"
    elif case.pairing.reference.exact_weights:
        other = "the reference's, even with the artifact's own weights in it"
    else:
        other = "the reference's"
    output = found.most_changed if over[0].metric == CHANGED_SHARE else found.output
    summary = f"the values of {output} differ from {other}: {over[0]}"
    return WrongAnswer(summary, found.first_over(largest_error(measures)), over[0])


def _ignores_gaps(pairing: Pairing, answers: Answers, probe: Probe) -> bool:
    """Return whether the artifact's answer is the very same without the probe's gaps in position_ids."""
    if probe.plan is None or not any(probe.plan.gaps):
        return False
    without_gaps = replace(probe, plan=replace(probe.plan, gaps=()))
    try:
        far, near = answers.get_all([pairing.actual(probe), pairing.actual(without_gaps)])
    except Refused:
        # The comparison with the reference reports it, with a diagnosis.
        return False
    return np.array_equal(far.sketch, near.sketch)


def _held_against_itself(tolerances: Tolerances, probe: Probe, repeat: int = 0) -> Held:
    """Return how the artifact's answer to a probe differs from its answers to each row alone, with the limits."""
    pairing, answers = tolerances.pairing, tolerances.answers
    # The probe as it is, and then each of its rows alone.
    parts = [probe, *probe.rows_alone()]
    ours = answers.get_all(Feed(pairing.artifact, part, repeat) for part in parts)
    if not all(alone.is_finite for alone in ours[1:]):
        raise Refused("the output is not finite")
    found = _beyond_the_source(ours, answers.get_all(map(pairing.expected, parts)))
    if pairing.defers_twin:
        tightest = tolerances.without_twin_on_probe.against_itself(probe, found)
        if hold_beyond_doubt(tightest):
            return found, tightest
    measures = tolerances.without_redraws.against_itself(probe, found)
    if all_hold(measures):
        return found, measures

    # As against the reference, a failure is confirmed by passes of its own, and after the routers' near-ties.
    expected = [pairing.expected_in_own_pass(part) for part in parts]
    theirs = answers.get_all(expected)
    if pairing.is_moe:
        theirs = answers.get_all(
            routed_like_artifact(pairing, answers, part, actual, request, measures)
            for part, actual, request in zip(parts, ours, expected, strict=True)
        )
    found = _beyond_the_source(ours, theirs)
    return found, tolerances.against_itself(probe, found)


def _source_differs(pairing: Pairing, answers: Answers, probe: Probe) -> bool:
    """Return whether padding, batch mates or steps change the source's own answer."""
    together, *rows = answers.get_all(map(pairing.expected, [probe, *probe.rows_alone()]))
    apart = _joined(together, rows)
    found = compare(together.sketch_only(), apart)
    if pairing.is_moe and not is_noise(found):
        routed = routed_like_artifact(pairing, answers, probe, apart, pairing.expected(probe), fp32_measures(found))
        found = compare(answers.get(routed).sketch_only(), apart)
    return not is_noise(found)


def _beyond_the_source(ours: Sequence[Answer], theirs: Sequence[Answer]) -> Comparison:
    """Compare the artifact's answer to a probe with those to its rows alone, which follow it in each list.

    Whatever difference the plan makes to the source, as across a RoPE switch, is no fault of the artifact's.
    """
    ours_alone = _joined(ours[0], ours[1:])
    theirs_together, theirs_alone = theirs[0], _joined(theirs[0], theirs[1:])
    if ours_alone.sketch.shape != theirs_alone.sketch.shape:
        shape, right = list(ours_alone.sketch.shape), list(theirs_alone.sketch.shape)
        raise Refused(f"{theirs_alone.output} has shape {shape} for rows alone, not {right}")
    sketch = ours_alone.sketch + theirs_together.sketch - theirs_alone.sketch
    extras = {
        name: values + theirs_together.extras[name] - theirs_alone.extras[name]
        for name, values in ours_alone.extras.items()
    }
    return compare(ours[0].sketch_only(), replace(theirs_alone, sketch=sketch, extras=extras))


def _joined(together: Answer, rows: Sequence[Answer]) -> Answer:
    """Return the answers to rows alone, laid out as the answer to all of them together is."""
    extras = {name: np.concatenate([row.extras[name] for row in rows]) for name in together.extras}
    return replace(together.sketch_only(), sketch=np.concatenate([row.sketch for row in rows]), extras=extras)
