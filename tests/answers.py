"""Answers made from arrays, for the tests of the code that compares and judges."""

from dataclasses import replace

import numpy as np

from exportgate.metrics.answer import Answer
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import TokenPlan

LOGITS = np.random.default_rng(0).normal(size=(200, 50))
NATURAL, OTHER = Probe("natural", plan=TokenPlan.of([1, 2])), Probe("other", plan=TokenPlan.of([3, 4]))


def answer(logits, **fields):
    """One row, with whole logits at each position. Token 0 is always the one that follows."""
    logits = np.asarray(logits, np.float32)
    positions = np.arange(len(logits))
    return replace(Answer(np.stack([0 * positions, positions], 1), logits, positions, logits, 0 * positions), **fields)


def noisy(size, seed=1):
    return answer(LOGITS + size * np.random.default_rng(seed).normal(size=LOGITS.shape))


def off(error=0.0, count=2):
    """Logits of scale 1, each `error` too high. Two positions that are swapped have an error of 2."""
    return answer(np.resize([[1, -1], [-1, 1]], (count, 2)) + np.reshape(error, (-1, 1)))


def reply(logits, stopped=False):
    tokens = np.argmax(logits, -1)
    return answer(logits, labels=tokens, tokens=np.array([*tokens, *[-1] * stopped]))
