"""A vector for each token, pooled into one for the input."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.metrics.fingerprint import OutputFingerprint, vector_of
from exportgate.metrics.measure import Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item
from exportgate.pipelines.pipeline import Pipeline, encoder_only
from exportgate.pipelines.transforms import transformed
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import MOST_EXAMPLES, Compared, Head, Score

COSINE = Metric("cosine", 1, "min_cosine", (0.99999, 0.999, 0.995, 0.98, 0.9), noise=1e-5)
NEIGHBOURS = Metric("neighbours", 1, "min_neighbours", (0.99, 0.97, 0.93, 0.85, 0.6), noise=0.01, counted=True)
_LEAST_COSINE = Metric("least_cosine", best=1)
# With fewer inputs, each has no choice of neighbour.
_FEWEST_FOR_NEIGHBOURS = 3
# Two inputs whose cosines to a third are this close in the reference are both its nearest.
_TIE = 1e-6


class Embedding(Head):
    """One vector for each input, which is scored by its direction and by its nearest neighbour."""

    metrics = (COSINE, NEIGHBOURS)
    unused_weights = ("pooler.",)

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return encoder_only(inputs, "last_hidden_state", per_position=True)

    def pooler(self, folder: Path) -> Callable[[Answer], Array]:
        """Return the function that makes one vector of the answer to one input."""
        return lambda answer: answer.sketch.mean(0)

    def score(self, compared: Compared) -> Score:
        pool = self.pooler(compared.checkpoint.folder)
        of_artifact = np.array([_unit_vector(pool(answer)) for answer in compared.artifact])
        of_reference = np.array([_unit_vector(pool(answer)) for answer in compared.reference])
        cosines = cosines_of_rows(of_artifact, of_reference)
        score = Score({_LEAST_COSINE: float(cosines.min())}).with_means({COSINE: cosines})
        if len(compared.items) < _FEWEST_FOR_NEIGHBOURS:
            return score
        return _with_neighbours(score, compared.items, of_artifact, of_reference)

    def fingerprint(self, facts: Facts, checkpoint: Checkpoint, label: str, answer: Answer) -> OutputFingerprint:
        pool = self.pooler(checkpoint.folder)
        return OutputFingerprint(label, "", vector=vector_of(_unit_vector(pool(answer))))


def cosines_of_rows(one: Array, other: Array) -> Array:
    """Return the cosine of each row of `one` with the same row of `other`. Both have unit length, and NaN gives -1."""
    cosines: Array = np.nan_to_num(np.sum(one * other, axis=1), nan=-1)
    return cosines


def _with_neighbours(score: Score, items: Sequence[Item], of_artifact: Array, of_reference: Array) -> Score:
    """Return the score with the share of inputs that keep their nearest neighbour, and examples that do not."""
    artifact_nearest = np.nan_to_num(_similarities(of_artifact)).argmax(1)
    similarities = _similarities(of_reference)
    reference_nearest = similarities.argmax(1)
    # The artifact's choice of neighbour is judged by the reference's cosines, so that a tie is no disagreement.
    of_artifact_choice = similarities[np.arange(len(items)), artifact_nearest]
    agrees = of_artifact_choice >= similarities.max(1) - _TIE
    examples = []
    for row in np.flatnonzero(~agrees)[:MOST_EXAMPLES]:
        texts = {
            "artifact": f"nearest to: {items[artifact_nearest[row]].label}",
            "reference": f"nearest to: {items[reference_nearest[row]].label}",
        }
        examples.append((items[row], texts))
    return replace(score, examples=examples).with_means({NEIGHBOURS: agrees})


def _similarities(vectors: Array) -> Array:
    """Return the cosines among unit vectors, with each one's own lowered to -2, below that of any other."""
    similarities: Array = np.inner(vectors, vectors) - 3 * np.eye(len(vectors))
    return similarities


def _unit_vector(vector: Array) -> Array:
    return transformed("l2", vector.astype(np.float64))
