"""Shapes an encoder's inputs and outputs by the names of their axes, whichever of those are free."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import Refused
from exportgate.metrics.answer import Answer
from exportgate.models.graph import recording
from exportgate.models.graph.encoder_wiring import EncoderWiring
from exportgate.models.graph.loaded_graphs import Feeds
from exportgate.pipelines.facts import BATCH, LENGTH, Axes, EncoderFacts, Facts
from exportgate.pipelines.pipeline import Stage

# The axes of an output that the facts do not list: a vector of any width for each row.
_VECTOR_FOR_EACH_ROW: Axes = (BATCH, 0)


def is_integer(name: str) -> bool:
    """Return whether the input that has this name holds integers."""
    return name.endswith(("_ids", "_mask"))


def output_axes(facts: EncoderFacts, name: str) -> Axes:
    """Return the axes of one of an encoder's outputs."""
    return facts.axes.get(name, _VECTOR_FOR_EACH_ROW)


# Inputs.


def plain_feeds(facts: EncoderFacts, sizes: Mapping[str, int]) -> dict[str, Array]:
    """Return dummy inputs. A free axis that `sizes` does not name is as long as in the first sample."""
    feeds: dict[str, Array] = {}
    for name, sample_shape in facts.shapes.items():
        shape = []
        for axis, size in enumerate(facts.axes[name]):
            if isinstance(size, int):
                shape.append(size)
            else:
                # The sample's shape has no batch axis.
                shape.append(sizes.get(size) or sample_shape[axis - 1])
        feeds[name] = np.ones(shape, np.int64) if is_integer(name) else np.full(shape, 0.1, np.float32)
    return feeds


def padded_to_fixed_axes(facts: Facts, fixed_axes: Mapping[str, int], feeds: Feeds) -> Feeds:
    """Return images or recordings padded at their ends to some sizes, as processors pad them. Masks get zeros there."""
    assert facts.encoder
    padded = dict(feeds)
    for name, value in feeds.items():
        padding = [(0, 0)] * value.ndim
        for axis, label in facts.encoder.free(name).items():
            missing = fixed_axes.get(label, value.shape[axis]) - value.shape[axis]
            if missing < 0:
                raise Refused(f"the processor makes {name} of shape {list(value.shape)}, which the graph cannot hold")
            padding[axis] = (0, missing)
        padded[name] = np.pad(value, padding, constant_values=facts.pad_id if name == "input_ids" else 0)
    return padded


def padded_to_fixed_sizes(wiring: EncoderWiring, facts: Facts, feeds: Feeds) -> dict[str, Array]:
    """Return the inputs at a graph's fixed sizes. Added rows copy the last one, and added columns are masked."""
    assert facts.encoder
    batch, length = wiring.fixed
    padded = {}
    for name, value in feeds.items():
        # The rows of some inputs are not the batch's, such as the texts that each image is matched against.
        first_axis = facts.encoder.free(name).get(0, BATCH)
        if batch and first_axis == BATCH:
            last_row = len(value) - 1
            value = value[np.minimum(np.arange(batch), last_row)]
        if length:
            filler = facts.pad_id if name == "input_ids" else 0
            value = np.pad(value, ((0, 0), (0, length - value.shape[1])), constant_values=filler)
        padded[name] = value
    for name, shape in wiring.constant_masks.items():
        rows = len(padded[wiring.stage.inputs[0]])
        padded[name] = np.ones((rows, *shape), np.int64)
    return padded


# Outputs.


def cut_back(facts: EncoderFacts, name: str, axes: Axes, output: Array, feeds: Feeds, padded: Feeds) -> Array:
    """Return an output for the `padded` inputs, cut back to the sizes of the `feeds`. A wrong shape is refused."""
    if output.ndim == 1 and axes[1:] == (1,):
        # A lone logit may come without its axis.
        output = output[:, None]
    if not _has_axes(output, axes, _free_sizes(facts, padded)):
        main_input = feeds[next(iter(facts.shapes))]
        raise Refused(f"{name} has shape {list(output.shape)} for an input of shape {list(main_input.shape)}")
    wanted = _free_sizes(facts, feeds)
    ends = [wanted.get(size) if isinstance(size, str) else None for size in axes]
    return output[tuple(slice(end) for end in ends)]


def recorded(stage: Stage, facts: Facts, name: str, outputs: Mapping[str, Array], feeds: Feeds) -> Answer:
    """Return the Answer that holds an encoder's outputs for some feeds.

    The first of the `outputs` is the main one, or another that is compared alone. The answer calls it `name`.
    """
    encoder = facts.encoder
    assert encoder
    batch = len(feeds[stage.inputs[0]])
    by_position = {key: _by_position(values, output_axes(encoder, key), batch) for key, values in outputs.items()}
    main_key = next(iter(by_position))
    main = by_position.pop(main_key)

    real = _real_positions(encoder, feeds, main) if stage.per_position else np.ones(main.shape[:2], bool)
    if not stage.per_position:
        answer = recording.class_logits(name, main[:, 0], encoder.scale)
    elif stage.holds_logits and main_key == stage.output:
        answer = recording.position_logits(name, main, real, _mask_tokens(facts, feeds, real))
    else:
        answer = recording.position_vectors(name, main, real)
        if main.shape[-1] == 1:
            # One number for each position may well be near 0.
            answer = replace(answer, least_scale=encoder.scale)

    extras = {}
    for key, values in by_position.items():
        rows = values[real] if values.shape[:2] == real.shape else values.reshape(batch, -1)
        extras[key] = rows.astype(np.float32)
    return replace(answer, extras=extras)


def _free_sizes(facts: EncoderFacts, feeds: Feeds) -> dict[str, int]:
    """Return the size of each free axis in some inputs, by its name. The main input has the last word."""
    sizes = {}
    for name in reversed(facts.shapes):
        if name in feeds:
            for axis, label in facts.free(name).items():
                sizes[label] = feeds[name].shape[axis]
    return sizes


def _has_axes(output: Array, axes: Axes, free_sizes: Mapping[str, int]) -> bool:
    """Return whether an output has the sizes that are known of these axes."""
    if output.ndim != len(axes):
        return False
    expected = [free_sizes.get(size) if isinstance(size, str) else size for size in axes]
    if isinstance(axes[-1], int):
        # The width of its rows is left to the comparison.
        expected[-1] = None
    return all(size in (None, found) for size, found in zip(expected, output.shape, strict=True))


def _by_position(values: Array, axes: Axes, batch: int) -> Array:
    """Return an output as [row, position, column]."""
    if BATCH not in axes:
        # What does not depend on the row, such as the texts' vectors, is in every row.
        return np.tile(values.reshape(1, 1, -1), (batch, 1, 1))
    values = np.moveaxis(values, axes.index(BATCH), 0)
    if values.ndim == 2:
        return values[:, :, None] if LENGTH in axes else values[:, None]
    if values.ndim == 3:
        return values
    # A convolution's channels come before its height and width.
    return values.reshape(batch, values.shape[1], -1).swapaxes(1, 2)


def _real_positions(facts: EncoderFacts, feeds: Feeds, output: Array) -> Array:
    """Return which of an output's positions are not padding, as [row, position]."""
    if facts.reads_tokens and feeds["attention_mask"].shape == output.shape[:2]:
        return feeds["attention_mask"] > 0
    if not facts.frames:
        return np.ones(output.shape[:2], bool)
    # A frame of a recording is real if all of its samples are.
    first_frame, stride = facts.frames
    frame_ends = first_frame + stride * np.arange(output.shape[1])
    recording_lengths = feeds["attention_mask"].sum(1, keepdims=True)
    return np.asarray(frame_ends <= recording_lengths)


def _mask_tokens(facts: Facts, feeds: Feeds, real: Array) -> Array:
    """Return the indices, among the real positions, of the tokens that a masked language model is to fill in."""
    assert facts.encoder
    if not facts.encoder.reads_tokens:
        return np.zeros(0, np.int64)
    return np.flatnonzero(feeds["input_ids"][real] == facts.samples.mask_id)
