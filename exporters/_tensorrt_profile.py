"""The optimisation profile of a TensorRT engine: the least, usual and largest shape of each of its inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from exportgate.core.errors import GateError
from exportgate.graphs.ports import PAST, is_cross
from exportgate.graphs.signature import Graph, Port
from exportgate.models.source import SourceModel
from exportgate.pipelines.facts import BATCH, LENGTH
from exportgate.pipelines.items import size_of, texts_of
from exportgate.pipelines.module_facts import ModuleFacts
from exportgate.pipelines.probe import Probe

Shape = tuple[int, ...]
# For each input that has a free axis, its least, usual and largest shape.
ShapeProfile = dict[str, tuple[Shape, Shape, Shape]]
# The most texts that a model like CLIP may compare with an image, unless the user's inputs have more.
_MOST_TEXTS = 128


class AxisRange(NamedTuple):
    """The sizes that one axis may have."""

    least: int
    usual: int
    largest: int


@dataclass(frozen=True)
class _TokenRanges:
    """The ranges of the axes that count tokens."""

    new: AxisRange
    past: AxisRange
    encoder: AxisRange

    def of_input(self, name: str) -> AxisRange:
        """Return the range of the axis that counts tokens in the input of this name."""
        if is_cross(name) or name.startswith("encoder_"):
            return self.encoder
        if name.startswith(PAST):
            return self.past
        if name == "attention_mask":
            # TensorRT does not check that the mask can cover past and new tokens together; it fails only when run.
            return AxisRange(*(past + new for past, new in zip(self.past, self.new, strict=True)))
        return self.new


def profiles_of(
    graphs: Mapping[str, Graph], source: SourceModel, options: Mapping[str, Any]
) -> dict[str, ShapeProfile]:
    """Return the profile of each of a model's graphs, by its role."""
    facts = source.facts
    if facts.max_length:
        # A table of positions that is shorter than the profile would fail the build.
        options = {**options, "max_length": min(options["max_length"], facts.max_length)}
    source_length = None
    if "encoder" in graphs:
        encoder_states = next(iter(graphs["encoder"].outputs.values()))
        source_length = encoder_states.shape[1]

    if facts.module:
        ranges = _module_ranges(facts.module, options["max_length"])
    elif facts.vision:
        ranges = _vision_ranges(source)
    else:
        ranges = _media_ranges(source)
    return {role: profile(graph.inputs, options, source_length, ranges) for role, graph in graphs.items()}


def profile(
    inputs: Mapping[str, Port],
    options: Mapping[str, Any],
    source_length: int | None = None,
    ranges: Mapping[tuple[str, int], AxisRange] | None = None,
) -> ShapeProfile:
    """Return the profile for a graph's inputs.

    `source_length` is the fixed length of the encoder's output, if it has one. `ranges` overrides the options for some
    axes, by the input's name and the axis.
    """
    ranges = ranges or {}
    has_cache = any(name.startswith(PAST) and not is_cross(name) for name in inputs)
    _check_options(options, has_cache)
    tokens = _token_ranges(options, has_cache, source_length)

    def range_of(name: str, axis: int, size: int | None) -> AxisRange:
        if size:
            return AxisRange(size, size, size)
        if (name, axis) in ranges:
            return ranges[name, axis]
        # Positions on a grid have their three axes before the batch.
        has_grid_first = name == "position_ids" and len(inputs[name].shape) == 3
        batch_axis = 1 if has_grid_first else 0
        if axis == batch_axis:
            return AxisRange(1, 1, options["max_batch"])
        return tokens.of_input(name)

    shapes = {}
    for name, port in inputs.items():
        if None in port.shape:
            axes = [range_of(name, axis, size) for axis, size in enumerate(port.shape)]
            least, usual, largest = zip(*axes, strict=True)
            shapes[name] = (least, usual, largest)
    return shapes


def _media_ranges(source: SourceModel) -> dict[tuple[str, int], AxisRange]:
    """Return the ranges of the axes that count neither tokens nor rows: an image's sides, a recording, the labels."""
    encoder = source.facts.encoder
    samples = source.facts.samples
    if not encoder:
        return {}
    usual = samples.builtin[0]
    sides = len(size_of(usual))
    one_text = texts_of(usual)[:1]
    if not sides and not one_text:
        return {}

    longest_side = max([samples.largest, *(side for item in samples.own for side in size_of(item))])
    most_texts = max(_MOST_TEXTS, *(len(texts_of(item)) for item in (usual, *samples.own)))
    # A size of 0 stands for the least that the model takes.
    least = usual.with_size([0] * sides).with_texts(one_text)
    largest = usual.with_size([longest_side] * sides).with_texts(one_text * most_texts)
    # The model's own processor says which shapes these three become.
    feeds = []
    for item in (least, usual, largest):
        feeds.append(source.task.modality.feeds(Probe("", (item,)), source.checkpoint, None, 0))

    ranges = {}
    for name in encoder.shapes:
        for axis, label in encoder.free(name).items():
            if label not in (BATCH, LENGTH):
                ranges[name, axis] = AxisRange(*(feed[name].shape[axis] for feed in feeds))
    return ranges


def _vision_ranges(source: SourceModel) -> dict[tuple[str, int], AxisRange]:
    """Return the ranges of a vision encoder's free axes, such as its patches: those of our images and the user's."""
    vision = source.facts.vision
    assert vision
    feeds = [source.feeds(Probe("", (image.item,), served=False)) for image in vision.images]
    ranges = {}
    for name, each in vision.inputs.items():
        for axis in each.free:
            sizes = [feed[name].shape[axis] for feed in feeds]
            ranges[name, axis] = AxisRange(min(sizes), sizes[0], max(sizes))
    return ranges


def _module_ranges(facts: ModuleFacts, max_length: int) -> dict[tuple[str, int], AxisRange]:
    """Return the ranges of the free axes of a user's module: the sizes that it is known to take, up to `max_length`."""
    by_name = {}
    for free in facts.free_axes:
        if free.sizes[0] > max_length:
            raise GateError(f"the module takes no size up to max_length on {free.in_words}. Raise max_length.")
        largest = min(free.sizes[-1], max_length)
        by_name[free.name] = AxisRange(free.sizes[0], min(free.usual, largest), largest)
    ranges = {}
    for name, tensor in facts.inputs.items():
        for axis, axis_name in tensor.free.items():
            if axis_name != BATCH:
                ranges[name, axis] = by_name[axis_name]
    return ranges


def _check_options(options: Mapping[str, Any], has_cache: bool) -> None:
    if not 1 <= options["min_length"] <= options["max_length"] or options["max_batch"] < 1:
        raise GateError("min_length must be from 1 to max_length, and max_batch at least 1.")
    if has_cache and options["min_length"] > 1:
        raise GateError("a graph with a cache decodes one token at a time. Set min_length = 1, or cache = false.")


def _token_ranges(options: Mapping[str, Any], has_cache: bool, source_length: int | None) -> _TokenRanges:
    least = options["min_length"]
    largest = options["max_length"]
    usual = min(max(least, options["opt_length"]), largest)
    new = AxisRange(least, usual, largest)
    past = AxisRange(0, usual, largest - 1) if has_cache else AxisRange(0, 0, 0)
    # An encoder of images or sound has a length of its own.
    encoder = AxisRange(1, source_length, source_length) if source_length else new
    return _TokenRanges(new, past, encoder)
