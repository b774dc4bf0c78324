"""Whether the model itself, in PyTorch, still answers as it did when the baseline was saved."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from exportgate.checks.drift_examples import Example, examples
from exportgate.core import libraries
from exportgate.core.errors import NotApplicable
from exportgate.core.private import private
from exportgate.judge.evidence import Evidence
from exportgate.metrics.fingerprint import OutputFingerprint, drift, misordered
from exportgate.metrics.measure import Measure, Metric
from exportgate.pipelines.probe import Probe
from exportgate.reports import snapshot
from exportgate.reports.baseline import is_same_source
from exportgate.run.run import CellRun
from exportgate.sources.hub_listing import UNREACHED

# Saving a model in bf16 moves its answers by about 0.003, and a retrain that changes them by tenths.
DEFAULT_MAX_DRIFT = 0.05
_MOST_EXAMPLES, _LEAST_SHOWN = 3, 1e-3
_ACCEPT = (
    "If the change is meant, accept it: run once with --save-baseline=FILE in place of --baseline=FILE, and commit "
    "that file with the change. To allow changes of this size for good, raise max_drift."
)
_CURE = "Save the baseline again from the model as it was, with today's inputs, and then change the model."


@dataclass(frozen=True)
class _Compared:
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


class Drift:
    def __init__(self, run: CellRun, evidence: Evidence) -> None:
        self._run, self._evidence = run, evidence
        self._old: Mapping[str, Any] = run.cell.recorded or {}

    def assert_within_budget(self, probes: Sequence[Probe]) -> None:
        if self._is_another_miniature():
            raise NotApplicable("this release of exportgate makes the miniature differently")
        compared = self._compare(probes)
        self._note_what_is_unknown(probes, compared)
        if not compared:
            return
        size = self._overall_drift(compared)
        budgets = self._run.budgets
        basis = "your budget max_drift" if "max_drift" in budgets else "the default max_drift"
        measure = Measure(Metric("drift"), size, budgets.get("max_drift", DEFAULT_MAX_DRIFT), basis)
        self._evidence.add(len(compared), {}, [measure])
        self._evidence.record(drift=size, largest_drift=max(size, *(each.drift for each in compared)))
        moved = self._moved_most(compared)
        self._evidence.details["examples"] = [example.as_row() for example in moved]
        if not measure.holds:
            lines = [line for example in moved for line in _describe(example)]
            summary = f"The model answers differently: {measure}. These moved most:"
            raise AssertionError("\n".join([summary, *lines, _ACCEPT]))

    def _is_another_miniature(self) -> bool:
        """Return whether a miniature has changed though neither the matrix nor any library has."""
        old, now = self._old["provenance"], self._run.provenance
        if not self._run.cell.model.source.miniature or is_same_source(old, now):
            return False
        same_libraries = all(old.get("libraries", {}).get(name) == now["libraries"][name] for name in libraries.CORE)
        return same_libraries and old.get("source") == now["source"]

    def _compare(self, probes: Sequence[Probe]) -> list[_Compared]:
        """Return the inputs that the baseline has an answer to, of the kind that the model gives now."""
        stored = self._old["answers"]
        now = dict(zip(probes, snapshot.fingerprints(self._run, probes), strict=True))
        same_file = self._old["provenance"].get("inputs") == self._run.provenance["inputs"]
        found = snapshot.find_inputs([answer["id"] for answer in stored], probes)
        matches = [(answer, found[answer["id"]]) for answer in stored if answer["id"] in found]
        if same_file and len(stored) == len(probes) and not self._run.model.source.facts.encoder:
            # A prompt is known by how its tokens are spelt. One that a new tokenizer spells otherwise matters most.
            matches = list(zip(stored, probes, strict=True))
        compared = [_Compared(probe, snapshot.read_fingerprint(answer), now[probe]) for answer, probe in matches]
        return [each for each in compared if _kind(each.before) == _kind(each.now)]

    def _note_what_is_unknown(self, probes: Sequence[Probe], compared: Sequence[_Compared]) -> None:
        for note in self._run.model.source.checkpoint.notes:
            if note.startswith(UNREACHED):
                cure = "Run again when it can be reached, or give a commit as `revision`."
                self._evidence.doubts.append(f"The source may have changed: {note}. {cure}")
        if is_same_source(self._old["provenance"], self._run.provenance):
            # What the baseline cannot answer has not moved, since the source's digest has not.
            self._evidence.compared += 1
            self._evidence.record(drift=0.0)
            return
        answered = {each.probe for each in compared if each.is_whole}
        for kind, of_kind in _by_kind(probes).items():
            unknown = sum(probe not in answered for probe in of_kind)
            counted = f"{unknown} of the {len(of_kind)} {kind}"
            if 2 * unknown > len(of_kind):
                lack = f"The source has changed, and the baseline has no answer to compare with for {counted}."
                self._evidence.doubts.append(f"{lack} {_CURE}")
            elif unknown:
                self._evidence.not_checked.append(f"drift on {counted}, which the baseline lacks")

    def _overall_drift(self, compared: Sequence[_Compared]) -> float:
        """Return the largest of: the mean over single inputs, the mean over pairs, and the drift in passages' order."""
        singles = [each for each in compared if not each.now.query]
        pairs = [each for each in compared if each.now.query]
        sizes = [statistics.fmean(each.drift for each in group) for group in (singles, pairs) if group]
        queries = [each.now.query for each in pairs]
        before = [float(each.before.score) for each in pairs]
        now = [float(each.now.score) for each in pairs]
        order = misordered(queries, before, now)
        if order is not None:
            self._evidence.record(order_drift=order)
            sizes.append(order)
        return max(sizes)

    def _moved_most(self, compared: Sequence[_Compared]) -> list[Example]:
        order = sorted(range(len(compared)), key=lambda index: -compared[index].drift)
        shown = [index for index in order[:_MOST_EXAMPLES] if compared[index].drift > _LEAST_SHOWN]
        probes = [each.probe for each in compared]
        return examples(self._run, probes, [each.before for each in compared], [each.now for each in compared], shown)


def _kind(answer: OutputFingerprint) -> tuple[bool, bool]:
    """Return whether an answer is to a pair, and whether it is an embedding."""
    return bool(answer.query), bool(answer.vector)


def _by_kind(probes: Sequence[Probe]) -> dict[str, list[Probe]]:
    groups: dict[str, list[Probe]] = {}
    for probe in probes:
        groups.setdefault("pairs" if snapshot.is_pair(probe) else "single inputs", []).append(probe)
    return groups


def _describe(example: Example) -> list[str]:
    quoted = f"\n  input:  {example.input!r}\n  before: {example.before!r}\n  now:    {example.now!r}"
    if not example.origin:
        return [f"  a built-in input, by {example.drift:.2g}{quoted}"]
    return [f"  {example.origin}, by {example.drift:.2g}{private(quoted)}"]
