"""What is kept of an answer so that a later model can be compared with it: small, and readable in a diff."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.metrics.found import loaded, moved

_CHOICES, _STEPS = 5, 12
_DIRECTIONS, _LOGITS = 64, 16
# Scores that differ by less than this share of the largest are tied: saving in bf16 can swap them.
_TIE = 0.01
# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
_WORD = re.compile("[\u3040-\u9fff]|[^\\s\u3040-\u9fff]+")


@dataclass(frozen=True)
class OutputFingerprint:
    input: str
    # The reply or the label, for people.
    says: str
    # For each step, the likeliest choices as "id:probability", with " | " between steps.
    odds: str = ""
    # For an embedding: its length along each of some fixed directions.
    vector: str = ""
    # For a classifier: its largest logits as "id:logit".
    logits: str = ""
    # For a pair: a digest of its first text, and the score that it is ranked by among that text's pairs.
    query: str = ""
    score: str = ""
    # For entities, spans and boxes: each with its place and score. For a transcript with no steps: `word_digests`.
    found: str = ""
    transcript: str = ""


def odds_of(answer: Answer) -> str:
    steps = []
    for logits in answer.logits[:_STEPS].astype(np.float64):
        chances = np.exp(logits - logits.max())
        chances /= chances.sum()
        steps.append(" ".join(f"{id}:{chances[id]:.3f}" for id in np.argsort(-chances, kind="stable")[:_CHOICES]))
    return " | ".join(steps)


def likeliest_ids(answer: OutputFingerprint) -> tuple[int, ...]:
    """Return the first choice at each step, which is how the greedy reply began."""
    return tuple(int(next(iter(step))) for step in _steps(answer.odds) if step)


def word_digests(text: str) -> str:
    """Return 12 bits for each word: enough to count the words that change, and too few to read them by."""
    return " ".join(f"{zlib.crc32(word.encode()) % 4096:03x}" for word in _WORD.findall(text)) or " "


def logits_of(answer: Answer, softmax: bool) -> str:
    """Under a softmax only their differences count. Otherwise each stands against zero, which is then listed too."""
    logits = answer.logits[0]
    largest = [f"{id}:{logits[id]:.4f}" for id in np.argsort(-logits, kind="stable")[:_LOGITS]]
    return " ".join(largest + ["zero:0"] * (not softmax))


def misordered(queries: Sequence[str], right: Sequence[float], found: Sequence[float]) -> float | None:
    """Of every two passages of one query, the share that is out of order, weighed by the gap in their `right` scores.

    None if no query has two passages.
    """
    weights = order_weights(queries, right, found).values()
    return float(sum(lost for lost, _ in weights) / (sum(total for _, total in weights) or 1)) if weights else None


def order_weights(
    queries: Sequence[str], right: Sequence[float], found: Sequence[float]
) -> dict[str, tuple[float, float]]:
    """For each query that has several passages: the gaps that are out of order, and all the gaps."""
    groups, weights = defaultdict[str, list[tuple[float, float]]](list), {}
    for query, *scores in zip(queries, right, found, strict=True):
        groups[query].append((scores[0], scores[1]))
    for query, rows in ((query, rows) for query, rows in groups.items() if query and len(rows) > 1):
        (before, after), lost, total = np.array(rows).T, 0.0, 0.0
        tie = _TIE * max(np.abs(before).max(), 0.1)
        for gaps, ahead in ((old - before, new > after) for old, new in zip(before, after, strict=True)):
            lost, total = lost + gaps[(gaps > tie) & ~ahead].sum(), total + gaps[gaps > tie].sum()
        weights[query] = lost, total
    return weights


def vector_of(embedding: Array) -> str:
    # NumPy promises that this generator's stream will never change, which a stored baseline needs.
    directions = np.random.RandomState(0).standard_normal((_DIRECTIONS, len(embedding)))
    return " ".join(f"{value:.3f}" for value in directions @ embedding / max(float(np.linalg.norm(embedding)), 1e-12))


def drift(old: OutputFingerprint, new: OutputFingerprint) -> float:
    """From 0 to 1: the share of probability that has moved or could have, or for embeddings, 1 minus the cosine."""
    if bool(old.vector) != bool(new.vector):
        return 1.0
    if old.found or new.found:
        return moved(*(loaded(each.found or "[]") for each in (old, new)))
    if old.transcript or new.transcript:
        from rapidfuzz.distance import Levenshtein

        return float(Levenshtein.normalized_distance(old.transcript.split(), new.transcript.split()))
    if old.vector:
        first, second = (np.array(each.vector.split(), float) for each in (old, new))
        return float(np.clip(1 - first @ second / max(np.sqrt((first @ first) * (second @ second)), 1e-12), 0, 1))
    shares = []
    for before, after in zip(_steps(old.odds), _steps(new.odds), strict=False):
        # A choice that one side does not list is no likelier there than the last that it does.
        gaps = [
            abs(before[id] - after[id]) if id in after else max(0, before[id] - min(after.values())) for id in before
        ]
        gaps += [max(0, after[id] - min(before.values())) for id in after if id not in before]
        shares.append(min(1.0, (sum(gaps) + abs(sum(before.values()) - sum(after.values()))) / 2))
        if next(iter(before)) != next(iter(after)):
            # From here on the two continue different texts.
            break
    return max(float(np.mean(shares)), _logit_drift(old.logits, new.logits))


def _logit_drift(old: str, new: str) -> float:
    """The most probability that this change of logits can move: what it would move were the model undecided."""
    before, after = _steps(old)[0], _steps(new)[0]
    shifts = [after[id] - before[id] for id in before if id in after]
    return math.tanh((max(shifts, default=0) - min(shifts, default=0)) / 4)


def _steps(odds: str) -> list[dict[str, float]]:
    return [{pair.split(":")[0]: float(pair.split(":")[1]) for pair in step.split()} for step in odds.split("|")]
