"""Works out how to feed an encoder's graph, and which of its outputs are which."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.graphs.signature import Graph
from exportgate.models.graph.ports import FixedSizes, GraphPorts, with_output_recognised
from exportgate.models.graph.required_ports import require_ports
from exportgate.pipelines.facts import BATCH, EncoderFacts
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


def wire_encoder(
    stage: Stage, ports: GraphPorts, graph: Graph, facts: EncoderFacts, has_decoder: bool
) -> EncoderWiring:
    """Return the wiring of an encoder's graph. It raises a GateError if the graph cannot take the source's inputs."""
    # A name with a colon is a deliberately wrong variant, which no graph has. See `EncoderFacts.other_outputs`.
    known_outputs = [stage.output, *(name for name in facts.other_outputs if ":" not in name)]
    ports = _with_main_output(stage, ports, facts, known_outputs)
    present_outputs = [name for name in known_outputs if name in ports.outputs]
    output = present_outputs[0] if present_outputs else stage.output
    require_ports(ports, graph, stage.inputs, [output, *stage.beside])
    if "input_ids" in facts.shapes and "input_ids" not in ports.inputs:
        raise GateError(f"{graph.files[0].name} takes no input_ids, so it is one tower. Give the graph that has both.")

    fixed = ports.fixed_sizes(stage.inputs[0])
    needlessly_fixed: _Shapes = {}
    if not facts.reads_tokens:
        # Text can be padded to a fixed length. An image or a recording cannot.
        fixed = FixedSizes(fixed.batch, None)
        needlessly_fixed = _fixed_where_the_source_is_free(ports, facts)
    constant_masks = {name: shape for name, shape in needlessly_fixed.items() if name.endswith("_mask")}
    takes_padding = _takes_padding(ports, facts, constant_masks)

    if (fixed.length and not takes_padding) or (fixed.batch and has_decoder):
        fault = "a fixed batch and a decoder" if takes_padding else "a fixed length and no attention_mask"
        raise GateError(f"{graph.files[0].name} has {fault}. Export it with free sizes.")
    for name in needlessly_fixed:
        if name not in constant_masks:
            raise GateError(
                f"{graph.files[0].name} takes {name} only as {ports.inputs[name].port}, and the source's processor "
                f"makes {list(facts.axes[name])}. Export it with those sizes free."
            )

    limits = Limits(
        padding="any" if takes_padding else "none",
        max_batch=fixed.batch,
        max_length=fixed.length,
        static=bool(fixed.batch or fixed.length),
    )
    return EncoderWiring(
        stage=stage,
        ports=ports,
        fixed=fixed,
        limits=limits,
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


def _fixed_where_the_source_is_free(ports: GraphPorts, facts: EncoderFacts) -> _Shapes:
    """Return the inputs that fix a size, other than the batch, which the source leaves free."""
    found = {}
    for name, named in ports.inputs.items():
        shape = named.port.shape
        free_in_source = [axis for axis, label in facts.free(name).items() if label != BATCH]
        if any(size for axis, size in enumerate(shape) if axis in free_in_source):
            found[name] = tuple(size or 1 for size in shape[1:])
    return found


def _takes_padding(ports: GraphPorts, facts: EncoderFacts, constant_masks: _Shapes) -> bool:
    """Return whether any rows can share a batch: the graph takes a mask, or all inputs have one size."""
    masks = [name for name in ports.inputs if name.endswith("_mask") and name in facts.shapes]
    if any(name not in constant_masks for name in masks):
        return True
    free_axes = [label for name in facts.shapes for label in facts.free(name).values()]
    return all(label == BATCH for label in free_axes)
