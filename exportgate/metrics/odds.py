"""KL divergence at thousands of positions, without the reference's whole logits, which would take gigabytes.

By the chain rule, KL is that over the likeliest tokens and "any other", which is exact, plus the chance of "any other"
times the KL among the others. That last is estimated, with no bias, from tokens drawn by the reference's own odds.
"""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import Refused
from exportgate.core.files import replacing
from exportgate.metrics.answer import FORMAT, Answer
from exportgate.metrics.comparison import Comparison, require_usable

_LIKELIEST, _DRAWN = 128, 128
# A vocabulary up to this size is kept whole.
_SMALL = 512


@dataclass(frozen=True)
class Odds:
    """The reference's next token, with a row for each position. Chances are logarithms."""

    # The likeliest tokens, then those drawn from the others; their chances; and the chance of all the others.
    ids: Array
    chances: Array
    others: Array
    # The chance of the token that does follow, and the size of the vocabulary.
    following: Array
    width: Array

    @classmethod
    def of(cls, answer: Answer) -> "Odds":
        require_usable(answer)
        logits, chance = answer.logits, np.random.default_rng(0)
        width = logits.shape[1]
        count, draws = (_LIKELIEST, _DRAWN) if width > _SMALL else (width - 1, 1)
        likeliest = np.stack([np.argpartition(row, -count)[-count:] for row in logits])
        total, others, weights = _split(logits, likeliest)
        # Evenly spaced draws from one random start are as fair as separate ones, and steadier.
        marks = (np.arange(draws) + chance.uniform(1e-6, 1 - 1e-6, (len(logits), 1))) / draws
        sums = (np.cumsum(row, dtype=np.float64) for row in weights)
        drawn = np.stack([np.searchsorted(each, at * each[-1]) for each, at in zip(sums, marks, strict=True)])
        ids = np.hstack([likeliest, drawn])
        chances = (np.take_along_axis(logits, ids, 1) - total[:, None]).astype(np.float32)
        return cls(
            ids.astype(np.min_scalar_type(width)), chances, others, _at(logits, answer.labels) - total, np.array(width)
        )

    def save(self, path: Path) -> None:
        with replacing(path) as temporary:
            np.savez(temporary, allow_pickle=False, format=FORMAT, **vars(self))

    @classmethod
    def load(cls, path: Path) -> "Odds":
        with np.load(path) as file:
            return cls(**{each.name: file[each.name] for each in fields(cls)})


@dataclass(frozen=True)
class Losses:
    """What an artifact loses at each position of a text."""

    # The position's column, and the token that follows it, or -1.
    columns: Array
    labels: Array
    kl: Array
    # The following token's extra loss; 0 where there is none.
    extra_loss: Array
    # The likeliest token and its probability, in two columns: the reference's, and the artifact's.
    choices: Array
    sureness: Array

    @classmethod
    def estimated(cls, actual: Answer, expected: Odds) -> "Losses":
        logits, ids, theirs = actual.logits, expected.ids.astype(np.int64), expected.chances.astype(np.float64)
        if logits.shape != (right := (len(ids), int(expected.width))):
            found = f"{actual.output} has {len(logits)} rows of {logits.shape[1]} columns"
            raise Refused(f"{found}, and the reference's {right[0]} of {right[1]}")
        count = _LIKELIEST if right[1] > _SMALL else right[1] - 1
        with np.errstate(all="ignore"):
            total, others, _ = _split(logits, ids[:, :count])
            shifts, moved = np.take_along_axis(logits, ids, 1) - total[:, None] - theirs, others - expected.others
            kl = _gain(theirs[:, :count], shifts[:, :count]).sum(1) + _gain(expected.others, moved)
            kl += _gain(expected.others[:, None], shifts[:, count:] - moved[:, None]).mean(1)
            extra = np.where(actual.labels < 0, 0, expected.following - _at(logits, actual.labels) + total)
            sureness = np.exp(np.stack([theirs.max(1), logits.max(1) - total], 1))
        # Of tokens that tie, argmax takes the first.
        best = np.where(theirs == theirs.max(1, keepdims=True), ids, right[1]).min(1)
        kl = np.where(np.isfinite(logits).all(1) & np.isfinite(kl), np.maximum(kl, 0), np.inf)
        choices = np.stack([best, logits.argmax(1)], 1)
        return cls(actual.where[actual.kept, 1], actual.labels, kl, extra, choices, sureness)

    @classmethod
    def exact(cls, actual: Answer, expected: Answer, found: Comparison) -> "Losses":
        sides, extra = (expected.logits, actual.logits), np.zeros(len(found.kl))
        extra[(expected.labels >= 0) & np.isfinite(actual.logits).all(1)] = found.extra_loss
        with np.errstate(all="ignore"):
            sureness = np.stack([1 / np.exp(each - each.max(1, keepdims=True)).sum(1) for each in sides], 1)
        choices = np.stack([each.argmax(1) for each in sides], 1)
        return cls(expected.where[expected.kept, 1], expected.labels, found.kl, extra, choices, sureness)

    @property
    def agree(self) -> Array:
        return np.asarray(self.choices[:, 0] == self.choices[:, 1])

    def since(self, column: int) -> "Losses":
        return Losses(**{name: values[self.columns >= column] for name, values in vars(self).items()})


def _split(logits: Array, likeliest: Array) -> tuple[Array, Array, Array]:
    """What is taken from logits to make chances, the chance of the other tokens, and weights for drawing those."""
    weights = logits.copy()
    np.put_along_axis(weights, likeliest, -np.inf, 1)
    weights -= (top := weights.max(1, keepdims=True))
    others = np.log(np.exp(weights, out=weights).sum(1, dtype=np.float64)) + top[:, 0]
    parts = np.column_stack([np.take_along_axis(logits, likeliest, 1), others])
    total = np.log(np.exp(parts - parts.max(1, keepdims=True)).sum(1)) + parts.max(1)
    return total, others - total, weights


def _gain(chance: Array, shift: Array) -> Array:
    """q - p - p log(q / p). Over a whole distribution that sums to KL, and no term is below 0 or of the first order."""
    return np.asarray(np.exp(chance + shift) - np.exp(chance) * (1 + shift))


def _at(logits: Array, labels: Array) -> Array:
    return np.asarray(logits[np.arange(len(logits)), labels])
