"""KL divergence at thousands of positions, without the reference's whole logits, which would take gigabytes.

The vocabulary is split into the reference's top tokens and the tail. By the chain rule, KL is that over the top tokens
and "any of the tail", which is exact, plus the tail's probability times the KL within the tail. That last is
estimated, with no bias, from tokens that are drawn from the tail by the reference's own probabilities.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import Refused
from exportgate.metrics.answer import Answer
from exportgate.metrics.array_file import load_arrays, save_arrays
from exportgate.metrics.comparison import Comparison, require_usable

_TOP_TOKENS = 128
_TAIL_DRAWS = 128
# A vocabulary up to this size is kept whole.
_SMALL_VOCABULARY = 512
# Keeps a draw off the very ends of the cumulative distribution, where tokens with no weight lie.
_EDGE = 1e-6


@dataclass(frozen=True)
class Odds:
    """A sample of the reference's next-token distribution, with a row for each position."""

    # The top tokens, followed by those drawn from the tail.
    ids: Array
    # The log-probability of each of those.
    chances: Array
    # The log-probability of the whole tail.
    others: Array
    # The log-probability of the text's actual next token.
    following: Array
    # The size of the vocabulary.
    width: Array

    @classmethod
    def of(cls, answer: Answer) -> "Odds":
        """Return the sample of each position of an answer that has whole logits."""
        require_usable(answer)
        logits = answer.logits
        vocabulary = logits.shape[1]
        top_count, draw_count = _sample_sizes(vocabulary)
        top_ids = np.stack([np.argpartition(row, -top_count)[-top_count:] for row in logits])
        log_total, log_tail, tail_weights = _split_off_tail(logits, top_ids)
        ids = np.hstack([top_ids, _draw(tail_weights, draw_count)])
        log_probabilities = np.take_along_axis(logits, ids, axis=1) - log_total[:, None]
        return cls(
            ids=ids.astype(np.min_scalar_type(vocabulary)),
            chances=log_probabilities.astype(np.float32),
            others=log_tail,
            following=_label_logits(logits, answer.labels) - log_total,
            width=np.array(vocabulary),
        )

    def save(self, path: Path) -> None:
        """Write the sample to an .npz file."""
        save_arrays(path, self)

    @classmethod
    def load(cls, path: Path) -> "Odds":
        """Return the sample that `save` wrote to a file."""
        return load_arrays(path, cls)


@dataclass(frozen=True)
class Losses:
    """What an artifact loses against the reference at each position of a text."""

    # The position's column.
    columns: Array
    # The token that follows it, or -1.
    labels: Array
    kl: Array
    # How much greater that token's cross-entropy is than under the reference; 0 where there is no such token.
    extra_loss: Array
    # [positions, 2]: the top token of the reference, and of the artifact.
    choices: Array
    # [positions, 2]: the probability that each gives its own top token.
    sureness: Array

    @classmethod
    def estimated(cls, actual: Answer, expected: Odds) -> "Losses":
        """Return the losses against a sample of the reference's distribution. Raise Refused if the shapes differ."""
        logits = actual.logits
        positions = len(expected.ids)
        vocabulary = int(expected.width)
        if logits.shape != (positions, vocabulary):
            raise Refused(
                f"{actual.output} has {len(logits)} rows of {logits.shape[1]} columns, "
                f"and the reference's {positions} of {vocabulary}"
            )
        ids = expected.ids.astype(np.int64)
        log_p = expected.chances.astype(np.float64)
        top_count, _ = _sample_sizes(vocabulary)
        with np.errstate(all="ignore"):
            log_total, log_q_tail, _ = _split_off_tail(logits, ids[:, :top_count])
            log_q = np.take_along_axis(logits, ids, axis=1) - log_total[:, None]
            kl = _estimate_kl(log_p, expected.others, log_q, log_q_tail, top_count)
            extra_loss = expected.following - _label_logits(logits, actual.labels) + log_total
            top_probabilities = np.exp(np.stack([log_p.max(axis=1), logits.max(axis=1) - log_total], axis=1))
        is_finite = np.isfinite(logits).all(axis=1) & np.isfinite(kl)
        # Of tokens that tie, argmax takes the lowest id, so the reference's top token is chosen likewise.
        is_top = log_p == log_p.max(axis=1, keepdims=True)
        reference_top = np.where(is_top, ids, vocabulary).min(axis=1)
        return cls(
            columns=actual.where[actual.kept, 1],
            labels=actual.labels,
            kl=np.where(is_finite, np.maximum(kl, 0), np.inf),
            extra_loss=np.where(actual.labels < 0, 0, extra_loss),
            choices=np.stack([reference_top, logits.argmax(axis=1)], axis=1),
            sureness=top_probabilities,
        )

    @classmethod
    def exact(cls, actual: Answer, expected: Answer, found: Comparison) -> "Losses":
        """Return the losses against the reference's whole logits. `found` is the comparison of the two answers."""
        has_extra_loss = (expected.labels >= 0) & np.isfinite(actual.logits).all(axis=1)
        extra_loss = np.zeros(len(found.kl))
        extra_loss[has_extra_loss] = found.extra_loss
        return cls(
            columns=expected.where[expected.kept, 1],
            labels=expected.labels,
            kl=found.kl,
            extra_loss=extra_loss,
            choices=np.stack([expected.logits.argmax(axis=1), actual.logits.argmax(axis=1)], axis=1),
            sureness=np.stack([_top_probability(expected.logits), _top_probability(actual.logits)], axis=1),
        )

    @property
    def agree(self) -> Array:
        """Whether the two have the same top token, at each position."""
        return np.asarray(self.choices[:, 0] == self.choices[:, 1])

    def since(self, column: int) -> "Losses":
        """Return the losses from a column onwards."""
        wanted = self.columns >= column
        return Losses(**{name: values[wanted] for name, values in vars(self).items()})


def _sample_sizes(vocabulary: int) -> tuple[int, int]:
    """Return how many top tokens are kept, and how many are drawn from the tail."""
    if vocabulary > _SMALL_VOCABULARY:
        return _TOP_TOKENS, _TAIL_DRAWS
    # The tail is then one token, so the estimate is exact.
    return vocabulary - 1, 1


def _split_off_tail(logits: Array, top_ids: Array) -> tuple[Array, Array, Array]:
    """Return each row's logsumexp, the log-probability of its tail, and weights for drawing from that tail."""
    # The logits are large, so one copy of them is worked on in place.
    tail_weights = logits.copy()
    np.put_along_axis(tail_weights, top_ids, -np.inf, axis=1)
    largest_in_tail = tail_weights.max(axis=1, keepdims=True)
    tail_weights -= largest_in_tail
    np.exp(tail_weights, out=tail_weights)
    tail_logit = np.log(tail_weights.sum(axis=1, dtype=np.float64)) + largest_in_tail[:, 0]

    parts = np.column_stack([np.take_along_axis(logits, top_ids, axis=1), tail_logit])
    largest = parts.max(axis=1, keepdims=True)
    log_total = np.log(np.exp(parts - largest).sum(axis=1)) + largest[:, 0]
    return log_total, tail_logit - log_total, tail_weights


def _draw(weights: Array, count: int) -> Array:
    """Return `count` token ids for each row, drawn in proportion to its weights."""
    # Evenly spaced draws from one random start are as fair as separate ones, and steadier.
    starts = np.random.default_rng(0).uniform(_EDGE, 1 - _EDGE, (len(weights), 1))
    quantiles = (np.arange(count) + starts) / count
    drawn = []
    for row_weights, row_quantiles in zip(weights, quantiles, strict=True):
        cumulative = np.cumsum(row_weights, dtype=np.float64)
        drawn.append(np.searchsorted(cumulative, row_quantiles * cumulative[-1]))
    return np.stack(drawn)


def _estimate_kl(log_p: Array, log_p_tail: Array, log_q: Array, log_q_tail: Array, top_count: int) -> Array:
    """Return KL(p, q) for each row, from the log-probabilities of the sampled tokens and of the whole tail."""
    log_ratios = log_q - log_p
    tail_log_ratio = log_q_tail - log_p_tail
    of_top_tokens = _kl_term(log_p[:, :top_count], log_ratios[:, :top_count]).sum(axis=1)
    of_whole_tail = _kl_term(log_p_tail, tail_log_ratio)
    within_tail = _kl_term(log_p_tail[:, None], log_ratios[:, top_count:] - tail_log_ratio[:, None]).mean(axis=1)
    return np.asarray(of_top_tokens + of_whole_tail + within_tail)


def _kl_term(log_p: Array, log_ratio: Array) -> Array:
    """Return q - p - p log(q / p), where `log_ratio` is log(q / p).

    Over a whole distribution that sums to KL. Unlike p log(p / q), no term is below 0 or of the first order.
    """
    return np.asarray(np.exp(log_p + log_ratio) - np.exp(log_p) * (1 + log_ratio))


def _label_logits(logits: Array, labels: Array) -> Array:
    return np.asarray(logits[np.arange(len(logits)), labels])


def _top_probability(logits: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1))
