"""A score for each query and passage, by which a query's passages are put in order."""

from dataclasses import replace
from itertools import groupby

import numpy as np

from exportgate.metrics.answer import Answer
from exportgate.metrics.measure import MEAN_KL, TOP1, Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import query_of
from exportgate.tasks.base import Compared, Score
from exportgate.tasks.heads.classifier import RANKS, Classifier, relevance

SCORE_ERROR = Metric("score_error", budget="max_score_error", defaults=(1e-3, 0.01, 0.03, 0.05, 0.2), noise=2e-4)
_EXAMPLES = 5


class Ranker(Classifier):
    labels = ("LABEL_0",)

    def __init__(self) -> None:
        # Top-1 agreement is that of the score's sign. It matters only to a user who thresholds, so it has no default.
        self.metrics = (RANKS, SCORE_ERROR, MEAN_KL, replace(TOP1, defaults=()))

    def says(self, facts: Facts, answer: Answer) -> str:
        return f"{relevance(facts, answer):.2f}"

    def score(self, compared: Compared) -> Score:
        """The error is relative to the scores' usual size. An example is a query whose passages change places."""
        facts, items, score = compared.facts, compared.items, super().score(compared)
        assert facts.encoder
        ours, theirs = (
            np.array([relevance(facts, each) for each in side]) for side in (compared.ours, compared.theirs)
        )
        errors = np.abs(ours - theirs) / max(facts.encoder.scale, float(np.sqrt(np.square(theirs).mean())))
        examples = []
        for _, group in groupby(range(len(items)), lambda index: query_of(items[index])):
            rows = list(group)
            found, right = (" > ".join(map(str, np.argsort(-side[rows], kind="stable") + 1)) for side in (ours, theirs))
            if found != right:
                examples.append((items[rows[0]], {"artifact": f"passages {found}", "reference": f"passages {right}"}))
        return replace(score, examples=examples[:_EXAMPLES] or score.examples).with_means({SCORE_ERROR: errors})
