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
from exportgate.tasks.heads.generation import most_different

RANKS = Metric("rank_agreement", 1, "min_rank_agreement", (0.999, 0.99, 0.98, 0.97, 0.9), noise=0.01, counted=True)
_AGREEING = re.compile("entail|relevant|duplicate|equivalent|paraphrase|yes|true", re.IGNORECASE)


class Classifier(Head):
    labels: tuple[str, ...] = tuple(f"LABEL_{index}" for index in range(5))

    def __init__(self, pairs: bool = False) -> None:
        """With `pairs`, its inputs may be queries with passages, which it puts in order."""
        self.metrics = (MEAN_KL, TOP1, RANKS) if pairs else (MEAN_KL, TOP1)

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return encoder_only(inputs, "logits", per_position=False)

    def says(self, facts: Facts, answer: Answer) -> str:
        scores = answer.logits[0]
        return facts.labels[scores.argmax()] if len(facts.labels) == len(scores) else f"{scores[-1]:.2f}"

    def score(self, compared: Compared) -> Score:
        facts, sides = compared.facts, (compared.ours, compared.theirs)
        said, meant = ([self.says(facts, each) for each in side] for side in sides)
        ours, theirs = ([relevance(facts, each) for each in side] for side in sides)
        queries, examples = [query_of(item) for item in compared.items], most_different(compared, said, meant)
        if (lost := misordered(queries, theirs, ours)) is None:
            return Score({}, examples)
        # A query counts at its first passage.
        weights = order_weights(queries, theirs, ours)
        tally = [(total - lost, total) for lost, total in (weights.pop(query, (0, 0)) for query in queries)]
        return Score({RANKS: 1 - lost}, examples, tallies={RANKS: tally})

    def fingerprint(self, facts: Facts, checkpoint: Checkpoint, label: str, answer: Answer) -> OutputFingerprint:
        kind = json.loads((checkpoint.folder / "config.json").read_bytes()).get("problem_type")
        logits = logits_of(answer, softmax=kind not in ("multi_label_classification", "regression"))
        score = f"{relevance(facts, answer):.4f}"
        return OutputFingerprint(label, self.says(facts, answer), odds_of(answer), logits=logits, score=score)


def relevance(facts: Facts, answer: Answer) -> float:
    """What passages are ranked by: a lone logit, or the log-odds of the label that says yes, or else of the last."""
    logits = answer.logits[0].astype(np.float64)
    labels = facts.labels if len(facts.labels) == len(logits) else ()
    column = next((index for index, label in enumerate(labels) if _AGREEING.match(label)), -1)
    with np.errstate(invalid="ignore"):
        return float(logits[column] - np.logaddexp.reduce(np.delete(logits, column)))
