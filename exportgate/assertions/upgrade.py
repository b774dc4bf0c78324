"""A cell against its entry in the baseline, in all but speed."""

import statistics
from collections.abc import Iterator
from typing import Any

from exportgate.assertions.claims import checks_of
from exportgate.cells.run import CellRun
from exportgate.core.errors import GateError, NotApplicable
from exportgate.matrix.schema import Cell
from exportgate.parity.evidence import HIGHER_IS_BETTER, Evidence, Measure
from exportgate.parity.fingerprint import OutputFingerprint, drift
from exportgate.reports import snapshot

# Where there is no budget on the value itself: by what share of the baseline's a size, and a loss, may grow.
SIZE_GROWTH, LOSS_GROWTH = 0.05, 1.0
ACCEPT = "If that is meant, save the baseline again from a run of the whole matrix."
_EXAMPLES = 3


class BaselineCoverage:
    def __init__(self, cell: Cell, evidence: Evidence) -> None:
        self._cell, self._evidence = cell, evidence

    def assert_all_present(self) -> None:
        passed = (self._cell.recorded or {})["checks"]
        self._evidence.add(1 + len(passed), {})
        if self._cell.gone:
            raise AssertionError(f"{self._cell.id} is in the baseline, and has gone from the matrix. {ACCEPT}")
        if gone := sorted(set(passed) - set(checks_of(self._cell))):
            raise AssertionError(f"{', '.join(gone)} passed in the baseline, and has gone from the matrix. {ACCEPT}")
        for known in self._cell.model.known_failures:
            if known.target == self._cell.target.name and known.check in passed:
                raise AssertionError(f"{known.check} passed in the baseline, and is now a known failure. {ACCEPT}")


class Upgrade:
    def __init__(self, run: CellRun, evidence: Evidence) -> None:
        self._run, self._evidence, self._old = run, evidence, run.cell.recorded or {}
        self._same_inputs = self._old["provenance"].get("inputs") == run.provenance["inputs"]

    def signature_changes(self) -> Iterator[str]:
        old, new = self._old["signature"], snapshot.signature(self._run)
        yield from (f"It has a new limit: {note}." for note in new["limits"] if not _was_limited(note, old["limits"]))
        for side in (side for side in {**old, **new} if side != "limits"):
            before, after = old.get(side, []), new.get(side, [])
            yield from (f"The {side} have lost {line}." for line in before if line not in after)
            yield from (f"The {side} have gained {line}." for line in after if line not in before)

    def growth_measures(self) -> list[Measure]:
        before, after = self._old["artifact"]["bytes"] / 1e6, self._run.artifact.bytes / 1e6
        measures = list(self._measures("size_mb", before, after, "size_mb", 0))
        rows = [{"metric": "size_mb", "baseline": before, "now": after}]
        for group, (found, count) in snapshot.scores(self._run).items():
            old = self._old["scores"].get(group, {}) if group == "natural" or self._same_inputs else {}
            for name in (name for name in found if name in old):
                budget, chance = snapshot.SCORES[name]
                # Among few positions, each near-tie that flips is several per cent.
                chance = max(chance, 3 / count) if name in ("top1", "neighbours") else chance
                measures += self._measures(name, old[name], found[name], budget, chance)
                label = name + " on your inputs" * (group == "own")
                rows.append({"metric": label, "baseline": old[name], "now": found[name]})
        self._evidence.details["against_baseline"] = rows
        return measures

    def assert_drift_within_budget(self) -> None:
        budget, old = self._run.budgets.get("max_drift"), {each["id"]: each for each in self._old["answers"]}
        now = snapshot.fingerprints(self._run)
        pairs = [(old[new["id"]], new) for new in now if new["id"] in old]
        if self._same_inputs and len(now) == len(self._old["answers"]):
            # A new tokenizer may spell an input differently, and such an input matters most.
            pairs = list(zip(self._old["answers"], now, strict=True))
        if not pairs:
            reason = "the baseline has answers to none of these inputs"
            if budget is None:
                raise NotApplicable(reason)
            raise GateError(f"max_drift was not measured: {reason}. Change the inputs and the model in separate steps.")
        moved = sorted(((drift(*map(_fingerprint, pair)), *pair) for pair in pairs), key=lambda each: -each[0])
        mean = statistics.fmean(each[0] for each in moved)
        examples = [
            {"input": after["input"], "before": before["says"], "now": after["says"], "drift": f"{size:.2g}"}
            for size, before, after in moved[:_EXAMPLES]
            if size > 1e-3
        ]
        measures = [] if budget is None else [Measure("drift", mean, budget, "your budget max_drift")]
        self._evidence.add(len(pairs), {"drift": mean, "largest_drift": moved[0][0]}, measures)
        self._evidence.details["examples"] = examples
        if not all(measure.holds for measure in measures):
            lines = [f"  {name + ':':<8}{text!r}" for example in examples for name, text in example.items()]
            raise AssertionError(
                "\n".join([f"The model answers differently: {measures[0]}. These moved most:", *lines])
            )

    def _measures(self, name: str, old: float, new: float, budget: str | None, chance: float) -> Iterator[Measure]:
        """A budget on the value itself takes the place of the default growth."""
        budgets = self._run.budgets
        key, usual = ("max_size_growth", SIZE_GROWTH) if name == "size_mb" else ("max_loss_growth", LOSS_GROWTH)
        if budget in budgets:
            yield Measure(name, new, budgets[budget], f"your budget {budget}; it was {old:.3g}")
        # The error has no budget of its own, and follows those on quality.
        replaced = budget in budgets or (budget is None and set(budgets) & set(self._run.subject.task.BUDGETS))
        if key in budgets or not replaced:
            growth, higher = budgets.get(key, usual), name in HIGHER_IS_BETTER
            loss = (1 + growth) * (1 - old if higher else old) + chance
            yield Measure(name, new, 1 - loss if higher else loss, f"it was {old:.3g}, and {key} is {growth:g}")


def _was_limited(note: str, earlier: list[str]) -> bool:
    """A limit that has been raised is no new limit."""
    kind, _, size = note.partition(" up to ")
    return note in earlier or any(
        size and each.startswith(kind) and int(each.split()[-1]) < int(size) for each in earlier
    )


def _fingerprint(stored: dict[str, Any]) -> OutputFingerprint:
    return OutputFingerprint(**{name: value for name, value in stored.items() if name != "id"})
