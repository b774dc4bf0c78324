"""Cuts what graphs return down to what is kept of it: an Answer, or inner values at the real positions."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from exportgate.core.arrays import Array
from exportgate.graphs.ports import CONV, is_replaced
from exportgate.metrics.answer import Answer
from exportgate.pipelines.token_plan import PAD, TokenPlan

# How many columns of its logits every position keeps.
_SKETCH_COLUMNS = 512
# Where an encoder's logits are wider than a sketch, this many positions keep them whole.
_KEPT_IN_AN_ENCODER = 16
# The label of a position that no token follows.
_NO_LABEL = -1
# Comes after the last generated token if the model stopped by itself.
_STOPPED = -1


def sketch(logits: Array) -> Array:
    """Return evenly spaced columns of the logits. They are kept at every position."""
    width = logits.shape[-1]
    chosen = np.linspace(0, width - 1, min(width, _SKETCH_COLUMNS)).astype(np.int64)
    columns = logits[..., chosen].astype(np.float32)
    # A value that is not finite must show, whichever column it is in.
    is_finite = np.isfinite(logits.max(axis=-1)) & np.isfinite(logits.min(axis=-1))
    columns[~is_finite] = np.nan
    return columns


# An encoder's answers.


def position_vectors(name: str, output: Array, real: Array) -> Answer:
    """Return the answer that has the whole vector of each `real` position of an output [row, position, column]."""
    vectors = output[real].astype(np.float32)
    none = np.zeros(0, np.int64)
    return Answer(where=np.argwhere(real), sketch=vectors, kept=none, logits=vectors[:0], labels=none, output=name)


def position_logits(name: str, logits: Array, real: Array, wanted: Array) -> Answer:
    """Return the answer that has logits at each `real` position.

    They stay whole at the positions with the `wanted` indices. If there are none, they stay whole at every position,
    or at some if they are wide.
    """
    logits = logits[real].astype(np.float32, copy=False)
    if len(wanted):
        kept = wanted
    elif logits.shape[-1] <= _SKETCH_COLUMNS:
        kept = np.arange(len(logits))
    else:
        kept = _evenly_spaced(len(logits), _KEPT_IN_AN_ENCODER)
    return Answer(
        where=np.argwhere(real),
        sketch=sketch(logits),
        kept=kept,
        logits=logits[kept],
        labels=np.full_like(kept, _NO_LABEL),
        output=name,
    )


def class_logits(name: str, logits: Array, scale: float) -> Answer:
    """Return the answer that has a classifier's logits [row, class]. `scale` is their usual size."""
    logits = logits.astype(np.float32)
    if logits.shape[1] <= 1:
        # One logit is a score, or the odds of a yes against a no.
        logits = np.pad(logits, ((0, 0), (1, 0)))
    rows = np.arange(len(logits))
    return Answer(
        where=np.stack([rows, np.zeros_like(rows)], axis=1),
        sketch=logits,
        kept=rows,
        logits=logits,
        labels=np.full_like(rows, _NO_LABEL),
        output=name,
        least_scale=scale,
    )


# A decoder's answers.


def kept_positions(plan: TokenPlan) -> Array:
    """Return which of a plan's real positions keep their whole logits. They are spread evenly, and end at the last."""
    tokens = np.array(plan.rows)
    real_tokens = tokens[tokens != PAD]
    # Nobody reads what a model says within an image, so it is not scored.
    text = np.flatnonzero(real_tokens > PAD)
    if not len(text):
        text = np.arange(len(real_tokens))
    return np.asarray(text[_evenly_spaced(len(text), plan.keep)])


def at_real_positions(plan: TokenPlan, sketches: Array, whole: Array) -> Answer:
    """Return the answer that has these sketches at the plan's real positions, and these logits at its kept ones."""
    tokens = np.array(plan.rows)
    where = np.argwhere(tokens != PAD)
    kept = kept_positions(plan)
    rows, columns = where[kept].T
    # An image that follows is no label either.
    labels = np.maximum(_next_tokens(tokens)[rows, columns], _NO_LABEL)
    return Answer(where=where, sketch=sketches, kept=kept, logits=whole, labels=labels)


def decoded(plan: TokenPlan, steps: Iterable[Mapping[str, Array]]) -> Answer:
    """Return the answer to a plan that generates nothing, from the outputs of each of its steps.

    Each step is cut down as it comes, since its logits can take gigabytes.
    """
    tokens = np.array(plan.rows)
    real = tokens != PAD
    kept_rows, kept_columns = np.argwhere(real)[kept_positions(plan)].T
    sketches = []
    whole = None
    extras: dict[str, list[Array]] = {name: [] for name in plan.outputs}
    start = 0
    for outputs in steps:
        logits = outputs["logits"]
        end = start + logits.shape[1]
        sketches.append(sketch(logits))
        if whole is None:
            whole = np.empty((len(kept_rows), logits.shape[-1]), np.float32)
        for index in np.flatnonzero((start <= kept_columns) & (kept_columns < end)):
            whole[index] = logits[kept_rows[index], kept_columns[index] - start]
        for name in plan.outputs:
            extras[name].append(outputs[name].astype(np.float32))
        start = end
    answer = at_real_positions(plan, np.concatenate(sketches, axis=1)[real], np.asarray(whole))
    joined = {name: _extra_rows(np.concatenate(parts, axis=1), tokens) for name, parts in extras.items()}
    return replace(answer, extras=joined)


def generated(plan: TokenPlan, logits: Array, stopped: bool) -> Answer:
    """Return the answer of a greedy reply to the plan's row, from its logits [step, vocabulary]."""
    steps = np.arange(len(logits))
    chosen = logits.argmax(-1)
    # The first token is chosen at the prompt's last column.
    where = np.stack([np.zeros_like(steps), plan.width - 1 + steps], axis=1)
    tokens = np.append(chosen, _STOPPED) if stopped else chosen.copy()
    return Answer(where=where, sketch=sketch(logits), kept=steps, logits=logits, labels=chosen, tokens=tokens)


def _evenly_spaced(size: int, most: int) -> Array:
    """Return up to `most` evenly spaced indices below `size`. The last index is always among them."""
    return np.unique(np.linspace(size - 1, 0, min(most, size)).round().astype(np.int64))


def _next_tokens(tokens: Array) -> Array:
    """Return the token after each one, and PAD after a row's last."""
    return np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=PAD)


def _extra_rows(values: Array, tokens: Array) -> Array:
    """Return an output beside the logits, with a row for each real position."""
    if values.ndim == 2:
        # These are the log-probabilities of the next tokens. They lack a last column, and mean nothing before padding.
        values = np.pad(values, ((0, 0), (0, 1)))
        values = np.where(_next_tokens(tokens) == PAD, 0, values)[..., None]
    return np.asarray(values[tokens != PAD])


# Inner values.


def module_rows(outputs: Mapping[str, Array], mask: Array | None) -> dict[str, Array]:
    """Return modules' outputs as matrices, with a row for each real position or for each row of the batch.

    Under a `mask`, an output that has neither shape is left out.
    """
    found = {}
    for module, value in outputs.items():
        if mask is None:
            found[module] = _as_matrix(value)
        elif _is_by_position(value, mask):
            found[module] = value.reshape(*mask.shape, -1)[mask > 0]
        elif value.ndim == 2 and len(value) == len(mask):
            found[module] = _as_matrix(value)
    return found


def cache_rows(cache: Mapping[str, Array], mask: Array) -> dict[str, Array]:
    """Return a decoder's state as matrices, layer by layer. Keys and values have a row for each real position."""
    batch, width = mask.shape
    found = {}
    for name in sorted(cache, key=_layer_and_name):
        state = cache[name]
        if is_replaced(name):
            # Exports differ in how many columns a convolution keeps, and in the order of a recurrent state's axes.
            comparable = state[..., -1] if CONV in name else np.sort(state.reshape(batch, -1))
            found[f"cache {name}"] = comparable.reshape(batch, -1)
            continue
        by_position = state.transpose(0, 2, 1, 3)
        rows, columns = by_position.shape[:2]
        if 0 < columns <= width:
            # A sliding layer may keep only its latest columns.
            found[f"cache {name}"] = by_position.reshape(rows, columns, -1)[mask[:, -columns:]]
    return found


def _is_by_position(value: Array, mask: Array) -> bool:
    """Return whether a module's output has something for each of a mask's positions. They may lie along one axis."""
    return value.ndim > 1 and (value.shape[:2] == mask.shape or value.shape[:-1] == (mask.size,))


def _as_matrix(value: Array) -> Array:
    if value.ndim > 3:
        # After a ReLU, one line of one channel of an image may be all but zero, so an image counts as a whole.
        return value.reshape(len(value), -1)
    columns = value.shape[-1] if value.ndim else 1
    return value.reshape(-1, columns)


def _layer_and_name(name: str) -> tuple[int, str]:
    return int(name.partition(".")[0]), name
