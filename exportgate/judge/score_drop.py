"""Whether a score against the user's labels has fallen too far: from source to artifact, or from baseline to now.

By default a drop fails if it is both larger than is allowed and significant. The user's max_score_drop is a budget like
any other: the drop's whole interval must be within it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from exportgate.core.private import private
from exportgate.judge.evidence import Evidence
from exportgate.metrics.measure import Measure, Metric, figure
from exportgate.reports.metric_words import word_for
from exportgate.scoring.labelled import ClassChange, ScoreChange, score_change
from exportgate.tasks.graders.base import Grader, Predictions

SCORE_DROP = Metric("score_drop", budget="max_score_drop")
# A drop this far past the default is too large to pass, even where the inputs are too few to make it significant.
_UNPROVEN_MARGIN = 0.04
# One class's recall may fall this many times as far as the whole score, and always by this much.
_CLASS_FACTOR = 5
_LEAST_CLASS_DROP = 0.1
# A class that has lost half of its hits, and this many, does not pass either.
_FEWEST_LOST = 4
# How many rows a message shows, and how many a report keeps.
_ROWS_SHOWN = 5
_ROWS_KEPT = 50
_CLASSES_NAMED = 5
_LONGEST_INPUT = 160


@dataclass(frozen=True)
class Candidate:
    """One of the two models that are compared: its name in a message, and its predictions."""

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
        if "max_score_drop" in budgets:
            self._hold_to_budget(evidence, allowed)
        else:
            self._hold_to_default(evidence, allowed)
        self._hold_classes(evidence, max(_LEAST_CLASS_DROP, _CLASS_FACTOR * allowed))
        if evidence.problems:
            evidence.problems += self._worse_row_lines()
        return evidence

    def _hold_to_budget(self, evidence: Evidence, allowed: float) -> None:
        measure = Measure(
            SCORE_DROP, self.change.drop, allowed, "your budget max_score_drop", interval=self.change.interval
        )
        evidence.add(0, {}, [measure])
        if not measure.settled:
            evidence.doubts.append(f"{self._summary()} {measure}. More labelled inputs would settle it.")
        elif not measure.holds:
            evidence.problems.append(f"{self._summary()} {measure}.")

    def _hold_to_default(self, evidence: Evidence, allowed: float) -> None:
        change = self.change
        if change.drop > allowed and change.is_significant:
            why = f"That is over the default max_score_drop of {allowed:g}, and is no accident ({_p(change.p_value)})."
            evidence.problems.append(f"{self._summary()} {why}")
        elif change.drop > allowed + _UNPROVEN_MARGIN:
            why = f"That is a large drop, yet chance could explain it ({_p(change.p_value)})."
            evidence.doubts.append(f"{self._summary()} {why} More labelled inputs would settle it.")

    def _hold_classes(self, evidence: Evidence, allowed: float) -> None:
        fallen = [each for each in self.change.classes if each.drop > allowed]
        fallen.sort(key=lambda each: -each.drop)
        for each in [each for each in fallen if each.is_significant][:_CLASSES_NAMED]:
            evidence.problems.append(f"{self._class_summary(each)} That is no accident ({_p(each.p_value)}).")
        for each in fallen:
            lost = each.before.hits - each.after.hits
            if not each.is_significant and lost >= max(_FEWEST_LOST, each.before.hits / 2):
                cure = "More inputs of that class would show whether that is chance."
                evidence.doubts.append(f"{self._class_summary(each)} {cure}")

    def _summary(self) -> str:
        """Return a sentence with the headline of both models, and how many answers have changed each way."""
        change, headline = self.change, self.grader.headline
        before, after = (figure(score.values[headline]) for score in (change.before, change.after))
        text = (
            f"On {change.after.units:,} labelled {self.grader.unit_name}, {word_for(headline.name)} is {before} "
            f"for {self.before.name} and {after} for {self.after.name}"
        )
        if change.broken is None:
            return f"{text}."
        return f"{text}: {change.broken:,} went from right to wrong, and {change.mended:,} from wrong to right."

    def _class_summary(self, change: ClassChange) -> str:
        before, after = change.before, change.after
        return (
            f"Of the {after.labelled:,} in the class {after.name!r}, {self.before.name} finds {before.hits:,} "
            f"and {self.after.name} {after.hits:,}."
        )

    def _details(self) -> dict[str, object]:
        """Return the comparison as report.json has it. reports/label_table.py reads it."""
        sides = {}
        for candidate, score in ((self.before, self.change.before), (self.after, self.change.after)):
            sides[candidate.name.removeprefix("the ")] = {
                "metrics": {metric.name: value for metric, value in score.values.items()},
                "intervals": {metric.name: list(interval) for metric, interval in score.intervals.items()},
                "recall": [[each.name, each.hits, each.labelled] for each in score.recalls],
            }
        return {
            "metric": self.grader.headline.name,
            "covers": f"{self.change.after.units:,} labelled {self.grader.unit_name}",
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

    def _worse_row_lines(self) -> list[str]:
        units = self.change.worse_units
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


def _p(p_value: float) -> str:
    return f"p = {p_value:.1g} in a paired test"
