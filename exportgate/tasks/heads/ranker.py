"""A score for each query and passage, by which a query's passages are put in order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.metrics.measure import MEAN_KL, TOP1, Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item, query_of
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import MOST_EXAMPLES, Compared, Example, Score
from exportgate.tasks.graders.base import Grader
from exportgate.tasks.graders.ranking import RerankGrader
from exportgate.tasks.heads.classifier import RANKS, Classifier, relevance

SCORE_ERROR = Metric("score_error", budget="max_score_error", defaults=(1e-3, 0.01, 0.03, 0.05, 0.2), noise=2e-4)


class Ranker(Classifier):
    """A cross-encoder's one logit."""

    # Top-1 agreement is that of the score's sign. It matters only to a user who thresholds, so it has no default.
    metrics = (RANKS, SCORE_ERROR, MEAN_KL, replace(TOP1, defaults=()))
    label_budgets = ("min_ndcg", "max_score_drop", "max_changed")
    labels = ("LABEL_0",)

    def grader(self, facts: Facts, checkpoint: Checkpoint) -> Grader:
        return RerankGrader(facts, partial(relevance, facts))

    def in_words(self, facts: Facts, answer: Answer) -> str:
        return f"{relevance(facts, answer):.2f}"

    def score(self, compared: Compared) -> Score:
        """Return rank agreement, and the scores' error as a share of their usual size."""
        facts = compared.facts
        assert facts.encoder
        of_artifact = np.array([relevance(facts, answer) for answer in compared.artifact])
        of_reference = np.array([relevance(facts, answer) for answer in compared.reference])
        root_mean_square = float(np.sqrt(np.square(of_reference).mean()))
        errors = np.abs(of_artifact - of_reference) / max(facts.encoder.scale, root_mean_square)

        score = super().score(compared).with_means({SCORE_ERROR: errors})
        if reordered := _reordered_queries(compared.items, of_artifact, of_reference):
            return replace(score, examples=reordered[:MOST_EXAMPLES])
        return score


def _reordered_queries(items: Sequence[Item], of_artifact: Array, of_reference: Array) -> list[Example]:
    """Return the first pair of each query whose passages change places, with both orders."""
    examples: list[Example] = []
    for _, group in groupby(range(len(items)), key=lambda row: query_of(items[row])):
        rows = list(group)
        artifact_order = _order_in_words(of_artifact[rows])
        reference_order = _order_in_words(of_reference[rows])
        if artifact_order != reference_order:
            examples.append((items[rows[0]], {"artifact": artifact_order, "reference": reference_order}))
    return examples


def _order_in_words(scores: Array) -> str:
    best_first = np.argsort(-scores, kind="stable") + 1
    return "passages " + " > ".join(map(str, best_first))
