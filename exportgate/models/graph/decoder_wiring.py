"""Works out how to feed a decoder's graphs: in which order they run, what state they carry, and their limits.

A decoder has a graph with the role "model", and may have these too:

    cross    works out cross-attention's keys and values, once
    decode   takes the place of "model" after the first step
    head     makes logits of the hidden states that "model" gives
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from exportgate.core.errors import GateError
from exportgate.core.limits import Chunks, Limits
from exportgate.graphs.signature import Graph
from exportgate.models.graph.ports import FixedSizes, GraphPorts, with_output_recognised
from exportgate.models.graph.required_ports import require_ports
from exportgate.models.graph.state import WRITE_INDICES, StateSlot, UpdateRule, read_slots
from exportgate.pipelines.facts import DecoderFacts
from exportgate.pipelines.pipeline import PROBABILITIES, Stage


@dataclass(frozen=True)
class DecoderWiring:
    """How the graphs of a decoder stage are fed and read."""

    # The graphs that run once, on the encoder's states.
    once: tuple[GraphPorts, ...]
    # The graphs that run in turn for the first step, and those for each later one.
    prompt: tuple[GraphPorts, ...]
    decode: tuple[GraphPorts, ...]
    fixed: FixedSizes
    limits: Limits
    # Whether the runtime keeps the cache inside, between calls.
    stateful: bool
    # Whether the first step's graph returns its cache, which then has to be put inside the graph of the later steps.
    hands_cache_over: bool
    # Shorter steps are filled up to this length.
    shortest: int
    stop_ids: tuple[int, ...]
    # The output that probes compare, and the others that a probe may ask for.
    output: str
    other_outputs: tuple[str, ...]
    # The state that it carries, by our names for the inputs. A stateful graph has none to show.
    slots: Mapping[str, StateSlot]

    @cached_property
    def capacity(self) -> int:
        """How many tokens a static cache holds, or 0 for any other cache. A sliding layer's may hold fewer."""
        return max((slot.capacity for slot in self.slots.values()), default=0)

    @cached_property
    def in_place(self) -> bool:
        """Whether its cache is a buffer of full length, which fills from its first column."""
        return any(slot.rule is UpdateRule.IN_PLACE for slot in self.slots.values())

    @cached_property
    def writes_at_positions(self) -> bool:
        """Whether it has only its position_ids, or its mask, to tell it where in a static cache to write."""
        return self.in_place and not any(name in self.decode[0].inputs for name in WRITE_INDICES)


def wire_decoder(
    stage: Stage, ports: Mapping[str, GraphPorts], graphs: Mapping[str, Graph], facts: DecoderFacts
) -> DecoderWiring:
    """Return the wiring of a decoder's graphs, which are given by role. It raises a GateError if they cannot be fed."""
    output = _main_output(stage, ports["model"])
    ports = _checked_ports(stage, ports, graphs, output, facts.vocabulary)
    once = (ports["cross"],) if "cross" in ports else ()
    prompt = tuple(ports[role] for role in ("model", "head") if role in ports)
    decode = (ports["decode"],) if "decode" in ports else prompt

    graph = graphs["model"]
    first_step = prompt[0]
    later_step = decode[0]
    later_graph = graphs[later_step.role]
    slots = read_slots(first_step, graph, facts.cache) | read_slots(later_step, later_graph, facts.cache)
    _refuse_filler_in_state(later_graph, first_step, later_step)
    wiring = DecoderWiring(
        once=once,
        prompt=prompt,
        decode=decode,
        fixed=first_step.fixed_sizes(first_step.tokens),
        limits=_limits(later_graph, first_step, later_step).within(graph.limits),
        stateful=later_graph.stateful,
        hands_cache_over=later_graph.stateful and not graph.stateful,
        shortest=graph.shortest,
        stop_ids=facts.stop_ids if graph.stop_ids is None else graph.stop_ids,
        output=output,
        other_outputs=_other_outputs(stage, prompt, output),
        slots=slots,
    )
    if wiring.capacity:
        return replace(wiring, limits=wiring.limits.within(_static_cache_limits(wiring)))
    return wiring


def _main_output(stage: Stage, ports: GraphPorts) -> str:
    """Return the name of the output that probes compare: the logits, or probabilities if it has only those."""
    if PROBABILITIES in ports.outputs and stage.output not in ports.outputs:
        return PROBABILITIES
    return stage.output


def _checked_ports(
    stage: Stage, ports_by_role: Mapping[str, GraphPorts], graphs: Mapping[str, Graph], output: str, vocabulary: int
) -> dict[str, GraphPorts]:
    """Return the ports with the logits recognised, having checked that each graph has those which its role needs."""
    checked = {}
    for role, ports in ports_by_role.items():
        inputs = stage.inputs
        outputs = [output]
        if role == "cross":
            inputs = ("encoder_hidden_states",)
            outputs = []
        elif role == "head":
            inputs = ("full_hidden",)
            outputs = [stage.output]
        elif "head" in ports_by_role:
            outputs = ["full_hidden"]

        # Hidden states have the shape of logits if their width is free, and must not be taken for them.
        if stage.output in outputs and "full_hidden" not in ports.outputs:
            ports = with_output_recognised(ports, stage.output, vocabulary)
        require_ports(ports, graphs[role], inputs, outputs)
        checked[role] = ports
    return checked


def _refuse_filler_in_state(graph: Graph, first_step: GraphPorts, later_step: GraphPorts) -> None:
    """Raise a GateError for a stateful graph of a fixed length over 1, whose cache would keep the filler."""
    longest = max(first_step.length or 1, later_step.length or 1)
    if graph.stateful and longest > 1:
        raise GateError(
            f"{graph.files[0].name} keeps its cache inside and takes exactly {longest} tokens, so those that fill up a "
            "step would stay in it. Export it with its cache as ports, or with a length that is free or 1."
        )


def _limits(graph: Graph, first_step: GraphPorts, later_step: GraphPorts) -> Limits:
    """Return the limits that the signatures set, apart from those of a static cache. `graph` is the later steps'."""
    fixed = first_step.fixed_sizes(first_step.tokens)
    has_cache = graph.stateful or bool(later_step.pasts or later_step.carried_inputs)
    return Limits(
        # With no mask, a causal model is still right under padding that comes after the tokens.
        padding="any" if "attention_mask" in first_step.inputs else "right",
        max_batch=fixed.batch,
        # Through a cache, a longer row goes in several calls.
        max_length=None if has_cache else fixed.length,
        cache=has_cache,
        chunks=_chunks(graph, later_step),
        reorder=not graph.stateful or "beam_idx" in later_step.inputs,
        static=bool(fixed.length),
    )


def _chunks(graph: Graph, later_step: GraphPorts) -> Chunks:
    """Return when several tokens may follow the cache in one step."""
    if later_step.length == 1:
        return "none"
    # ONNX Runtime's CPU kernel refuses several tokens on top of a cache unless the batch is one row.
    if "GroupQueryAttention" in graph.operators:
        return "alone"
    return "any"


def _static_cache_limits(wiring: DecoderWiring) -> Limits:
    # The tokens that fill up the last call need room too.
    most_filler = (wiring.decode[0].length or 1) - 1
    return Limits(
        padding="right" if wiring.writes_at_positions else "any",
        max_length=max(1, wiring.capacity - most_filler),
        static=True,
    )


def _other_outputs(stage: Stage, prompt: tuple[GraphPorts, ...], main_output: str) -> tuple[str, ...]:
    """Return the graphs' outputs, beside the main one, that the reference can give too."""
    known = [PROBABILITIES]
    follows_an_encoder = "encoder_hidden_states" in stage.inputs
    if not follows_an_encoder:
        known += ["token_logprobs", "full_hidden"]
    present = {name for ports in prompt for name in ports.outputs}
    return tuple(name for name in known if name in present and name != main_output)
