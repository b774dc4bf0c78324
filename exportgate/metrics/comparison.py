"""How far one answer is from another. No limit is known here."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError, Refused
from exportgate.metrics.answer import Answer
from exportgate.metrics.measure import MAX_ERROR, MEAN_ERROR, MEAN_KL, PERPLEXITY_RATIO, TOP1, Metric

# Ends the name of the first of a module's two results, where they are alike.
OTHER_RESULT = " (first)"


@dataclass(frozen=True)
class Comparison:
    where: Array
    # At each position: the largest error of any output, over the root mean square of the reference's.
    errors: Array
    # At each position with whole logits: KL divergence, whether the top tokens agree, and the label's extra loss.
    kl: Array
    agree: Array
    extra_loss: Array
    # The output with the largest error.
    output: str = "logits"

    @classmethod
    def joined(cls, parts: Sequence["Comparison"]) -> "Comparison":
        names = ("where", "errors", "kl", "agree", "extra_loss")
        where, errors, kl, agree, loss = (np.concatenate([getattr(part, name) for part in parts]) for name in names)
        return cls(where, errors, kl, agree, loss)

    def metrics(self) -> dict[Metric, float]:
        found = {MAX_ERROR: self.errors.max(), MEAN_ERROR: self.errors.mean()}
        if self.kl.size:
            found |= {MEAN_KL: self.kl.mean(), TOP1: self.agree.mean()}
        if self.extra_loss.size:
            found[PERPLEXITY_RATIO] = np.exp(min(self.extra_loss.mean(), 700))
        return {metric: float(value) for metric, value in found.items()}

    def by_position(self, most: int = 64) -> list[list[float]]:
        """The largest error in each of some spans of positions, with the span's first. With one position, by row."""
        places = self.where[:, 1] if self.where[:, 1].any() else self.where[:, 0]
        spans = places // (width := places.max() // most + 1)
        return [[int(span * width), float(f"{self.errors[spans == span].max():.3g}")] for span in np.unique(spans)]

    def first_over(self, limit: float) -> tuple[int, int]:
        """The earliest position whose error is over `limit`, or else the worst one."""
        over = np.flatnonzero(self.errors > limit)
        index = over[self.where[over, 1].argmin()] if over.size else self.errors.argmax()
        return int(self.where[index, 0]), int(self.where[index, 1])


def scale(values: Array) -> Array:
    return np.asarray(np.sqrt(np.mean(np.square(values, dtype=np.float64), axis=-1)))


def _scales(values: Array) -> Array:
    """A position that is all zeros (a padding token with no embedding) borrows a scale from the others."""
    return np.asarray(np.maximum(scale(values), max(0.1 * scale(values).mean(), 1e-3)))


def relative_errors(actual: Array, expected: Array, scales: Array) -> Array:
    """One error per row. A value that is not finite is an infinite error, so that no comparison can lose it."""
    with np.errstate(all="ignore"):
        errors = np.abs(actual - expected).max(axis=-1, initial=0) / scales
    return np.asarray(np.where(np.isfinite(errors), errors, np.inf))


def require_usable(expected: Answer) -> None:
    """A reference that cannot tell right from wrong is an error."""
    if not len(expected.where):
        raise GateError("The probe has no position to compare, so nothing was proven.")
    if not all(np.isfinite(values).all() for values in (expected.sketch, expected.logits, *expected.extras.values())):
        raise GateError("The reference's own output is not finite. Check the checkpoint for NaN or infinite weights.")


def require_responsive(expected: Answer) -> None:
    """On varied text, a reference must answer differently from one token, and one position, to the next."""
    require_usable(expected)
    if expected.sketch.shape[-1] > 1 and (np.ptp(expected.sketch, axis=-1) == 0).all():
        raise GateError("The reference gives every token the same score. Check that the checkpoint has real weights.")
    if len(expected.where) > 2 and np.ptp(expected.sketch, axis=0).max() < 1e-3 * scale(expected.sketch).mean():
        raise GateError(
            "The reference gives the same output for any input. Check that the checkpoint has real weights."
        )


def compare(actual: Answer, expected: Answer) -> Comparison:
    require_usable(expected)
    main = expected.output
    if actual.logits.shape != expected.logits.shape or actual.sketch.shape != expected.sketch.shape:
        found, right = ([len(answer.where), answer.logits.shape[-1]] for answer in (actual, expected))
        raise Refused(f"{main} has {found[0]} rows of {found[1]} columns, and the reference's {right[0]} of {right[1]}")
    scales = np.maximum(_scales(expected.sketch), expected.least_scale)
    by_output = {main: relative_errors(actual.sketch, expected.sketch, scales)}
    kl, extra_loss = np.zeros(len(expected.kept)), []
    for index, position in enumerate(expected.kept):
        ours, theirs = actual.logits[index], expected.logits[index]
        by_output[main][position] = max(by_output[main][position], relative_errors(ours, theirs, scales[position]))
        if not np.isfinite(ours).all():
            kl[index] = np.inf
            continue
        log_q, log_p = _log_softmax(ours), _log_softmax(theirs)
        kl[index] = max(0.0, np.dot(np.exp(log_p), log_p - log_q))
        if 0 <= (label := expected.labels[index]) < len(theirs):
            extra_loss.append(log_p[label] - log_q[label])
    # The wiring has made sure of every output that an export must have.
    for name, theirs in ((name, values) for name, values in expected.extras.items() if name in actual.extras):
        if actual.extras[name].shape != theirs.shape:
            raise Refused(f"{name} has shape {actual.extras[name].shape[1:]}, and the reference's {theirs.shape[1:]}")
        # A lone number per position is a log-probability, whose error follows that of the logits.
        errors = relative_errors(actual.extras[name], theirs, _scales(theirs) if theirs.shape[1] > 1 else scales)
        # An output with one vector for a row counts at each of the row's positions.
        by_output[name] = errors if len(errors) == len(scales) else errors[expected.where[:, 0]]
    return Comparison(
        where=expected.where,
        errors=np.max(list(by_output.values()), axis=0),
        kl=kl,
        agree=actual.logits.argmax(axis=-1) == expected.logits.argmax(axis=-1),
        extra_loss=np.array(extra_loss),
        output=max(by_output, key=lambda name: by_output[name].max()),
    )


def chance_error(answers: Sequence[Answer]) -> float:
    """The mean error of the reference's own outputs, given at the wrong positions. Infinite if there is only one."""
    arrays = {name: np.concatenate([getattr(each, name) for each in answers]) for name in ("where", "sketch", "logits")}
    starts = np.cumsum([0, *(len(each.where) for each in answers)])
    kept = np.concatenate([each.kept + start for each, start in zip(answers, starts, strict=False)])
    extras = {name: np.concatenate([each.extras[name] for each in answers]) for name in answers[0].extras}
    right = Answer(arrays["where"], arrays["sketch"], kept, arrays["logits"], 0 * kept - 1, extras=extras)
    right = replace(right, least_scale=answers[0].least_scale)
    shift = len(right.where) // 2
    wrong = replace(right, sketch=np.roll(right.sketch, shift, 0), logits=np.roll(right.logits, len(kept) // 2, 0))
    wrong = replace(wrong, extras={name: np.roll(values, len(values) // 2, 0) for name, values in extras.items()})
    return float(compare(wrong, right).errors.mean()) if shift else np.inf


def common_steps(actual: Answer, expected: Answer) -> int:
    """For how many tokens two generated answers agree."""
    shorter = min(len(actual.labels), len(expected.labels))
    return next((index for index in range(shorter) if actual.labels[index] != expected.labels[index]), shorter)


def aligned(actual: Answer, expected: Answer) -> tuple[Answer, Answer]:
    """Generated answers have the same input up to, and in, the step at which they part."""
    if not len(expected.tokens):
        return actual, expected
    count = min(common_steps(actual, expected) + 1, len(actual.labels), len(expected.labels))
    return actual.first(count), expected.first(count)


def inner_errors(ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> dict[str, float]:
    """Of the inner values that both have. A sliding layer keeps only its latest positions, so their ends align."""
    errors = {}
    for name in (name for name in theirs if name in ours and ours[name].shape[1:] == theirs[name].shape[1:]):
        if count := min(len(ours[name]), len(theirs[name])):
            actual, either = ours[name][-count:], (theirs[name], theirs.get(name + OTHER_RESULT, theirs[name]))
            with np.errstate(all="ignore"):
                sides = (each[-count:] for each in either)
                error = min((scale(actual - side) / np.maximum(scale(side), 1e-12)).max() for side in sides)
            errors[name] = float(error) if np.isfinite(error) else np.inf
    return errors


def by_layer(errors: Mapping[str, float]) -> list[list[str | float]]:
    """Whole layers' outputs where they are known, and otherwise each layer's cached values."""
    outputs = [name for name in errors if re.fullmatch(r"module \D+\.\d+", name)]
    names = outputs or [name for name in errors if name.startswith("cache") and name.endswith(("value", "state"))]
    return [[name.removeprefix("module "), float(f"{errors[name]:.3g}")] for name in names]


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
