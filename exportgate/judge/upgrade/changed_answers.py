"""Which of a model's answers have changed since the baseline: a label, the entities, a span or the best passage."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from exportgate.core.private import private
from exportgate.judge.upgrade.common_inputs import CommonPredictions
from exportgate.tasks.graders.base import FEWEST_UNITS

# A class has collapsed if it is no longer given to over half of the inputs that had it, and to at least this many.
_FEWEST_LOST = 5
_ROWS_SHOWN = 5


@dataclass(frozen=True)
class ChangedAnswers:
    """What the baseline's model and today's have chosen, for each unit that both have."""

    common: CommonPredictions
    before: Mapping[int, Hashable]
    now: Mapping[int, Hashable]

    @classmethod
    def of(cls, common: CommonPredictions | None) -> "ChangedAnswers | None":
        """Return both models' choices, or None if there are none to compare."""
        if common is None:
            return None
        before, now = common.grader.choices(common.before), common.grader.choices(common.now)
        in_both = {unit: choice for unit, choice in now.items() if unit in before}
        return cls(common, before, in_both) if in_both else None

    def unlabelled(self) -> "ChangedAnswers | None":
        """Return the choices for the units that have no label, or None if all have one."""
        labelled = set(self.common.labelled)
        now = {unit: choice for unit, choice in self.now.items() if unit not in labelled}
        return replace(self, now=now) if now else None

    @property
    def count(self) -> int:
        """How many answers were compared."""
        return len(self.now)

    @property
    def can_show_a_change(self) -> bool:
        """Whether there are enough answers, and they vary. A tagger that finds nothing in them could be any model."""
        return self.count >= FEWEST_UNITS and len({self.before[unit] for unit in self.now}) > 1

    @property
    def changed(self) -> list[int]:
        """The units whose answer has changed."""
        return [unit for unit, choice in self.now.items() if choice != self.before[unit]]

    @property
    def share(self) -> float:
        return len(self.changed) / self.count

    def collapsed_classes(self) -> list[str]:
        """Return a sentence for each class that most of its inputs have lost. In a small one, the share hides that."""
        classes_in = self.common.grader.classes_in
        had = Counter[str]()
        lost = Counter[str]()
        for unit, choice in self.now.items():
            had.update(classes_in(self.before[unit]))
            lost.update(set(classes_in(self.before[unit])) - set(classes_in(choice)))
        return [
            f"Of the {had[name]:,} inputs that were given the class {name!r}, {count:,} no longer are."
            for name, count in lost.most_common()
            if count >= _FEWEST_LOST and 2 * count > had[name]
        ]

    def example_lines(self) -> list[str]:
        """Return a line for each of the first few that have changed, with both answers."""
        grader = self.common.grader
        lines = []
        for unit in self.changed[:_ROWS_SHOWN]:
            item = grader.items[unit]
            both = f": {grader.describe(unit, self.common.before)} -> {grader.describe(unit, self.common.now)}"
            lines.append(f"  {item.name}{private(both) if grader.quotes_inputs else both}")
        return lines
