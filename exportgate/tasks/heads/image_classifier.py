"""A classifier of images, which may come with their right labels."""

from collections.abc import Sequence
from dataclasses import replace

from exportgate.metrics.measure import MEAN_KL, TOP1, Metric
from exportgate.pipelines.items import transcript_of
from exportgate.tasks.base import Compared, Score
from exportgate.tasks.heads.classifier import Classifier


class ImageClassifier(Classifier):
    """A label for each image. The model's own mistakes are no fault of an export, so accuracy is only reported."""

    metrics = (MEAN_KL, TOP1)

    def score(self, compared: Compared) -> Score:
        score = super().score(compared)
        right_labels = {row: transcript_of(item) for row, item in enumerate(compared.items) if transcript_of(item)}
        if not right_labels:
            return score

        def accuracy(labels: Sequence[str]) -> float:
            return sum(labels[row] == label for row, label in right_labels.items()) / len(right_labels)

        of_artifact, of_reference = self.both_in_words(compared)
        values = {
            **score.values,
            Metric("labelled"): len(right_labels),
            Metric("accuracy", best=1): accuracy(of_artifact),
            Metric("reference_accuracy", best=1): accuracy(of_reference),
        }
        return replace(score, values=values)
