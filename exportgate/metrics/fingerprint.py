"""What a baseline keeps of an answer, so that a later model can be compared with it: small, and readable in a diff."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.metrics.found import loaded, moved
from exportgate.metrics.output_summary import summaries_drift

_TOKENS_PER_STEP = 5
# With more inputs than this, less is kept of each.
_MANY_INPUTS = 1000
# Scores that differ by less than this share of the largest are tied: saving in bf16 can swap them.
_TIE = 0.01
# Where all of a query's scores are near 0, ties are judged as if the largest were this.
_LEAST_SCORE = 0.1
# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
_WORD = re.compile("[\u3040-\u9fff]|[^\\s\u3040-\u9fff]+")
# Keeps a vector of zeros from dividing by zero.
_LEAST_NORM = 1e-12
# Among the logits, this says that each stands against zero.
_ZERO = "zero:0"


class Detail(NamedTuple):
    """How much is kept of an answer: a reply's first steps, an embedding's projections, a classifier's top logits."""

    steps: int
    projections: int
    logits: int
    # The most decimals that a number has.
    decimals: int


FULL_DETAIL = Detail(steps=12, projections=64, logits=16, decimals=4)
_BRIEF_DETAIL = Detail(steps=3, projections=32, logits=6, decimals=2)


def detail_for(input_count: int) -> Detail:
    """Return how much is kept of each answer, so that a baseline of many inputs stays small."""
    return _BRIEF_DETAIL if input_count > _MANY_INPUTS else FULL_DETAIL


@dataclass(frozen=True)
class OutputFingerprint:
    """A model's answer to one input, as short texts. Each kind of head fills in the fields that suit it."""

    input: str
    # The reply or the label, for people.
    says: str
    # For each step, the likeliest choices as "id:probability", with " | " between steps.
    odds: str = ""
    # For an embedding: its length along each of some fixed directions.
    vector: str = ""
    # For a classifier: its largest logits as "id:logit".
    logits: str = ""
    # For a query with a passage: a digest of the query, and the score that ranks the passage among the query's.
    query: str = ""
    score: str = ""
    # For entities, spans and boxes: each with its place and score.
    found: str = ""
    # For a transcript with no steps: its `word_digests`.
    transcript: str = ""
    # For a module of the user's own: its outputs, as metrics/output_summary.py keeps them.
    outputs: str = ""
    # For one of the user's inputs: what the task's grader scores against its label. See tasks/graders/.
    prediction: str = ""

    def with_detail(self, detail: Detail) -> "OutputFingerprint":
        """Return the fingerprint with no more than this much of the answer."""
        logits = self.logits.split()
        kept_logits = logits[: detail.logits] + [pair for pair in logits[detail.logits :] if pair == _ZERO]
        return replace(
            self,
            odds=_rounded(" | ".join(self.odds.split(" | ")[: detail.steps]), detail.decimals),
            vector=_rounded(" ".join(self.vector.split()[: detail.projections]), detail.decimals),
            logits=_rounded(" ".join(kept_logits), detail.decimals),
        )


def _rounded(text: str, decimals: int) -> str:
    """Return a text with each number in it that has more decimals rounded to this many."""
    return re.sub(rf"\d+\.\d{{{decimals + 1},}}", lambda number: f"{float(number[0]):.{decimals}f}", text)


def odds_of(answer: Answer) -> str:
    """Return a fingerprint's `odds`: the likeliest tokens of an answer's first steps, with their probabilities."""
    steps = []
    for logits in answer.logits[: FULL_DETAIL.steps].astype(np.float64):
        probabilities = np.exp(logits - logits.max())
        probabilities /= probabilities.sum()
        top_tokens = np.argsort(-probabilities, kind="stable")[:_TOKENS_PER_STEP]
        steps.append(" ".join(f"{token}:{probabilities[token]:.3f}" for token in top_tokens))
    return " | ".join(steps)


def logits_of(answer: Answer, softmax: bool) -> str:
    """Return a fingerprint's `logits`: the largest of a classifier's.

    Under a softmax only their differences count. Otherwise each stands against zero, which is then listed too.
    """
    logits = answer.logits[0]
    top_labels = np.argsort(-logits, kind="stable")[: FULL_DETAIL.logits]
    pairs = [f"{label}:{logits[label]:.4f}" for label in top_labels]
    if not softmax:
        pairs.append(_ZERO)
    return " ".join(pairs)


def vector_of(embedding: Array) -> str:
    """Return a fingerprint's `vector`: a normalised embedding, projected on fixed random directions."""
    norm = max(float(np.linalg.norm(embedding)), _LEAST_NORM)
    projections = _directions(len(embedding)) @ embedding / norm
    return " ".join(f"{value:.3f}" for value in projections)


@cache
def _directions(width: int) -> Array:
    # NumPy promises that this generator's stream will never change, which a stored baseline needs.
    return np.random.RandomState(0).standard_normal((FULL_DETAIL.projections, width))


def word_digests(text: str) -> str:
    """Return 12 bits for each word: enough to count the words that change, and too few to read them by."""
    digests = [f"{zlib.crc32(word.encode()) % 2**12:03x}" for word in _WORD.findall(text)]
    # An empty field would mean that the answer is no transcript.
    return " ".join(digests) or " "


def likeliest_ids(answer: OutputFingerprint) -> tuple[int, ...]:
    """Return the first choice at each step, which is how the greedy reply began."""
    return tuple(int(_first_choice(step)) for step in _parse_steps(answer.odds) if step)


def misordered(queries: Sequence[str], right: Sequence[float], found: Sequence[float]) -> float | None:
    """Return the share of the pairs of one query's passages that `found` scores put in the wrong order.

    Each pair is weighted by the gap between its `right` scores. The result is None if there is no order to keep:
    no query has two passages whose `right` scores differ.
    """
    weights = order_weights(queries, right, found).values()
    wrong = sum(wrong for wrong, _ in weights)
    total = sum(total for _, total in weights)
    return float(wrong / total) if total else None


def order_weights(
    queries: Sequence[str], right: Sequence[float], found: Sequence[float]
) -> dict[str, tuple[float, float]]:
    """Return, for each query with several passages, the sum of the gaps that are out of order and of all the gaps."""
    scores_by_query = defaultdict[str, list[tuple[float, float]]](list)
    for query, right_score, found_score in zip(queries, right, found, strict=True):
        scores_by_query[query].append((right_score, found_score))
    weights = {}
    for query, scores in scores_by_query.items():
        if query and len(scores) > 1:
            right_scores, found_scores = np.array(scores).T
            weights[query] = _gaps_out_of_order(right_scores, found_scores)
    return weights


def _gaps_out_of_order(right: Array, found: Array) -> tuple[float, float]:
    """Return the sum of the gaps between `right` scores that `found` has out of order, and the sum of them all.

    Two scores that are tied count in neither.
    """
    tie = _TIE * max(np.abs(right).max(), _LEAST_SCORE)
    wrong = 0.0
    total = 0.0
    for right_score, found_score in zip(right, found, strict=True):
        gaps = right_score - right
        should_lead = gaps > tie
        does_lead = found_score > found
        wrong += gaps[should_lead & ~does_lead].sum()
        total += gaps[should_lead].sum()
    return wrong, total


def drift(old: OutputFingerprint, new: OutputFingerprint) -> float:
    """Return how far an answer has moved, from 0 to 1.

    That is the share of probability that has moved or could have. For embeddings it is 1 minus the cosine, and for
    transcripts the share of words that changed. A module's outputs move by a share of their spread.
    """
    if bool(old.vector) != bool(new.vector):
        return 1.0
    if old.outputs or new.outputs:
        return summaries_drift(old.outputs, new.outputs)
    if old.found or new.found:
        return moved(loaded(old.found or "[]"), loaded(new.found or "[]"))
    if old.transcript or new.transcript:
        return _transcript_drift(old.transcript, new.transcript)
    if old.vector:
        return _vector_drift(old.vector, new.vector)
    return max(_probability_drift(old.odds, new.odds), _logit_drift(old.logits, new.logits))


def _transcript_drift(old: str, new: str) -> float:
    from rapidfuzz.distance import Levenshtein

    return float(Levenshtein.normalized_distance(old.split(), new.split()))


def _vector_drift(old: str, new: str) -> float:
    before = np.array(old.split(), float)
    after = np.array(new.split(), float)
    norms = np.sqrt((before @ before) * (after @ after))
    cosine = before @ after / max(norms, _LEAST_NORM)
    return float(np.clip(1 - cosine, 0, 1))


def _probability_drift(old: str, new: str) -> float:
    """Return the mean share of probability that has moved, over the steps at which both had the same input."""
    shares = []
    for before, after in zip(_parse_steps(old), _parse_steps(new), strict=False):
        shares.append(_total_variation(before, after))
        if _first_choice(before) != _first_choice(after):
            # From here on the two continue different texts.
            break
    return float(np.mean(shares))


def _total_variation(before: Mapping[str, float], after: Mapping[str, float]) -> float:
    """Return the distance between two distributions, of each of which only the likeliest choices are known."""
    # A choice that one side does not list is no likelier there than the last that it does.
    gaps = []
    for choice, probability in before.items():
        if choice in after:
            gaps.append(abs(probability - after[choice]))
        else:
            gaps.append(max(0, probability - min(after.values())))
    for choice, probability in after.items():
        if choice not in before:
            gaps.append(max(0, probability - min(before.values())))
    unlisted_gap = abs(sum(before.values()) - sum(after.values()))
    return min(1.0, (sum(gaps) + unlisted_gap) / 2)


def _logit_drift(old: str, new: str) -> float:
    """Return the most probability that a change of logits can move: what it would move were the model undecided."""
    before = _parse_step(old)
    after = _parse_step(new)
    shifts = [after[label] - before[label] for label in before if label in after]
    if not shifts:
        return 0.0
    # Two tied labels whose logits move d apart exchange sigmoid(d / 2) - sigmoid(-d / 2), which is tanh(d / 4).
    return math.tanh((max(shifts) - min(shifts)) / 4)


def _parse_steps(odds: str) -> list[dict[str, float]]:
    return [_parse_step(step) for step in odds.split("|")]


def _parse_step(step: str) -> dict[str, float]:
    """Return the values in a text such as "7:0.900 3:0.050", by id."""
    values = {}
    for pair in step.split():
        choice, _, value = pair.partition(":")
        values[choice] = float(value)
    return values


def _first_choice(step: Mapping[str, float]) -> str:
    return next(iter(step))
