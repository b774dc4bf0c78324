"""Works out how to feed an encoder's graph, and which of its outputs are which."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.graphs.signature import Graph
from exportgate.models.graph.ports import FixedSizes, GraphPorts, with_output_recognised
from exportgate.models.graph.required_ports import require_ports
from exportgate.pipelines.facts import BATCH, LENGTH, TEXTS, EncoderFacts, Facts
from exportgate.pipelines.items import size_of
from exportgate.pipelines.pipeline import Stage

# The sizes of some inputs after the batch, by their names.
_Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class EncoderWiring:
    """How the graph of an encoder stage is fed and read."""

    stage: Stage
    ports: GraphPorts
    fixed: FixedSizes
    limits: Limits
    # The output that probes compare, and the others that a probe may ask for.
    output: str
    other_outputs: tuple[str, ...]
    # The outputs that are compared with the main one, on every probe.
    beside: tuple[str, ...]
    # The masks whose sizes are fixed although their images' are free. They can only be fed all ones.
    constant_masks: _Shapes


def wire_encoder(stage: Stage, ports: GraphPorts, graph: Graph, source: Facts) -> EncoderWiring:
    """Return the wiring of an encoder's graph. It raises a GateError if the graph cannot take the source's inputs."""
    facts = source.encoder
    assert facts
    # A name with a colon is a deliberately wrong variant, which no graph has. See `EncoderFacts.other_outputs`.
    known_outputs = [stage.output, *(name for name in facts.other_outputs if ":" not in name)]
    ports = _with_main_output(stage, ports, facts, known_outputs)
    present_outputs = [name for name in known_outputs if name in ports.outputs]
    output = present_outputs[0] if present_outputs else stage.output
    require_ports(ports, graph, stage.inputs, [output, *stage.beside])
    if "input_ids" in facts.shapes and "input_ids" not in ports.inputs:
        raise GateError(f"{graph.files[0].name} takes no input_ids, so it is one tower. Give the graph that has both.")

    fixed = ports.fixed_sizes(stage.inputs[0])
    fixed_axes = {}
    constant_masks: _Shapes = {}
    if not facts.reads_tokens:
        fixed = FixedSizes(fixed.batch, None)
        fixed_axes = axes_fixed_by(ports, facts)
        constant_masks = _constant_masks(ports, facts, fixed_axes)
    if TEXTS in fixed_axes:
        raise GateError(
            f"{graph.files[0].name} takes exactly {fixed_axes[TEXTS]} texts. Export it with their number free."
        )

    limits = Limits(
        padding="any" if _takes_padding(ports, facts, constant_masks, fixed_axes) else "none",
        max_batch=fixed.batch,
        max_length=fixed.length or fixed_axes.get(LENGTH),
        static=bool(fixed.batch or fixed.length or fixed_axes),
        fixed_axes=tuple(fixed_axes.items()),
        max_size=_largest_item(source, fixed_axes),
    )
    return EncoderWiring(
        stage=stage,
        ports=ports,
        fixed=fixed,
        limits=limits.within(graph.limits),
        output=output,
        other_outputs=tuple(present_outputs[1:]),
        beside=tuple(name for name in facts.beside if name in ports.outputs),
        constant_masks=constant_masks,
    )


def _with_main_output(stage: Stage, ports: GraphPorts, facts: EncoderFacts, known: Sequence[str]) -> GraphPorts:
    """Return the ports with our name for the main output, if the graph gave it a name that means nothing."""
    width = facts.output_shape[-1]
    ranks = [len(named.port.shape) for named in ports.outputs.values()]
    if not any(name in ports.outputs for name in known):
        # A lone output with no axis for positions can only be a pooled one.
        is_pooled = "sentence_embedding" in known and ranks == [2]
        return with_output_recognised(ports, "sentence_embedding" if is_pooled else stage.output, width)
    # Beside a known output, such as a pooled one, an output with an axis for positions may be the main one.
    if stage.per_position and 3 in ranks:
        return with_output_recognised(ports, stage.output, width)
    return ports


def axes_fixed_by(ports: GraphPorts, facts: EncoderFacts) -> dict[str, int]:
    """Return the size of each axis beside the batch that the graph fixes and the source leaves free, by its name."""
    free_in_graph = set()
    fixed = {}
    for name, (_, port) in ports.inputs.items():
        for axis, label in facts.free(name).items():
            size = port.shape[axis] if axis < len(port.shape) else None
            if size is None:
                free_in_graph.add(label)
            else:
                fixed[label] = size
    return {label: size for label, size in fixed.items() if label != BATCH and label not in free_in_graph}


def _constant_masks(ports: GraphPorts, facts: EncoderFacts, fixed_axes: Mapping[str, int]) -> _Shapes:
    """Return the masks that have one size although the input which they belong to has any."""
    masks = {}
    for name, (_, port) in ports.inputs.items():
        free = [axis for axis, label in facts.free(name).items() if label != BATCH and label not in fixed_axes]
        if name.endswith("_mask") and any(size for axis, size in enumerate(port.shape) if axis in free):
            masks[name] = tuple(size or 1 for size in port.shape[1:])
    return masks


def _largest_item(source: Facts, fixed_axes: Mapping[str, int]) -> tuple[int, ...]:
    """Return the largest image or recording that fits the fixed axes, in pixels or samples."""
    assert source.encoder
    sample_size = size_of(source.samples.builtin[0])
    if not sample_size or not fixed_axes:
        return ()
    main_input, sample_shape = next(iter(source.encoder.shapes.items()))
    axes = [(axis, label) for axis, label in source.encoder.free(main_input).items() if label != BATCH]
    largest = []
    for side, (axis, label) in zip(sample_size, axes, strict=True):
        # The sample's shape has no batch axis.
        steps = sample_shape[axis - 1]
        if label not in fixed_axes:
            largest.append(0)
        elif steps == side:
            largest.append(fixed_axes[label])
        else:
            # The axis counts frames of a spectrum. One fewer leaves room for how the processor rounds.
            largest.append((fixed_axes[label] - 1) * side // (steps + 1))
    return tuple(largest)


def _takes_padding(
    ports: GraphPorts, facts: EncoderFacts, constant_masks: _Shapes, fixed_axes: Mapping[str, int]
) -> bool:
    """Return whether any rows can share a batch: the graph takes a mask, or every input gets one size anyway."""
    masks = [name for name in ports.inputs if name.endswith("_mask") and name in facts.shapes]
    if any(name not in constant_masks for name in masks):
        return True
    free_axes = [label for name in facts.shapes for label in facts.free(name).values()]
    return all(label in (BATCH, *fixed_axes) for label in free_axes)
