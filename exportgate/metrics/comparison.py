"""The errors of one answer against another, position by position. No limit is known here."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError, Refused
from exportgate.metrics.answer import Answer
from exportgate.metrics.measure import CHANGED_SHARE, MAX_ERROR, MEAN_ERROR, MEAN_KL, PERPLEXITY_RATIO, TOP1, Metric

# Where a module returns two results of one shape, the first is recorded under the module's name with this suffix.
OTHER_RESULT = " (first)"
# exp() of much more than this overflows a float64.
_LARGEST_EXPONENT = 700
# No position's scale is under this share of the mean scale, nor under the absolute floor.
_LEAST_SHARE_OF_MEAN_SCALE = 0.1
_LEAST_SCALE = 1e-3
# A reference whose outputs vary by less than this share of their scale does not respond to its input.
_LEAST_RESPONSE = 1e-3


@dataclass(frozen=True)
class Comparison:
    """How an answer differs from the expected one at each position."""

    # The row and column of each position.
    where: Array
    # At each position: the largest error of any output, over the root mean square of the reference's.
    errors: Array
    # At each position with whole logits: the KL divergence, and whether the top tokens agree.
    kl: Array
    agree: Array
    # At each of those that has a label: how much greater the label's cross-entropy is than under the reference.
    extra_loss: Array
    # The name of the output with the largest error.
    output: str = "logits"
    # For each output of integers, by name: which of its values differ.
    changed: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def joined(cls, parts: Sequence["Comparison"]) -> "Comparison":
        """Return one comparison with the positions of all the parts."""
        return cls(
            where=np.concatenate([part.where for part in parts]),
            errors=np.concatenate([part.errors for part in parts]),
            kl=np.concatenate([part.kl for part in parts]),
            agree=np.concatenate([part.agree for part in parts]),
            extra_loss=np.concatenate([part.extra_loss for part in parts]),
        )

    def metrics(self) -> dict[Metric, float]:
        """Return the value of each metric that these positions can give."""
        values = {MAX_ERROR: float(self.errors.max()), MEAN_ERROR: float(self.errors.mean())}
        if self.kl.size:
            values[MEAN_KL] = float(self.kl.mean())
            values[TOP1] = float(self.agree.mean())
        if self.extra_loss.size:
            values[PERPLEXITY_RATIO] = float(np.exp(min(self.extra_loss.mean(), _LARGEST_EXPONENT)))
        if self.changed:
            values[CHANGED_SHARE] = float(self.changed[self.most_changed].mean())
        return values

    @property
    def most_changed(self) -> str:
        """The name of the output of integers in which the largest share of the values differs."""
        return max(self.changed, key=lambda name: self.changed[name].mean())

    def by_position(self, most: int = 64) -> list[list[float]]:
        """Return up to `most` points for a plot: the start of each span of positions, and its largest error.

        Where each row has only one position, the spans are of rows.
        """
        rows, columns = self.where.T
        places = columns if columns.any() else rows
        span_width = places.max() // most + 1
        spans = places // span_width
        points = []
        for span in np.unique(spans):
            largest = self.errors[spans == span].max()
            points.append([int(span * span_width), _three_digits(largest)])
        return points

    def first_over(self, limit: float) -> tuple[int, int]:
        """Return the row and column of the earliest position whose error is over `limit`, or else of the worst."""
        rows, columns = self.where.T
        over = np.flatnonzero(self.errors > limit)
        index = over[columns[over].argmin()] if over.size else self.errors.argmax()
        return int(rows[index]), int(columns[index])


def scale(values: Array) -> Array:
    """Return the root mean square along the last axis."""
    return np.asarray(np.sqrt(np.mean(np.square(values, dtype=np.float64), axis=-1)))


def _floored_scales(values: Array) -> Array:
    """Return each row's scale, raised to a floor. A padding token with no embedding would otherwise have 0."""
    scales = scale(values)
    floor = max(_LEAST_SHARE_OF_MEAN_SCALE * scales.mean(), _LEAST_SCALE)
    return np.asarray(np.maximum(scales, floor))


def relative_errors(actual: Array, expected: Array, scales: Array) -> Array:
    """Return each row's largest absolute error, over that row's scale.

    A value that is not finite gives an infinite error, so that no later comparison can lose it as it would a NaN.
    """
    with np.errstate(all="ignore"):
        errors = np.abs(actual - expected).max(axis=-1, initial=0) / scales
    return np.asarray(np.where(np.isfinite(errors), errors, np.inf))


def require_usable(expected: Answer) -> None:
    """Raise GateError if the reference's answer is empty or not finite, and so cannot tell right from wrong."""
    if not len(expected.where):
        raise GateError("The probe has no position to compare, so nothing was proven.")
    if not expected.is_finite:
        raise GateError("The reference's own output is not finite. Check the checkpoint for NaN or infinite weights.")


def require_responsive(expected: Answer) -> None:
    """Raise GateError unless the reference's answer to varied text differs between tokens and between positions."""
    require_usable(expected)
    if expected.is_standardised:
        # A module has been held to that as it was studied, on all its outputs together.
        return
    spread_over_tokens = np.ptp(expected.sketch, axis=-1)
    if expected.sketch.shape[-1] > 1 and (spread_over_tokens == 0).all():
        raise GateError("The reference gives every token the same score. Check that the checkpoint has real weights.")
    spread_over_positions = np.ptp(expected.sketch, axis=0).max()
    if len(expected.where) > 2 and spread_over_positions < _LEAST_RESPONSE * scale(expected.sketch).mean():
        raise GateError(
            "The reference gives the same output for any input. Check that the checkpoint has real weights."
        )


def compare(actual: Answer, expected: Answer) -> Comparison:
    """Return how `actual` differs from `expected`. Raise Refused if an output has another shape."""
    require_usable(expected)
    _require_same_shape(actual, expected)
    scales = np.maximum(_floored_scales(expected.sketch), expected.least_scale)
    errors = {expected.output: _main_output_errors(actual, expected, scales)}
    errors.update(_extra_output_errors(actual, expected, scales))
    kl, extra_loss = _divergences(actual, expected)
    return Comparison(
        where=expected.where,
        errors=np.max(list(errors.values()), axis=0),
        kl=kl,
        agree=actual.logits.argmax(axis=-1) == expected.logits.argmax(axis=-1),
        extra_loss=extra_loss,
        output=max(errors, key=lambda name: errors[name].max()),
        changed=changed_values(actual, expected),
    )


def changed_values(actual: Answer, expected: Answer) -> dict[str, Array]:
    """Return which values differ in each output of integers, by its name."""
    integers = {name: values for name, values in expected.extras.items() if values.dtype.kind == "i"}
    return {name: actual.extras[name] != values for name, values in integers.items()}


def worst_error(actual: Sequence[Answer], expected: Sequence[Answer]) -> float:
    """Return the largest error at any position of some answers."""
    return max(float(compare(one, other).errors.max()) for one, other in zip(actual, expected, strict=True))


def _require_same_shape(actual: Answer, expected: Answer) -> None:
    if actual.logits.shape == expected.logits.shape and actual.sketch.shape == expected.sketch.shape:
        return
    raise Refused(
        f"{expected.output} has {len(actual.where)} rows of {actual.logits.shape[-1]} columns, "
        f"and the reference's {len(expected.where)} of {expected.logits.shape[-1]}"
    )


def _main_output_errors(actual: Answer, expected: Answer, scales: Array) -> Array:
    """Return the error at each position: over its sketch, and over its whole logits where it has them."""
    errors = relative_errors(actual.sketch, expected.sketch, scales)
    for index, position in enumerate(expected.kept):
        whole_error = relative_errors(actual.logits[index], expected.logits[index], scales[position])
        errors[position] = max(errors[position], whole_error)
    return errors


def _extra_output_errors(actual: Answer, expected: Answer, main_scales: Array) -> dict[str, Array]:
    """Return the error at each position, for each further output that both answers have."""
    errors_by_name = {}
    for name, expected_values in expected.extras.items():
        if name not in actual.extras:
            # The wiring has made sure of every output that an export must have.
            continue
        actual_values = actual.extras[name]
        if actual_values.shape != expected_values.shape:
            raise Refused(
                f"{name} has shape {actual_values.shape[1:]}, and the reference's {expected_values.shape[1:]}"
            )
        if expected_values.dtype.kind == "i":
            continue
        if expected.is_standardised:
            scales = np.maximum(_floored_scales(expected_values), expected.least_scale)
        elif expected_values.shape[1] <= 1:
            # A lone number per position is a log-probability, whose error follows that of the logits.
            scales = main_scales
        else:
            scales = _floored_scales(expected_values)
        errors = relative_errors(actual_values, expected_values, scales)
        if len(errors) != len(expected.where):
            # An output with one vector for a row counts at each of the row's positions.
            errors = errors[expected.where[:, 0]]
        errors_by_name[name] = errors
    return errors_by_name


def _divergences(actual: Answer, expected: Answer) -> tuple[Array, Array]:
    """Return the KL divergence at each position with whole logits, and the extra loss at each that has a label."""
    kl = np.zeros(len(expected.kept))
    extra_loss = []
    for index in range(len(expected.kept)):
        if not np.isfinite(actual.logits[index]).all():
            kl[index] = np.inf
            continue
        log_p = _log_softmax(expected.logits[index])
        log_q = _log_softmax(actual.logits[index])
        kl[index] = max(0.0, np.dot(np.exp(log_p), log_p - log_q))
        label = expected.labels[index]
        if 0 <= label < len(log_p):
            extra_loss.append(log_p[label] - log_q[label])
    return kl, np.array(extra_loss)


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def chance_error(answers: Sequence[Answer]) -> float:
    """Return the mean error of the reference's own outputs when they are given at the wrong positions.

    This is the error of an artifact that is plainly wrong. It is infinite if there is only one position.
    """
    right = _concatenated(answers)
    if len(right.where) < 2:
        return np.inf
    wrong = replace(
        right,
        sketch=_rolled_halfway(right.sketch),
        logits=_rolled_halfway(right.logits),
        extras={name: _rolled_halfway(values) for name, values in right.extras.items()},
    )
    return float(compare(wrong, right).errors.mean())


def _concatenated(answers: Sequence[Answer]) -> Answer:
    """Return one answer with the positions of them all, and no labels."""
    kept_parts = []
    positions_before = 0
    for answer in answers:
        kept_parts.append(answer.kept + positions_before)
        positions_before += len(answer.where)
    kept = np.concatenate(kept_parts)
    return Answer(
        where=np.concatenate([answer.where for answer in answers]),
        sketch=np.concatenate([answer.sketch for answer in answers]),
        kept=kept,
        logits=np.concatenate([answer.logits for answer in answers]),
        labels=np.full_like(kept, -1),
        extras={name: np.concatenate([answer.extras[name] for answer in answers]) for name in answers[0].extras},
        least_scale=answers[0].least_scale,
        is_standardised=answers[0].is_standardised,
    )


def _rolled_halfway(values: Array) -> Array:
    return np.roll(values, len(values) // 2, axis=0)


def common_steps(actual: Answer, expected: Answer) -> int:
    """Return for how many tokens two generated answers agree."""
    shorter = min(len(actual.labels), len(expected.labels))
    for step in range(shorter):
        if actual.labels[step] != expected.labels[step]:
            return step
    return shorter


def aligned(actual: Answer, expected: Answer) -> tuple[Answer, Answer]:
    """Return two answers, cut to the steps at which they had the same input.

    For generated answers, those are the steps up to and including the first at which they chose different tokens.
    """
    if not len(expected.tokens):
        return actual, expected
    count = min(common_steps(actual, expected) + 1, len(actual.labels), len(expected.labels))
    return actual.first(count), expected.first(count)


def inner_errors(ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> dict[str, float]:
    """Return the largest relative error of each inner value that two traces both have, in the same width.

    `ours` is the artifact's trace and `theirs` is the reference's. The result is empty if they share nothing.
    """
    errors = {}
    for name, expected in theirs.items():
        if name not in ours or ours[name].shape[1:] != expected.shape[1:]:
            continue
        # A sliding layer keeps only its latest positions, so the two are aligned at their ends.
        count = min(len(ours[name]), len(expected))
        if count == 0:
            continue
        actual = ours[name][-count:]
        # Of a module's two results, the graph may show either, so the nearer one counts.
        other_result = theirs.get(name + OTHER_RESULT, expected)
        error = min(_largest_rms_error(actual, expected[-count:]), _largest_rms_error(actual, other_result[-count:]))
        errors[name] = error if np.isfinite(error) else np.inf
    return errors


def _largest_rms_error(actual: Array, expected: Array) -> float:
    """Return the worst row's root mean square error, as a share of the expected row's root mean square."""
    with np.errstate(all="ignore"):
        errors = scale(actual - expected) / np.maximum(scale(expected), 1e-12)
        return float(errors.max())


def by_layer(errors: Mapping[str, float]) -> list[list[str | float]]:
    """Return a name and an error for each layer: that of its output if it is known, or else of its cached values."""
    names = [name for name in errors if re.fullmatch(r"module \D+\.\d+", name)]
    if not names:
        names = [name for name in errors if name.startswith("cache") and name.endswith(("value", "state"))]
    return [[name.removeprefix("module "), _three_digits(errors[name])] for name in names]


def _three_digits(value: float) -> float:
    return float(f"{value:.3g}")
