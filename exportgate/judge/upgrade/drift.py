"""Whether the model itself, in PyTorch, still answers as it did when the baseline was saved.

The user's max_drift and max_changed always hold. With neither, the first of these that has enough inputs decides:

1. their labels, which `retrain_score.py` judges;
2. the share of answers that changed, where an answer is a choice, such as a class;
3. drift, which is how far the probabilities or the vectors have moved.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from exportgate.core import libraries
from exportgate.core.errors import NotApplicable
from exportgate.core.private import private
from exportgate.judge.evidence import Evidence
from exportgate.judge.upgrade import snapshot
from exportgate.judge.upgrade.changed_answers import ChangedAnswers
from exportgate.judge.upgrade.common_inputs import (
    SAVE_AGAIN,
    CommonPredictions,
    are_enough,
    common_predictions,
    stored_answers,
)
from exportgate.judge.upgrade.drift_examples import Example, examples
from exportgate.metrics.fingerprint import OutputFingerprint, detail_for, drift, misordered
from exportgate.metrics.measure import Measure, Metric
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.provenance import is_same_source
from exportgate.plan.setup import ArtifactSetup
from exportgate.reports.baseline_answers import read_fingerprint
from exportgate.sources.hub_listing import UNREACHED
from exportgate.tasks.graders.base import FEWEST_UNITS

# Saving a model in bf16 moves its answers by about 0.003, and a retrain that changes them by tenths.
DEFAULT_MAX_DRIFT = 0.05
# New vectors may be as far from those in an index as an 8-bit export's may be from its source's.
DEFAULT_MAX_VECTOR_DRIFT = 0.02
DEFAULT_MAX_CHANGED = 0.05
_DRIFT = Metric("drift", words="drift, on a scale from 0 to 1,")
_CHANGED = Metric("changed")
_MOST_EXAMPLES = 3
_MOST_PLOTTED = 100
_LEAST_DRIFT_SHOWN = 1e-3
ACCEPT = (
    "If the change is meant, accept it: run once with --save-baseline=FILE in place of --baseline=FILE, and commit "
    "that file with the change."
)
_REINDEX = "Its vectors have moved, so embed again all that is in an index."


@dataclass(frozen=True)
class _ThenAndNow:
    """One input's answer in the baseline, and its answer now."""

    probe: Probe
    before: OutputFingerprint
    now: OutputFingerprint

    @cached_property
    def drift(self) -> float:
        return drift(self.before, self.now)

    @property
    def is_whole(self) -> bool:
        """Whether the baseline holds all that is compared. Probabilities alone hide a change in a confident answer."""
        return bool(self.before.logits or not self.now.logits)


def drift_within_budget(setup: ArtifactSetup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    """The source's answers to the probes are near enough to those that the baseline keeps."""
    refuse_another_miniature(setup)
    compared = _pair_with_baseline(setup, answers, probes)
    common = common_predictions(setup, answers)
    evidence = _what_is_unknown(setup, probes, compared)
    if not compared:
        return evidence

    size = _measure_drift(evidence, compared)
    evidence.details["by_input"] = _ranked_drifts(compared)
    evidence.details["covers_baseline"] = _covers(setup, probes, compared)
    changes = ChangedAnswers.of(common)
    if changes:
        evidence.record(changed=changes.share, changed_answers=len(changes.changed), compared_answers=changes.count)
    is_embedder = bool(compared[0].now.vector)
    if is_embedder and size > DEFAULT_MAX_VECTOR_DRIFT:
        evidence.details["advice"] = _REINDEX

    def hold_drift(limit: float, basis: str) -> None:
        _hold_drift(evidence, Measure(_DRIFT, size, limit, basis), _moved_most(setup, answers, compared))

    gated = changes if changes and changes.common.grader.gates_on_changes else None
    if "max_drift" in setup.budgets or "max_changed" in setup.budgets:
        if "max_changed" in setup.budgets:
            _hold_to_max_changed(setup, evidence, changes)
        if "max_drift" in setup.budgets:
            hold_drift(setup.budgets["max_drift"], "your budget max_drift")
    elif common and _labels_decide(common):
        _hold_unlabelled(evidence, common, gated)
    elif gated and gated.can_show_a_change:
        _hold_changes(evidence, gated, DEFAULT_MAX_CHANGED, "the default max_changed")
    else:
        hold_drift(DEFAULT_MAX_VECTOR_DRIFT if is_embedder else DEFAULT_MAX_DRIFT, "the default max_drift")
    return evidence


def refuse_another_miniature(setup: ArtifactSetup) -> None:
    """Raise NotApplicable if a miniature has changed though neither the matrix nor any library has."""
    old, now = setup.baseline["provenance"], setup.provenance
    if not setup.is_miniature or is_same_source(old, now):
        return
    same_libraries = all(old.get("libraries", {}).get(name) == now["libraries"][name] for name in libraries.CORE)
    if same_libraries and old.get("source") == now["source"]:
        raise NotApplicable("this release of exportgate makes the miniature differently")


def _labels_decide(common: CommonPredictions) -> bool:
    """Return whether most of the inputs have labels, and those would show a worse model."""
    if not common.have_enough_labels:
        return False
    grader = common.grader
    return len(common.labelled) >= _unlabelled_count(common) and grader.can_show_a_drop(grader.grade(common.before))


def _unlabelled_count(common: CommonPredictions) -> int:
    """Return how many of today's units have no label."""
    choices = common.grader.choices(common.now)
    if choices:
        return len(choices.keys() - set(common.labelled))
    return len(common.grader.items) - len(common.all_labelled)


def _hold_unlabelled(evidence: Evidence, common: CommonPredictions, changes: ChangedAnswers | None) -> None:
    """Judge the inputs that have no label, where the labels decide for the rest."""
    evidence.unjudged = "your labels decide, in test_no_score_drop"
    unlabelled = changes.unlabelled() if changes else None
    if unlabelled and unlabelled.count >= FEWEST_UNITS:
        _hold_changes(evidence, unlabelled, DEFAULT_MAX_CHANGED, "the default max_changed for unlabelled inputs")
    elif count := _unlabelled_count(common):
        evidence.not_checked.append(f"changes to the answers for {count:,} of your inputs, which have no label")


def _measure_drift(evidence: Evidence, compared: Sequence[_ThenAndNow]) -> float:
    """Return the drift that max_drift limits, and record it with its parts."""
    sizes = _mean_drifts(compared)
    if (in_order := _drift_in_order(compared)) is not None:
        evidence.record(order_drift=in_order)
        sizes.append(in_order)
    size = max(sizes)
    evidence.record(drift=size, largest_drift=max(size, *(each.drift for each in compared)), inputs=len(compared))
    return size


def _ranked_drifts(compared: Sequence[_ThenAndNow]) -> list[tuple[int, float]]:
    """Return some of the inputs' drifts for the report to plot, the largest first, each after its rank."""
    ranked = list(enumerate(sorted((round(each.drift, 4) for each in compared), reverse=True), 1))
    return ranked[:: math.ceil(len(ranked) / _MOST_PLOTTED)]


def _hold_drift(evidence: Evidence, measure: Measure, moved: Sequence[Example]) -> None:
    evidence.add(1, {}, [measure])
    evidence.details["examples"] = [example.as_row() for example in moved]
    if measure.holds:
        return
    lines = [f"The model answers differently: {measure}. These moved most:", *map(_described, moved)]
    if "advice" in evidence.details:
        lines.append(evidence.details["advice"])
    lines.append(f"{ACCEPT} To allow changes of this size for good, raise max_drift.")
    evidence.problems.append("\n".join(lines))


def _hold_to_max_changed(setup: ArtifactSetup, evidence: Evidence, changes: ChangedAnswers | None) -> None:
    if changes:
        _hold_changes(evidence, changes, setup.budgets["max_changed"], "your budget max_changed")
    elif not is_same_source(setup.baseline["provenance"], setup.provenance):
        lack = "max_changed limits labels, spans, entities or best passages, and the baseline has none for your inputs."
        evidence.doubts.append(f"{lack} {SAVE_AGAIN}")


def _hold_changes(evidence: Evidence, changes: ChangedAnswers, limit: float, basis: str) -> None:
    measure = Measure(_CHANGED, changes.share, limit, basis)
    evidence.add(changes.count, {}, [measure])
    # Whoever allows more changes than the default may well mean a class to go.
    if limit <= DEFAULT_MAX_CHANGED:
        evidence.problems += changes.collapsed_classes()
    if not measure.holds:
        counted = f"{len(changes.changed):,} of its {changes.count:,} answers have changed"
        evidence.problems.append(f"{counted}, which is {changes.share:.1%}, and {basis} is {limit:g}.")
    if evidence.problems and changes.changed:
        evidence.problems += ["These are among them (the baseline -> now):", *changes.example_lines()]
        cure = "Labels in your inputs would show whether it is better or worse. " if not changes.common.labelled else ""
        evidence.problems.append(f"{cure}{ACCEPT} To allow so many changes for good, raise max_changed.")


def _covers(setup: ArtifactSetup, probes: Sequence[Probe], compared: Sequence[_ThenAndNow]) -> str:
    """Return which inputs were compared, in words."""
    own_count = sum(bool(probe.origin) for probe in probes)
    own_compared = sum(bool(each.probe.origin) for each in compared)
    parts = []
    if own_compared < own_count:
        parts.append(f"{own_compared:,} of your {own_count:,} inputs")
    elif own_count:
        parts.append(f"all {own_count:,} of your inputs")
    if len(compared) > own_compared:
        parts.append(f"{len(compared) - own_compared} built-in inputs")
    gone = len(setup.baseline["answers"]) - len(compared)
    return " and ".join(parts) + (f" ({gone:,} of the baseline's have gone)" if gone > 0 else "")


def _pair_with_baseline(setup: ArtifactSetup, answers: Answers, probes: Sequence[Probe]) -> list[_ThenAndNow]:
    """Return the inputs that the baseline has an answer to, of the kind that the model gives now."""
    now = snapshot.fingerprints(setup, answers, probes)
    # If the number of inputs has changed much, one side has kept less of each answer.
    detail = detail_for(max(len(probes), len(setup.baseline["answers"])))
    compared = [
        _ThenAndNow(probes[index], read_fingerprint(stored).with_detail(detail), now[index].with_detail(detail))
        for index, stored in stored_answers(setup).items()
    ]
    return [each for each in compared if _kind(each.before) == _kind(each.now)]


def _what_is_unknown(setup: ArtifactSetup, probes: Sequence[Probe], compared: Sequence[_ThenAndNow]) -> Evidence:
    """Return what the inputs that could not be compared leave in doubt."""
    evidence = Evidence()
    for note in setup.source.checkpoint.notes:
        if note.startswith(UNREACHED):
            cure = "Run again when it can be reached, or give a commit as `revision`."
            evidence.doubts.append(f"The source may have changed: {note}. {cure}")
    if is_same_source(setup.baseline["provenance"], setup.provenance):
        # What the baseline cannot answer has not moved, since the source's digest has not.
        evidence.compared += 1
        evidence.record(drift=0.0)
        return evidence
    for are_pairs, kind in ((False, "single inputs"), (True, "pairs")):
        now = sum(snapshot.is_pair(probe) == are_pairs for probe in probes)
        then = sum(("query" in answer) == are_pairs for answer in setup.baseline["answers"])
        in_common = sum(each.is_whole and snapshot.is_pair(each.probe) == are_pairs for each in compared)
        if now and not are_enough(in_common, then, now):
            lack = f"only {in_common:,} of the {now:,} {kind} can be compared with the baseline, which has {then:,}"
            evidence.doubts.append(f"The source has changed, and {lack}. {SAVE_AGAIN}")
            continue
        if in_common < now:
            evidence.not_checked.append(f"drift on {now - in_common:,} of the {now:,} {kind}, which the baseline lacks")
        if in_common < then:
            evidence.not_checked.append(f"{then - in_common:,} of the baseline's {then:,} {kind}, which have gone")
    return evidence


def _mean_drifts(compared: Sequence[_ThenAndNow]) -> list[float]:
    """Return the mean drift of the single inputs and that of the pairs, where there are any."""
    singles = [each.drift for each in compared if not each.now.query]
    pairs = [each.drift for each in compared if each.now.query]
    return [statistics.fmean(drifts) for drifts in (singles, pairs) if drifts]


def _drift_in_order(compared: Sequence[_ThenAndNow]) -> float | None:
    """Return how much the order of each query's passages has changed, or None if they had no order."""
    pairs = [each for each in compared if each.now.query]
    queries = [each.now.query for each in pairs]
    return misordered(queries, [float(each.before.score) for each in pairs], [float(each.now.score) for each in pairs])


def _moved_most(setup: ArtifactSetup, answers: Answers, compared: Sequence[_ThenAndNow]) -> list[Example]:
    order = sorted(range(len(compared)), key=lambda index: -compared[index].drift)
    shown = [index for index in order[:_MOST_EXAMPLES] if compared[index].drift > _LEAST_DRIFT_SHOWN]
    probes = [each.probe for each in compared]
    before = [each.before for each in compared]
    return examples(setup, answers, probes, before, [each.now for each in compared], shown)


def _kind(answer: OutputFingerprint) -> tuple[bool, bool]:
    """Return whether an answer is to a pair, and whether it is an embedding."""
    return bool(answer.query), bool(answer.vector)


def _described(example: Example) -> str:
    quoted = f"\n  input:  {example.input!r}\n  before: {example.before!r}\n  now:    {example.now!r}"
    if not example.origin:
        return f"  a built-in input, by {example.drift:.2g}{quoted}"
    return f"  {example.origin}, by {example.drift:.2g}{private(quoted)}"
