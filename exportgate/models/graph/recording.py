"""From what graphs return to what is kept of it: answers, and inner values at the real positions."""

from collections.abc import Iterable, Mapping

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
        kept = np.unique(np.linspace(len(logits) - 1, 0, count).round().astype(np.int64))
    return Answer(np.argwhere(real), _sketch(logits), kept, logits[kept], 0 * kept - 1, output=name)


def decoded(plan: TokenPlan, steps: Iterable[Mapping[str, Array]]) -> Answer:
    """Each step is cut down as it comes, since the logits of all of them can take gigabytes."""
    tokens, start = np.array(plan.rows), 0
    where = np.argwhere(tokens != PAD)
    # Spread evenly, ending at the last position. Nobody reads what a model says within an image, so it is not scored.
    text = np.flatnonzero(tokens[tokens != PAD] > PAD)
    text = text if len(text) else np.arange(len(where))
    kept = text[np.unique(np.linspace(len(text) - 1, 0, min(plan.keep, len(text))).round().astype(np.int64))]
    rows, columns = where[kept].T
    sketches, whole = [], None
    extras: dict[str, list[Array]] = {name: [] for name in plan.outputs}
    for outputs in steps:
        logits = outputs["logits"]
        sketches.append(_sketch(logits))
        whole = np.empty((len(kept), logits.shape[-1]), np.float32) if whole is None else whole
        for index in np.flatnonzero((start <= columns) & (columns < start + logits.shape[1])):
            whole[index] = logits[rows[index], columns[index] - start]
        for name in plan.outputs:
            extras[name].append(outputs[name].astype(np.float32))
        start += logits.shape[1]
    following = np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=PAD)
    return Answer(
        where=where,
        sketch=np.concatenate(sketches, axis=1)[tokens != PAD],
        kept=kept,
        logits=np.asarray(whole),
        labels=np.maximum(following[rows, columns], PAD),
        extras={name: _by_position(np.concatenate(parts, axis=1), tokens, following) for name, parts in extras.items()},
    )


def generated(plan: TokenPlan, logits: Array, stopped: bool) -> Answer:
    steps, tokens = np.arange(len(logits)), logits.argmax(-1)
    where = np.stack([0 * steps, plan.width - 1 + steps], axis=1)
    # A last -1 says that it stopped by itself.
    return Answer(where, _sketch(logits), steps, logits, tokens, np.array([*tokens, *[-1] * stopped]))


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


def _sketch(logits: Array) -> Array:
    size = logits.shape[-1]
    sketch = logits[..., np.linspace(0, size - 1, min(size, _SKETCH_COLUMNS)).astype(np.int64)].astype(np.float32)
    # A value that is not finite must show, whichever column it is in.
    sketch[~(np.isfinite(logits.max(axis=-1)) & np.isfinite(logits.min(axis=-1)))] = np.nan
    return sketch


def _by_position(values: Array, tokens: Array, following: Array) -> Array:
    if values.ndim == 2:
        # A log-probability means nothing where no token follows.
        values = np.where(following == PAD, 0, np.pad(values, ((0, 0), (0, 1))))[..., None]
    return np.asarray(values[tokens != PAD])
