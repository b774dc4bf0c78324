"""A vector for each token, pooled into one for the input."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.metrics.fingerprint import OutputFingerprint, vector_of
from exportgate.metrics.measure import Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.pipeline import Pipeline, encoder_only
from exportgate.pipelines.transforms import transformed
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Compared, Head, Score

COSINE = Metric("cosine", 1, "min_cosine", (0.99999, 0.999, 0.995, 0.98, 0.9), noise=1e-5)
NEIGHBOURS = Metric("neighbours", 1, "min_neighbours", (0.99, 0.97, 0.93, 0.85, 0.6), noise=0.01, counted=True)
_EXAMPLES = 5


class Embedding(Head):
    metrics = (COSINE, NEIGHBOURS)
    unused_weights = ("pooler.",)

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return encoder_only(inputs, "last_hidden_state", per_position=True)

    def embedder(self, folder: Path) -> Callable[[Answer], Array]:
        """What makes one vector of the answer to one input."""
        return lambda answer: answer.sketch.mean(0)

    def score(self, compared: Compared) -> Score:
        items, embed = compared.items, self.embedder(compared.checkpoint.folder)
        ours, theirs = ([_unit(embed(answer)) for answer in side] for side in (compared.ours, compared.theirs))
        cosines = np.nan_to_num(np.sum(np.multiply(ours, theirs), axis=1), nan=-1)
        score = Score({Metric("least_cosine", 1): float(cosines.min())}).with_means({COSINE: cosines})
        if len(items) < 3:
            return score
        found, right = (np.inner(side, side) - 3 * np.eye(len(items)) for side in (ours, theirs))
        nearest = {"artifact": np.nan_to_num(found).argmax(1), "reference": right.argmax(1)}
        # Two texts that the reference finds equally near are both right.
        agree = right[np.arange(len(items)), nearest["artifact"]] >= right.max(1) - 1e-6
        examples = [
            (items[index], {side: f"nearest to: {items[others[index]].label}" for side, others in nearest.items()})
            for index in np.flatnonzero(~agree)[:_EXAMPLES]
        ]
        return replace(score, examples=examples).with_means({NEIGHBOURS: agree})

    def fingerprint(self, facts: Facts, checkpoint: Checkpoint, label: str, answer: Answer) -> OutputFingerprint:
        return OutputFingerprint(label, "", vector=vector_of(_unit(self.embedder(checkpoint.folder)(answer))))


def _unit(vector: Array) -> Array:
    return transformed("l2", vector.astype(np.float64))
