"""From what graphs return to what is kept of it: answers, and inner values at the real positions."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from exportgate.core.arrays import Array
from exportgate.graphs.ports import CONV, is_replaced
from exportgate.metrics.answer import Answer
from exportgate.pipelines.token_plan import PAD, TokenPlan

_SKETCH_COLUMNS = 512


def encoded(name: str, output: Array, feeds: Mapping[str, Array], scale: float | None) -> Answer:
    """`scale` is the usual size of a classifier's logits. Any other output is a vector for each position, or row."""
    output, none = output.astype(np.float32), np.zeros(0, np.int64)
    if scale is None:
        output, given = (output, feeds) if output.ndim > 2 else (output[:, None], {})
        mask = given.get("attention_mask", np.ones(output.shape[:2])) > 0
        return Answer(np.argwhere(mask), output[mask], none, output[mask][:0], none, output=name)
    # One logit is a score, or the odds of a yes against a no.
    logits = output if output.shape[1] > 1 else np.pad(output, ((0, 0), (1, 0)))
    rows = np.arange(len(logits))
    return Answer(np.stack([rows, 0 * rows], 1), logits, rows, logits, 0 * rows - 1, output=name, least_scale=scale)


def chosen(name: str, logits: Array, real: Array, asked: Array, keep: int) -> Answer:
    """Logits at each position. Wide ones stay whole only at the positions that are `asked` about, or else at some."""
    logits, kept = logits[real].astype(np.float32, copy=False), asked
    if not len(kept):
        count = len(logits) if logits.shape[-1] <= _SKETCH_COLUMNS else min(keep, len(logits))
        kept = _spread(len(logits), count)
    return Answer(np.argwhere(real), sketch(logits), kept, logits[kept], 0 * kept - 1, output=name)


def kept_positions(plan: TokenPlan) -> Array:
    """Return which of a plan's real positions keep their whole logits. They are spread evenly, and end at the last."""
    tokens = np.array(plan.rows)
    real_tokens = tokens[tokens != PAD]
    # Nobody reads what a model says within an image, so it is not scored.
    text = np.flatnonzero(real_tokens > PAD)
    if not len(text):
        text = np.arange(len(real_tokens))
    return np.asarray(text[_spread(len(text), min(plan.keep, len(text)))])


def at_real_positions(plan: TokenPlan, sketches: Array, whole: Array) -> Answer:
    """Return the answer that has these sketches at the plan's real positions, and these logits at its kept ones."""
    tokens = np.array(plan.rows)
    where = np.argwhere(tokens != PAD)
    kept = kept_positions(plan)
    rows, columns = where[kept].T
    labels = np.maximum(_following(tokens)[rows, columns], PAD)
    return Answer(where=where, sketch=sketches, kept=kept, logits=whole, labels=labels)


def decoded(plan: TokenPlan, steps: Iterable[Mapping[str, Array]]) -> Answer:
    """Return the answer to a forced plan. Each step is cut down as it comes, since its logits can take gigabytes."""
    tokens = np.array(plan.rows)
    kept_rows, kept_columns = np.argwhere(tokens != PAD)[kept_positions(plan)].T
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
    answer = at_real_positions(plan, np.concatenate(sketches, axis=1)[tokens != PAD], np.asarray(whole))
    joined = {name: _by_position(np.concatenate(parts, axis=1), tokens) for name, parts in extras.items()}
    return replace(answer, extras=joined)


def generated(plan: TokenPlan, logits: Array, stopped: bool) -> Answer:
    steps, tokens = np.arange(len(logits)), logits.argmax(-1)
    where = np.stack([0 * steps, plan.width - 1 + steps], axis=1)
    # A last -1 says that it stopped by itself.
    return Answer(where, sketch(logits), steps, logits, tokens, np.array([*tokens, *[-1] * stopped]))


def modules(tapped: Mapping[str, Array], mask: Array | None) -> dict[str, Array]:
    """Those that have a value for each position, or for each row."""
    found = {}
    for module, value in tapped.items():
        if mask is not None and value.ndim > 1 and (value.shape[:2] == mask.shape or value.shape[:-1] == (mask.size,)):
            found[module] = value.reshape(*mask.shape, -1)[mask > 0]
        elif mask is None or (value.ndim == 2 and len(value) == len(mask)):
            # After a ReLU, one line of one channel of an image may be all but zero, so an image counts as a whole.
            whole = value.ndim > 3
            found[module] = value.reshape(len(value), -1) if whole else value.reshape(-1, *value.shape[-1:] or [1])
    return found


def cached(cache: Mapping[str, Array], mask: Array) -> dict[str, Array]:
    found = {}
    for name in sorted(cache, key=lambda name: (int(name.partition(".")[0]), name)):
        if is_replaced(name):
            # Exports differ in how many columns a convolution keeps, and in the order of a recurrent state's axes.
            latest = cache[name][..., -1] if CONV in name else np.sort(cache[name].reshape(len(mask), -1))
            found[f"cache {name}"] = latest.reshape(len(mask), -1)
        # A sliding layer may keep only its latest columns.
        elif 0 < (value := cache[name].transpose(0, 2, 1, 3)).shape[1] <= mask.shape[1]:
            found[f"cache {name}"] = value.reshape(*value.shape[:2], -1)[mask[:, -value.shape[1] :]]
    return found


def sketch(logits: Array) -> Array:
    """Return evenly spaced columns of the logits. They are kept at every position."""
    size = logits.shape[-1]
    columns = logits[..., np.linspace(0, size - 1, min(size, _SKETCH_COLUMNS)).astype(np.int64)].astype(np.float32)
    # A value that is not finite must show, whichever column it is in.
    columns[~(np.isfinite(logits.max(axis=-1)) & np.isfinite(logits.min(axis=-1)))] = np.nan
    return columns


def _spread(size: int, count: int) -> Array:
    """Return `count` evenly spaced indices below `size`, the last among them."""
    return np.unique(np.linspace(size - 1, 0, count).round().astype(np.int64))


def _following(tokens: Array) -> Array:
    """Return the token after each one, and PAD after a row's last."""
    return np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=PAD)


def _by_position(values: Array, tokens: Array) -> Array:
    if values.ndim == 2:
        # A log-probability means nothing where no token follows.
        values = np.where(_following(tokens) == PAD, 0, np.pad(values, ((0, 0), (0, 1))))[..., None]
    return np.asarray(values[tokens != PAD])
