"""Works out from their signatures how to drive an export's graphs, whoever made them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.graphs.ports import PRESENT
from exportgate.graphs.signature import Graph
from exportgate.models.graph.ports import GraphPorts, read_ports, require_known, with_output
from exportgate.models.graph.state import WRITE_INDICES, Rule, StateSlot, read_slots
from exportgate.models.graph.vision_wiring import VisionWiring, wire_vision
from exportgate.pipelines.facts import BATCH, DecoderFacts, EncoderFacts, Facts
from exportgate.pipelines.pipeline import PROBABILITIES, Pipeline, Stage, decoder_only

# How the encoder's inputs begin where one graph is both encoder and decoder, as a PyTorch model is.
SOURCE = "source."
# The roles of graphs that, by design, hold weights which another graph holds too.
REPEATING_ROLES = ("decode", "head")
# The batch and length that a signature fixes, if it does.
Fixed = tuple[int | None, int | None]


@dataclass(frozen=True)
class EncoderWiring:
    stage: Stage
    ports: GraphPorts
    fixed: Fixed
    limits: Limits
    output: str
    other_outputs: tuple[str, ...]
    # Those that are compared with the main one, on every probe.
    beside: tuple[str, ...]
    # The sizes of masks that are fixed where their images' are free. They can only be all ones.
    idle_masks: Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class DecoderWiring:
    # The graphs that run once on the encoder's states; in turn for the first step; and in turn for later ones.
    once: tuple[GraphPorts, ...]
    prompt: tuple[GraphPorts, ...]
    decode: tuple[GraphPorts, ...]
    fixed: Fixed
    limits: Limits
    stateful: bool
    # Shorter steps are filled up to this length.
    shortest: int
    stop_ids: tuple[int, ...]
    output: str
    other_outputs: tuple[str, ...]
    # By our names for their inputs. A stateful graph has none to show.
    slots: Mapping[str, StateSlot]

    @cached_property
    def capacity(self) -> int:
        """How many tokens a static cache holds; 0 for any other. A sliding layer's may hold fewer."""
        return max((slot.capacity for slot in self.slots.values()), default=0)

    @cached_property
    def in_place(self) -> bool:
        return any(slot.rule is Rule.IN_PLACE for slot in self.slots.values())

    @cached_property
    def writes_at_positions(self) -> bool:
        """Whether it has only its position_ids, or its mask, to tell it where in a static cache to write."""
        return self.in_place and not any(name in self.decode[0].inputs for name in WRITE_INDICES)


@dataclass(frozen=True)
class Wiring:
    encoder: EncoderWiring | None
    decoder: DecoderWiring | None
    # Where its own processor may be.
    folder: Path | None
    vision: VisionWiring | None = None

    @property
    def limits(self) -> Limits:
        """An encoder decides the padding, since a decoder after it is only ever padded on the right."""
        first, *later = (part.limits for part in (self.encoder, self.decoder) if part)
        return first.within(replace(later[0], padding="any")) if later else first

    @property
    def output(self) -> str:
        """The one that probes compare, unless they name another."""
        last = self.decoder or self.encoder
        assert last
        return last.output

    @property
    def other_outputs(self) -> tuple[str, ...]:
        """Those whose meaning is known from their names. Which layer a foreign `hidden` is cannot be known."""
        last = self.decoder or self.encoder
        assert last
        return last.other_outputs

    def outputs_beside(self, checked: Sequence[str]) -> Iterator[str]:
        """By the graph's own names: those that are neither checked nor fed to another graph."""
        used = {self.output, *checked, *([self.encoder.output, *self.encoder.beside] if self.encoder else [])}
        graphs = [*([self.encoder.ports] if self.encoder else []), *(self.decoder.prompt if self.decoder else ())]
        for ports in graphs:
            yield from (
                name for ours, (name, _) in ports.outputs.items() if ours not in used and not ours.startswith(PRESENT)
            )


def wire(
    pipeline: Pipeline,
    graphs: Mapping[str, Graph],
    facts: Facts,
    names: Mapping[str, str],
    folder: Path | None,
    stop_ids: Sequence[int] | None,
) -> Wiring:
    """Each side of a comparison stops at the `stop_ids` in its own folder, if that names any."""
    ports, encoder, decoder = read_ports(graphs, names), None, None
    if pipeline.encoder and facts.encoder:
        if pipeline.encoder.role not in ports:
            ports |= _halves(ports["model"], graphs["model"])
        own = ports.pop(pipeline.encoder.role)
        encoder = _encoder(pipeline.encoder, own, graphs[own.role], facts.encoder, bool(pipeline.decoder))
    vision, ports = wire_vision(ports, graphs, facts.vision) if facts.vision else (None, ports)
    pipeline = decoder_only() if vision and not vision.embed else pipeline
    if pipeline.decoder and facts.decoder:
        decoder = _decoder(pipeline.decoder, ports, graphs, facts.decoder)
        decoder = decoder if stop_ids is None else replace(decoder, stop_ids=tuple(stop_ids))
    return Wiring(encoder, decoder, folder, vision)


def _halves(whole: GraphPorts, graph: Graph) -> dict[str, GraphPorts]:
    source = {name.removeprefix(SOURCE): port for name, port in whole.inputs.items() if name.startswith(SOURCE)}
    if not source:
        raise GateError(
            f"{graph.files[0].name} is one graph, and this model has an encoder and a decoder. "
            "Give the folder that holds encoder_model and decoder_model."
        )
    rest = {name: port for name, port in whole.inputs.items() if not name.startswith(SOURCE)}
    return {"encoder": replace(whole, inputs=source), "model": replace(whole, inputs=rest)}


def _encoder(stage: Stage, ports: GraphPorts, graph: Graph, facts: EncoderFacts, decoder: bool) -> EncoderWiring:
    known = [stage.output, *(name for name in facts.other_outputs if ":" not in name)]
    if not any(name in ports.outputs for name in known):
        # A lone output with no axis for positions can only be a pooled one.
        pooled = "sentence_embedding" in known and [len(port.shape) for _, port in ports.outputs.values()] == [2]
        ports = with_output(ports, "sentence_embedding" if pooled else stage.output, facts.output_shape[-1])
    elif stage.per_position and any(len(port.shape) == 3 for _, port in ports.outputs.values()):
        ports = with_output(ports, stage.output, facts.output_shape[-1])
    output, *others = [name for name in known if name in ports.outputs] or [stage.output]
    require_known(ports, graph, stage.inputs, output, *stage.beside)
    if "input_ids" in facts.shapes and "input_ids" not in ports.inputs:
        raise GateError(f"{graph.files[0].name} takes no input_ids, so it is one tower. Give the graph that has both.")
    batch, length, *_ = *ports.inputs[stage.inputs[0]][1].shape, None, None
    length, fixed = length if facts.reads_tokens else None, {} if facts.reads_tokens else _fixed_inputs(ports, facts)
    idle = {name: sizes for name, sizes in fixed.items() if name.endswith("_mask")}
    masks = [name for name in ports.inputs if name.endswith("_mask") and name in facts.shapes and name not in idle]
    masked = bool(masks) or all(label == BATCH for name in facts.shapes for label in facts.free(name).values())
    if (length and not masked) or (batch and decoder):
        lack = "a fixed batch and a decoder" if masked else "a fixed length and no attention_mask"
        raise GateError(f"{graph.files[0].name} has {lack}. Export it with free sizes.")
    for name in (name for name in fixed if name not in idle):
        raise GateError(
            f"{graph.files[0].name} takes {name} only as {ports.inputs[name][1]}, and the source's processor makes "
            f"{list(facts.axes[name])}. Export it with those sizes free."
        )
    limits = Limits("any" if masked else "none", batch, length, static=bool(batch or length))
    beside = tuple(name for name in facts.beside if name in ports.outputs)
    return EncoderWiring(stage, ports, (batch, length), limits, output, tuple(others), beside, idle)


def _fixed_inputs(ports: GraphPorts, facts: EncoderFacts) -> dict[str, tuple[int, ...]]:
    """Those with a fixed size where the source's is free, each with its sizes after the batch."""
    return {
        name: tuple(size or 1 for size in port.shape[1:])
        for name, (_, port) in ports.inputs.items()
        if any(size and facts.free(name).get(axis, BATCH) != BATCH for axis, size in enumerate(port.shape))
    }


def _decoder(
    stage: Stage, found: Mapping[str, GraphPorts], graphs: Mapping[str, Graph], facts: DecoderFacts
) -> DecoderWiring:
    ports, graph = dict(found), graphs["model"]
    others = {"cross": (("encoder_hidden_states",), None), "head": (("full_hidden",), stage.output)}
    main = (
        PROBABILITIES if {*found["model"].outputs} & {stage.output, PROBABILITIES} == {PROBABILITIES} else stage.output
    )
    for role, each in found.items():
        inputs, output = others.get(role, (stage.inputs, "full_hidden" if "head" in found else main))
        if output == stage.output and "full_hidden" not in each.outputs:
            ports[role] = with_output(each, stage.output, facts.vocabulary)
        require_known(ports[role], graphs[role], inputs, output)
    prompt = tuple(ports[role] for role in ("model", "head") if role in ports)
    decode = (ports["decode"],) if "decode" in ports else prompt
    first, later = prompt[0], decode[0]
    batch, length = first.inputs[first.tokens][1].shape[:2] or (None, None)
    cache = graph.stateful or bool(later.pasts)
    slots = read_slots(first, graph, facts.cache) | read_slots(later, graphs[later.role], facts.cache)
    longest = max(length or 1, later.length or 1)
    if graph.stateful and longest > 1:
        raise GateError(
            f"{graph.files[0].name} keeps its cache inside and takes exactly {longest} tokens, so those that fill up a "
            "step would stay in it. Export it with its cache as ports, or with a length that is free or 1."
        )
    one_by_one = later.length == 1
    limits = Limits(
        # With no mask, a causal model is still right under padding that comes after the tokens.
        padding="any" if "attention_mask" in first.inputs else "right",
        max_batch=batch,
        max_length=None if cache else length,
        cache=cache,
        # ONNX Runtime's CPU kernel refuses several tokens on top of a cache unless the batch is one row.
        chunks="none" if one_by_one else "alone" if "GroupQueryAttention" in graph.operators else "any",
        reorder=not graph.stateful or "beam_idx" in first.inputs,
        static=bool(length),
    )
    once, shortest = (ports["cross"],) if "cross" in ports else (), graph.shortest
    known = [PROBABILITIES, *(() if "encoder_hidden_states" in stage.inputs else ("token_logprobs", "full_hidden"))]
    more = tuple(name for name in known if name != main and any(name in each.outputs for each in prompt))
    wiring = DecoderWiring(
        once, prompt, decode, (batch, length), limits, graph.stateful, shortest, facts.stop_ids, main, more, slots
    )
    if not wiring.capacity:
        return wiring
    # The tokens that fill up the last call need room too.
    room = max(1, wiring.capacity - (later.length or 1) + 1)
    static = Limits("right" if wiring.writes_at_positions else "any", max_length=room, static=True)
    return replace(wiring, limits=limits.within(static))
