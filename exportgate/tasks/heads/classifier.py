"""One row of logits for each input: a label for each column, or a lone score."""

import json
import re

import numpy as np

from exportgate.metrics.answer import Answer
from exportgate.metrics.fingerprint import OutputFingerprint, logits_of, misordered, odds_of, order_weights
from exportgate.metrics.measure import MEAN_KL, TOP1, Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import query_of
from exportgate.pipelines.pipeline import Pipeline, encoder_only
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Compared, Head, Score
from exportgate.tasks.graders.base import Grader
from exportgate.tasks.graders.classes import ClassGrader
from exportgate.tasks.heads.error_rates import most_different

RANKS = Metric("rank_agreement", 1, "min_rank_agreement", (0.999, 0.99, 0.98, 0.97, 0.9), noise=0.01, counted=True)
_POSITIVE_LABEL = re.compile("entail|relevant|duplicate|equivalent|paraphrase|yes|true", re.IGNORECASE)


class Classifier(Head):
    """A label or a score for each input. Where inputs are queries with passages, their order is scored too."""

    metrics: tuple[Metric, ...] = (MEAN_KL, TOP1, RANKS)
    label_budgets: tuple[str, ...] = ("min_accuracy", "min_f1", "max_score_drop", "max_changed")
    labels: tuple[str, ...] = tuple(f"LABEL_{index}" for index in range(5))

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return encoder_only(inputs, "logits", per_position=False)

    def in_words(self, facts: Facts, answer: Answer) -> str:
        logits = answer.logits[0]
        if len(facts.labels) == len(logits):
            return facts.labels[int(logits.argmax())]
        return f"{logits[-1]:.2f}"

    def score(self, compared: Compared) -> Score:
        examples = most_different(compared.items, *self.both_in_words(compared))
        queries = [query_of(item) for item in compared.items]
        of_artifact = [relevance(compared.facts, answer) for answer in compared.artifact]
        of_reference = [relevance(compared.facts, answer) for answer in compared.reference]
        share_misordered = misordered(queries, of_reference, of_artifact)
        if share_misordered is None:
            return Score(examples=examples)

        weights = order_weights(queries, of_reference, of_artifact)
        tally = []
        for query in queries:
            # The tally has an entry for each input. A query's weights go to its first passage, and the rest get 0.
            out_of_order, total = weights.pop(query, (0, 0))
            tally.append((total - out_of_order, total))
        return Score({RANKS: 1 - share_misordered}, examples, tallies={RANKS: tally})

    def grader(self, facts: Facts, checkpoint: Checkpoint) -> Grader | None:
        return None if facts.is_regression else ClassGrader(facts)

    def fingerprint(self, facts: Facts, checkpoint: Checkpoint, label: str, answer: Answer) -> OutputFingerprint:
        config = json.loads((checkpoint.folder / "config.json").read_bytes())
        takes_softmax = config.get("problem_type") not in ("multi_label_classification", "regression")
        return OutputFingerprint(
            label,
            self.in_words(facts, answer),
            odds_of(answer),
            logits=logits_of(answer, softmax=takes_softmax),
            score=f"{relevance(facts, answer):.4f}",
        )


def relevance(facts: Facts, answer: Answer) -> float:
    """Return what passages are ranked by: a lone logit, or the log-odds of the positive label, or else of the last."""
    logits = answer.logits[0].astype(np.float64)
    labels = facts.labels if len(facts.labels) == len(logits) else ()
    column = next((index for index, label in enumerate(labels) if _POSITIVE_LABEL.match(label)), -1)
    others = np.delete(logits, column)
    with np.errstate(invalid="ignore"):
        return float(logits[column] - np.logaddexp.reduce(others))
