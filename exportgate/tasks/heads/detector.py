"""A box and a label for each of a model's queries."""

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
_SURE, _LEAST_OVERLAP = 0.5, 0.5


class Detector(Finder):
    metrics = (BOXES, OVERLAP, replace(MEAN_KL, defaults=()))
    labels = ("ball", "box", "fence", "flag")

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return Pipeline((Stage("model", inputs, "logits", beside=("pred_boxes",), holds_logits=True),))

    def find(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> list[Found]:
        """The surest first, in shares of the image's sides. A column beyond the labels stands for no object."""
        count, boxes = len(facts.labels), answer.extras["pred_boxes"].astype(np.float64)
        if len(answer.logits) != len(boxes) or boxes.shape[1] != 4:
            return []
        chances = transformed("softmax" if answer.logits.shape[1] > count else "sigmoid", answer.logits)[:, :count]
        scores, corners = chances.max(1), np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        return [
            Found(facts.labels[chances[query].argmax()], corners[query].round(5).tolist(), scores[query])
            for query in np.argsort(-scores, kind="stable")
            if scores[query] >= min(_SURE, scores.max()) / 2
        ]

    def agreeing(self, ours: Sequence[Found], theirs: Sequence[Found]) -> tuple[int, int]:
        return len(_overlaps(ours, theirs)), len(_counted(ours)) + len(_counted(theirs))

    def says(self, facts: Facts, answer: Answer) -> str:
        return "; ".join(map(self.worded, _counted(loaded(answer.text)))) or "nothing"

    def worded(self, found: Found) -> str:
        return f"{found.label} at {' '.join(f'{side:.2f}' for side in found.box)}"

    def score(self, compared: Compared) -> Score:
        score, sides = super().score(compared), zip(compared.ours, compared.theirs, strict=True)
        sizes = [np.array(_overlaps(loaded(one.text), loaded(other.text))) for one, other in sides]
        return score.with_means({OVERLAP: sizes})


def _counted(found: Sequence[Found]) -> list[Found]:
    """Where none is sure, the best, so that every image says something."""
    return [each for each in found if each.score >= _SURE] or list(found[:1])


def _overlaps(ours: Sequence[Found], theirs: Sequence[Found]) -> list[float]:
    """For each box that counts, on either side, and that the other side has too."""
    return [
        size
        for side, other in ((ours, theirs), (theirs, ours))
        for _, _, size in matched(_counted(side), other, _LEAST_OVERLAP)
    ]
