"""A box and a label for each of a detector's object queries, as in DETR."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from exportgate.metrics.answer import Answer
from exportgate.metrics.found import Found, loaded, matched
from exportgate.metrics.measure import MEAN_KL, Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item
from exportgate.pipelines.pipeline import Pipeline, Stage
from exportgate.pipelines.transforms import transformed
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Compared, Score
from exportgate.tasks.heads.finder import Finder

BOXES = Metric("box_agreement", 1, "min_box_agreement", (0.99, 0.98, 0.95, 0.9, 0.7), noise=0.01, counted=True)
OVERLAP = Metric("box_overlap", 1, "min_box_overlap", (0.999, 0.99, 0.97, 0.95, 0.85), noise=1e-3)
# A box counts from this score. Its match may have half of that, so a box that just crosses the line is not lost.
_CONFIDENT = 0.5
# The intersection over union from which two boxes match.
_LEAST_OVERLAP = 0.5


class Detector(Finder):
    """The objects in an image, the most confident first. Their corners are in shares of the image's sides."""

    metrics = (BOXES, OVERLAP, replace(MEAN_KL, defaults=()))
    labels = ("ball", "box", "fence", "flag")

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return Pipeline((Stage("model", inputs, "logits", beside=("pred_boxes",), holds_logits=True),))

    def find(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> list[Found]:
        boxes = answer.extras["pred_boxes"].astype(np.float64)
        if len(answer.logits) != len(boxes) or boxes.shape[1] != 4:
            return []
        centres = boxes[:, :2]
        sides = boxes[:, 2:]
        corners = np.hstack([centres - sides / 2, centres + sides / 2])

        # A column beyond the labels stands for no object. Without one, each label is scored by itself.
        label_count = len(facts.labels)
        activation = "softmax" if answer.logits.shape[1] > label_count else "sigmoid"
        probabilities = transformed(activation, answer.logits)[:, :label_count]
        scores = probabilities.max(1)
        found = []
        for query in np.argsort(-scores, kind="stable"):
            # Boxes that do not count are kept too, down to half the score, as matches for the other side's.
            if scores[query] >= min(_CONFIDENT, scores.max()) / 2:
                label = facts.labels[probabilities[query].argmax()]
                found.append(Found(label, corners[query].round(5).tolist(), scores[query]))
        return found

    def describe(self, found: Found) -> str:
        return f"{found.label} at {' '.join(f'{side:.2f}' for side in found.box)}"

    def in_words(self, facts: Facts, answer: Answer) -> str:
        return "; ".join(map(self.describe, _counted(loaded(answer.text)))) or "nothing"

    def agreement(self, of_artifact: Sequence[Found], of_reference: Sequence[Found]) -> tuple[int, int]:
        with_a_match = len(_overlaps(of_artifact, of_reference))
        counted = len(_counted(of_artifact)) + len(_counted(of_reference))
        return with_a_match, counted

    def score(self, compared: Compared) -> Score:
        overlaps = []
        for artifact, reference in zip(compared.artifact, compared.reference, strict=True):
            overlaps.append(np.array(_overlaps(loaded(artifact.text), loaded(reference.text))))
        return super().score(compared).with_means({OVERLAP: overlaps})


def _counted(found: Sequence[Found]) -> list[Found]:
    """Return the confident boxes, or else the best one, so that every image counts for something."""
    return [each for each in found if each.score >= _CONFIDENT] or list(found[:1])


def _overlaps(of_artifact: Sequence[Found], of_reference: Sequence[Found]) -> list[float]:
    """Return the overlap of each box that counts, on either side, with its match on the other, if it has one."""
    matches = matched(_counted(of_artifact), of_reference, _LEAST_OVERLAP)
    matches += matched(_counted(of_reference), of_artifact, _LEAST_OVERLAP)
    return [overlap for _, _, overlap in matches]
