"""Whether a score against the user's labels has fallen too far: from source to artifact, or from baseline to now.

A drop fails if it is both larger than is allowed and significant. One that is too large to pass, and that chance could
explain, is inconclusive.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from exportgate.core.private import private
from exportgate.judge.evidence import Evidence
from exportgate.metrics.measure import figure
from exportgate.reports.metric_words import word_for
from exportgate.scoring.labelled import ClassChange, ScoreChange, score_change
from exportgate.tasks.graders.base import Grader, Predictions

# A drop this far past the default is too large to pass, even where the inputs are too few to make it significant.
_INCONCLUSIVE_MARGIN = 0.04
# One class's recall may fall this many times as far as the whole score, and always by this much: between two
# trainings, classes that are alike trade rows.
_CLASS_FACTOR = 5
_LEAST_CLASS_DROP = 0.2
# A class that has lost half of its hits, and this many, does not pass either.
_FEWEST_LOST = 4
# How many rows a message shows, and how many a report keeps.
_ROWS_SHOWN = 5
_ROWS_KEPT = 50
_CLASSES_NAMED = 5
_LONGEST_INPUT = 160


@dataclass(frozen=True)
class Candidate:
    """One of the two models that are compared."""

    # Its key in report.json: "baseline", "source" or "artifact".
    key: str
    # What a message calls it.
    name: str
    predictions: Predictions


@dataclass(frozen=True)
class ScoreComparison:
    """Two models on the same labelled inputs. The second may not be worse than the first."""

    grader: Grader
    before: Candidate
    after: Candidate
    change: ScoreChange

    @classmethod
    def of(cls, grader: Grader, before: Candidate, after: Candidate) -> "ScoreComparison":
        """Grade two models' predictions, which are for the same inputs."""
        change = score_change(grader, grader.grade(before.predictions), grader.grade(after.predictions))
        return cls(grader, before, after, change)

    def judge(self, budgets: Mapping[str, float], default: float | None) -> Evidence:
        """Return the evidence of the headline and of each class. With no budget and no default, nothing is judged."""
        change = self.change
        evidence = Evidence(details={"labels": self._details()})
        evidence.record(score_drop=change.drop)
        if change.broken is not None and change.mended is not None:
            evidence.record(right_to_wrong=change.broken, wrong_to_right=change.mended)
        allowed = budgets.get("max_score_drop", default)
        if allowed is None:
            return evidence

        evidence.compared = change.after.units
        self._hold_headline(evidence, allowed, is_default="max_score_drop" not in budgets)
        failed_classes = self._hold_classes(evidence, max(_LEAST_CLASS_DROP, _CLASS_FACTOR * allowed))
        if evidence.problems:
            of_those_classes = [unit for each in failed_classes for unit in each.worse_units]
            evidence.problems += self._row_lines(list(dict.fromkeys([*of_those_classes, *change.worse_units])))
        return evidence

    def _hold_headline(self, evidence: Evidence, allowed: float, is_default: bool) -> None:
        change = self.change
        # A difference of two shares may be a rounding error over a limit that it equals.
        excess = round(change.drop - allowed, 9)
        limit = f"{'the default' if is_default else 'your'} max_score_drop of {allowed:g}"
        p_value = _in_words(change.p_value)
        if excess > 0 and change.is_significant:
            evidence.problems.append(f"{self._summary()} The drop is over {limit}, and is significant ({p_value}).")
        elif excess > (_INCONCLUSIVE_MARGIN if is_default else 0):
            why = f"The drop is over {limit}, yet chance could explain it ({p_value})."
            evidence.doubts.append(f"{self._summary()} {why} More {self.grader.unit_name} would settle it.")

    def _hold_classes(self, evidence: Evidence, allowed: float) -> list[ClassChange]:
        """Add a problem or a doubt for each class whose recall has fallen too far. Return those that fail."""
        if self.change.classes and allowed >= 1:
            evidence.not_checked.append("each class's recall, since your max_score_drop allows any class to be lost")
        fallen = sorted((each for each in self.change.classes if each.drop > allowed), key=lambda each: -each.drop)
        failed = [each for each in fallen if each.is_significant]
        for each in failed[:_CLASSES_NAMED]:
            evidence.problems.append(f"{self._class_summary(each)}, which is significant ({_in_words(each.p_value)}).")
        for each in fallen:
            lost = each.before.hits - each.after.hits
            if not each.is_significant and lost >= max(_FEWEST_LOST, each.before.hits / 2):
                cure = "More inputs of that class would show whether that is chance."
                evidence.doubts.append(f"{self._class_summary(each)}. {cure}")
        return failed

    def _summary(self) -> str:
        """Return a sentence with the headline of both models, and how many answers have changed each way."""
        change, headline = self.change, self.grader.headline
        before, after = (figure(score.values[headline]) for score in (change.before, change.after))
        text = (
            f"On {change.after.units:,} {self.grader.unit_name}, {word_for(headline.name)} is {before} "
            f"for {self.before.name} and {after} for {self.after.name}"
        )
        if change.broken is None:
            return f"{text}."
        return f"{text}: {change.broken:,} went from right to wrong, and {change.mended:,} from wrong to right."

    def _class_summary(self, change: ClassChange) -> str:
        before, after = change.before, change.after
        return f"Recall of {after.name!r} fell from {before.hits:,} to {after.hits:,} of {after.labelled:,}"

    def _details(self) -> dict[str, object]:
        """Return the comparison as report.json has it. reports/label_table.py reads it."""
        sides = {}
        for candidate, score in ((self.before, self.change.before), (self.after, self.change.after)):
            sides[candidate.key] = {
                "metrics": {metric.name: value for metric, value in score.values.items()},
                "intervals": {metric.name: list(interval) for metric, interval in score.intervals.items()},
                "recall": [[each.name, each.hits, each.labelled] for each in score.recalls],
            }
        return {
            "metric": self.grader.headline.name,
            "covers": f"{self.change.after.units:,} {self.grader.unit_name}",
            "sides": sides,
            "summary": self._summary(),
            "p_value": self.change.p_value,
            "worse": [self._row(unit) for unit in self.change.worse_units[:_ROWS_KEPT]],
        }

    def _row(self, unit: int) -> dict[str, str]:
        item = self.grader.items[unit]
        row = {"from": item.origin, "input": item.label[:_LONGEST_INPUT]}
        if gold := self.grader.describe_gold(unit):
            row["label"] = gold
        row["before"] = self.grader.describe(unit, self.before.predictions)
        row["after"] = self.grader.describe(unit, self.after.predictions)
        return row

    def _row_lines(self, units: Sequence[int]) -> list[str]:
        """Return the lines that show the first few of the units that got worse."""
        if not units:
            return []
        lines = [f"Worse on {len(units):,}, such as these ({self.before.name} -> {self.after.name}):"]
        for row in map(self._row, units[:_ROWS_SHOWN]):
            labelled = f", labelled {row['label']}" if "label" in row else ""
            answers = f"{labelled}: {row['before']} -> {row['after']}"
            if self.grader.quotes_inputs:
                answers = private(answers)
            quotation = "" if row["input"] == row["from"] else private(f"\n      {row['input']!r}")
            lines.append(f"  {row['from']}{answers}{quotation}")
        return lines


def _in_words(p_value: float) -> str:
    return f"p = {p_value:.1g} in a paired test"
