"""A classifier whose inputs may come with their right labels."""

from dataclasses import replace

from exportgate.metrics.measure import Metric
from exportgate.pipelines.items import transcript_of
from exportgate.tasks.base import Compared, Score
from exportgate.tasks.heads.classifier import Classifier


class Labeller(Classifier):
    def score(self, compared: Compared) -> Score:
        """The model's own mistakes are no fault of an export, so accuracy is reported and top-1 is judged."""
        score = super().score(compared)
        if not (known := {row: transcript_of(item) for row, item in enumerate(compared.items) if transcript_of(item)}):
            return score
        values = {**score.values, Metric("labelled"): len(known)}
        for name, side in (("accuracy", compared.ours), ("reference_accuracy", compared.theirs)):
            right = sum(self.says(compared.facts, side[row]) == label for row, label in known.items())
            values[Metric(name, 1)] = right / len(known)
        return replace(score, values=values)
