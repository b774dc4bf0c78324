"""Whether the model itself, in PyTorch, still answers as it did when the baseline was saved."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from exportgate.core import libraries
from exportgate.core.errors import NotApplicable
from exportgate.core.private import private
from exportgate.judge.evidence import Evidence
from exportgate.judge.upgrade import snapshot
from exportgate.judge.upgrade.drift_examples import Example, examples
from exportgate.metrics.fingerprint import OutputFingerprint, drift, misordered
from exportgate.metrics.measure import Measure, Metric
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.provenance import is_same_source
from exportgate.plan.setup import CellSetup
from exportgate.reports.baseline_answers import read_fingerprint
from exportgate.sources.hub_listing import UNREACHED

# Saving a model in bf16 moves its answers by about 0.003, and a retrain that changes them by tenths.
DEFAULT_MAX_DRIFT = 0.05
_MOST_EXAMPLES = 3
_LEAST_DRIFT_SHOWN = 1e-3
_ACCEPT = (
    "If the change is meant, accept it: run once with --save-baseline=FILE in place of --baseline=FILE, and commit "
    "that file with the change. To allow changes of this size for good, raise max_drift."
)
_CURE = "Save the baseline again from the model as it was, with today's inputs, and then change the model."


@dataclass(frozen=True)
class _ThenAndNow:
    """One input's answer in the baseline, and its answer now."""

    probe: Probe
    before: OutputFingerprint
    now: OutputFingerprint

    @property
    def drift(self) -> float:
        return drift(self.before, self.now)

    @property
    def is_whole(self) -> bool:
        """Whether the baseline holds all that is compared. Probabilities alone hide a change in a confident answer."""
        return bool(self.before.logits or not self.now.logits)


def drift_within_budget(setup: CellSetup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    """The source's answers to the probes are within max_drift of those that the baseline keeps."""
    if _is_another_miniature(setup):
        raise NotApplicable("this release of exportgate makes the miniature differently")
    compared = _pair_with_baseline(setup, answers, probes)
    evidence = _what_is_unknown(setup, probes, compared)
    if not compared:
        return evidence

    sizes = _mean_drifts(compared)
    if (in_order := _drift_in_order(compared)) is not None:
        evidence.record(order_drift=in_order)
        sizes.append(in_order)
    size = max(sizes)
    basis = "your budget max_drift" if "max_drift" in setup.budgets else "the default max_drift"
    measure = Measure(Metric("drift"), size, setup.budgets.get("max_drift", DEFAULT_MAX_DRIFT), basis)
    evidence.add(len(compared), {}, [measure])
    evidence.record(drift=size, largest_drift=max(size, *(each.drift for each in compared)))
    moved = _moved_most(setup, answers, compared)
    evidence.details["examples"] = [example.as_row() for example in moved]
    if not measure.holds:
        summary = f"The model answers differently: {measure}. These moved most:"
        evidence.problems.append("\n".join([summary, *map(_described, moved), _ACCEPT]))
    return evidence


def _is_another_miniature(setup: CellSetup) -> bool:
    """Return whether a miniature has changed though neither the matrix nor any library has."""
    old, now = setup.baseline["provenance"], setup.provenance
    if not setup.is_miniature or is_same_source(old, now):
        return False
    same_libraries = all(old.get("libraries", {}).get(name) == now["libraries"][name] for name in libraries.CORE)
    return same_libraries and old.get("source") == now["source"]


def _pair_with_baseline(setup: CellSetup, answers: Answers, probes: Sequence[Probe]) -> list[_ThenAndNow]:
    """Return the inputs that the baseline has an answer to, of the kind that the model gives now."""
    stored = setup.baseline["answers"]
    now = dict(zip(probes, snapshot.fingerprints(setup, answers, probes), strict=True))
    if snapshot.has_same_inputs(setup) and len(stored) == len(probes) and not setup.source.facts.encoder:
        # A prompt is known by how its tokens are spelt. One that a new tokenizer spells otherwise matters most.
        matches = list(zip(stored, probes, strict=True))
    else:
        found = snapshot.find_inputs([answer["id"] for answer in stored], probes)
        matches = [(answer, found[answer["id"]]) for answer in stored if answer["id"] in found]
    compared = [_ThenAndNow(probe, read_fingerprint(answer), now[probe]) for answer, probe in matches]
    return [each for each in compared if _kind(each.before) == _kind(each.now)]


def _what_is_unknown(setup: CellSetup, probes: Sequence[Probe], compared: Sequence[_ThenAndNow]) -> Evidence:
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
    answered = {each.probe for each in compared if each.is_whole}
    for kind, of_kind in _by_kind(probes).items():
        unknown = sum(probe not in answered for probe in of_kind)
        counted = f"{unknown} of the {len(of_kind)} {kind}"
        if 2 * unknown > len(of_kind):
            lack = f"The source has changed, and the baseline has no answer to compare with for {counted}."
            evidence.doubts.append(f"{lack} {_CURE}")
        elif unknown:
            evidence.not_checked.append(f"drift on {counted}, which the baseline lacks")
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


def _moved_most(setup: CellSetup, answers: Answers, compared: Sequence[_ThenAndNow]) -> list[Example]:
    order = sorted(range(len(compared)), key=lambda index: -compared[index].drift)
    shown = [index for index in order[:_MOST_EXAMPLES] if compared[index].drift > _LEAST_DRIFT_SHOWN]
    probes = [each.probe for each in compared]
    before = [each.before for each in compared]
    return examples(setup, answers, probes, before, [each.now for each in compared], shown)


def _kind(answer: OutputFingerprint) -> tuple[bool, bool]:
    """Return whether an answer is to a pair, and whether it is an embedding."""
    return bool(answer.query), bool(answer.vector)


def _by_kind(probes: Sequence[Probe]) -> dict[str, list[Probe]]:
    groups: dict[str, list[Probe]] = {}
    for probe in probes:
        groups.setdefault("pairs" if snapshot.is_pair(probe) else "single inputs", []).append(probe)
    return groups


def _described(example: Example) -> str:
    quoted = f"\n  input:  {example.input!r}\n  before: {example.before!r}\n  now:    {example.now!r}"
    if not example.origin:
        return f"  a built-in input, by {example.drift:.2g}{quoted}"
    return f"  {example.origin}, by {example.drift:.2g}{private(quoted)}"
