"""Compares the answers to two requests, whether a model gives whole logits or only its likeliest tokens."""

from dataclasses import replace

import numpy as np

from exportgate.core.errors import NotApplicable
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import Comparison, compare
from exportgate.models.capabilities import Returns
from exportgate.plan.answers import Answers
from exportgate.plan.request import Request
from exportgate.plan.setup import Setup


def require_more_than_text(setup: Setup) -> None:
    """Raise `NotApplicable` for a model that gives no numbers to compare."""
    if setup.capabilities.returns is Returns.TEXT:
        raise NotApplicable("it gives only text")


def comparison(answers: Answers, actual: Request[Answer], expected: Request[Answer]) -> Comparison:
    """Return how far one answer is from another. Whole logits are slow to compare, so each pair is compared once."""

    def compute() -> Comparison:
        theirs, ours = answers.get_all([expected, actual])
        if ours.top_ids is None:
            # A recording has whole logits at few positions.
            ours = ours.keeping(theirs.kept)
        return compare(ours, as_much_as(ours, theirs))

    return answers.derived(("comparison", actual, expected), compute)


def as_much_as(actual: Answer, expected: Answer) -> Answer:
    """Return the part of the reference's answer that the other side gives.

    Against a model that gives its likeliest tokens alone, that is the reference's log-probability of each of those.
    """
    if actual.top_ids is None:
        return expected
    logits = expected.logits.astype(np.float64)
    log_probabilities = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    chosen = np.take_along_axis(log_probabilities, actual.top_ids, axis=-1).astype(np.float32)
    return replace(
        expected,
        where=expected.where[expected.kept],
        sketch=chosen,
        kept=np.arange(len(chosen)),
        logits=chosen,
        labels=np.full(len(chosen), -1),
        extras={},
    )
