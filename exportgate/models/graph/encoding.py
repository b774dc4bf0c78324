"""An encoder's inputs and outputs by the names of their axes, whichever of them are free."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import Refused
from exportgate.metrics.answer import Answer
from exportgate.models.graph import recording
from exportgate.models.graph.wiring import EncoderWiring
from exportgate.pipelines.facts import BATCH, LENGTH, Axes, EncoderFacts, Facts
from exportgate.pipelines.pipeline import Stage

Arrays = Mapping[str, Array]
# Where logits are as wide as a vocabulary, only so many positions keep them whole.
_KEPT = 16


def is_integer(name: str) -> bool:
    return name.endswith(("_ids", "_mask"))


def plain_feeds(facts: EncoderFacts, sizes: Mapping[str, int]) -> dict[str, Array]:
    """Inputs that mean nothing. A free axis that `sizes` does not name is as long as in the first sample."""
    feeds: dict[str, Array] = {}
    for name, usual in facts.shapes.items():
        axes = enumerate(facts.axes[name])
        shape = [size if isinstance(size, int) else sizes.get(size) or usual[axis - 1] for axis, size in axes]
        feeds[name] = np.ones(shape, np.int64) if is_integer(name) else np.full(shape, 0.1, np.float32)
    return feeds


def filled(wiring: EncoderWiring, facts: Facts, feeds: Arrays) -> dict[str, Array]:
    """A graph of fixed size gets copies of the last row, and masked columns, to fill it."""
    assert facts.encoder
    (batch, length), found = wiring.fixed, dict(feeds)
    for name, value in feeds.items():
        if batch and facts.encoder.free(name).get(0, BATCH) == BATCH:
            found[name] = value[np.minimum(np.arange(batch), len(value) - 1)]
        if length:
            filler = facts.pad_id if name == "input_ids" else 0
            found[name] = np.pad(found[name], ((0, 0), (0, length - value.shape[1])), constant_values=filler)
    for name, shape in wiring.idle_masks.items():
        found[name] = np.ones((len(found[wiring.stage.inputs[0]]), *shape), np.int64)
    return found


def unfilled(facts: EncoderFacts, name: str, axes: Axes, output: Array, feeds: Arrays, fed: Arrays) -> Array:
    """An output for what was `fed`, cut back to the `feeds`. The width of its rows is left to the comparison."""
    wanted, given, main = _sizes(facts, feeds), _sizes(facts, fed), next(iter(facts.shapes))
    # A lone logit may come without its axis.
    output = output[:, None] if output.ndim == 1 and axes[1:] == (1,) else output
    sizes = [given.get(size) if isinstance(size, str) else size for size in axes]
    sizes[-1] = sizes[-1] if isinstance(axes[-1], str) else None
    if output.ndim != len(axes) or any(n not in (None, found) for n, found in zip(sizes, output.shape, strict=True)):
        raise Refused(f"{name} has shape {list(output.shape)} for an input of shape {list(feeds[main].shape)}")
    return output[tuple(slice(wanted.get(size) if isinstance(size, str) else None) for size in axes)]


def _sizes(facts: EncoderFacts, feeds: Arrays) -> dict[str, int]:
    """Of each free axis. The main input has the last word."""
    names = [name for name in reversed(facts.shapes) if name in feeds]
    return {label: feeds[name].shape[axis] for name in names for axis, label in facts.free(name).items()}


def recorded(stage: Stage, facts: Facts, name: str, outputs: Arrays, feeds: Arrays) -> Answer:
    """The first of the `outputs` is the main one, or another output that is compared alone under this `name`."""
    encoder, (first, *others) = facts.encoder, outputs
    assert encoder
    batch = len(feeds[stage.inputs[0]])
    main, *beside = (_by_position(value, encoder.axes.get(key, (BATCH, 0)), batch) for key, value in outputs.items())
    real = real_positions(encoder, feeds, main) if stage.per_position else np.ones(main.shape[:2], bool)
    if not stage.per_position:
        answer = recording.encoded(name, main[:, 0], {}, encoder.scale)
    elif stage.holds_logits and first == stage.output:
        asked = feeds["input_ids"][real] == facts.samples.mask_id if encoder.reads_tokens else np.zeros(0, bool)
        answer = recording.chosen(name, main, real, np.flatnonzero(asked), _KEPT)
    else:
        answer = recording.encoded(name, main, {"attention_mask": real}, None)
        # One number for each position may well be near 0.
        answer = replace(answer, least_scale=encoder.scale) if main.shape[-1] == 1 else answer
    extras = [each[real] if each.shape[:2] == real.shape else each.reshape(batch, -1) for each in beside]
    return replace(answer, extras={key: each.astype(np.float32) for key, each in zip(others, extras, strict=True)})


def _by_position(values: Array, axes: Axes, batch: int) -> Array:
    """As [row, position, column]. What does not depend on the row, such as the texts' vectors, is in every row."""
    if BATCH not in axes:
        return np.tile(values.reshape(1, 1, -1), (batch, 1, 1))
    values = np.moveaxis(values, axes.index(BATCH), 0)
    if values.ndim == 2:
        return values[:, :, None] if LENGTH in axes else values[:, None]
    # A convolution's channels come before its height and width.
    return values if values.ndim == 3 else values.reshape(batch, values.shape[1], -1).swapaxes(1, 2)


def real_positions(facts: EncoderFacts, feeds: Arrays, output: Array) -> Array:
    """Those of an output that are not padding."""
    if facts.reads_tokens and feeds["attention_mask"].shape == output.shape[:2]:
        return feeds["attention_mask"] > 0
    if not facts.frames:
        return np.ones(output.shape[:2], bool)
    first, stride = facts.frames
    return np.asarray(first + stride * np.arange(output.shape[1]) <= feeds["attention_mask"].sum(1, keepdims=True))
