"""Runs an encoder: the stage that takes a whole input in one call."""

from collections.abc import Sequence
from dataclasses import dataclass

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.models.graph import encoding, recording
from exportgate.models.graph.encoder_wiring import EncoderWiring
from exportgate.models.graph.loaded_graphs import Feeds, LoadedGraphs, Returned, base_name
from exportgate.models.graph.synthetic_states import synthetic_states
from exportgate.pipelines.facts import EncoderFacts, Facts
from exportgate.pipelines.pipeline import PROBABILITIES
from exportgate.pipelines.probe import Probe, Tampering


@dataclass(frozen=True)
class EncoderStage:
    """A loaded encoder. Its `feeds` are what the processor has made of a probe."""

    graphs: LoadedGraphs
    wiring: EncoderWiring
    facts: Facts

    def answer(self, probe: Probe, feeds: Feeds) -> Answer:
        """Return the answer to a probe of the encoder alone."""
        stage = self.wiring.stage
        name = probe.output or self.wiring.output
        # With the main output come those that are beside it. Any other is compared alone.
        is_main = name in (stage.output, PROBABILITIES)
        names = (name, *self.wiring.beside) if is_main else (name,)
        outputs, _ = self._run(feeds, names, self.graphs.tampering(probe))
        compared = self.graphs.as_compared(probe, name, outputs.pop(name))
        key = stage.output if is_main else name
        return encoding.recorded(stage, self.facts, base_name(name), {key: compared, **outputs}, feeds)

    def states_for(self, probe: Probe, feeds: Feeds) -> Array:
        """Return the states that a decoder attends to in a probe: the encoder's output, or a stand-in for it."""
        if probe.synthetic:
            return synthetic_states(self._encoder_facts, probe, feeds)
        return self.encode(feeds, self.graphs.tampering(probe))

    def encode(self, feeds: Feeds, tampering: Tampering | None = None) -> Array:
        """Return the main output."""
        outputs, _ = self._run(feeds, [self.wiring.output], tampering)
        return outputs[self.wiring.output]

    def outputs(self, feeds: Feeds) -> dict[str, Array]:
        """Return the main output and those beside it, by our names. They may share the runtime's memory."""
        outputs, _ = self._run(feeds, [self.wiring.output, *self.wiring.beside])
        return outputs

    def trace(self, probe: Probe, feeds: Feeds) -> tuple[Array, dict[str, Array]]:
        """Return the states for a decoder, and the modules' outputs at the real positions on the way to them."""
        if probe.synthetic:
            return self.states_for(probe, feeds), {}
        outputs, returned = self._run(feeds, [self.wiring.output])
        modules = self.graphs.module_outputs(self.wiring.ports.role, returned)
        reads_text = self.wiring.stage.inputs[0] == "input_ids"
        mask = feeds["attention_mask"] if reads_text else None
        return outputs[self.wiring.output], recording.module_rows(modules, mask)

    @property
    def _encoder_facts(self) -> EncoderFacts:
        assert self.facts.encoder
        return self.facts.encoder

    def _run(
        self, feeds: Feeds, names: Sequence[str], tampering: Tampering | None = None
    ) -> tuple[dict[str, Array], Returned]:
        """Return the outputs that have these names, cut back to the feeds' sizes, and all that the runtime returned."""
        facts = self._encoder_facts
        ports = self.wiring.ports
        tampering = tampering or Tampering()
        padded = encoding.padded_to_fixed_sizes(self.wiring, self.facts, feeds)
        returned = self.graphs.run(ports, tampering.apply(padded))

        # A diagnosis may have two outputs read in each other's place.
        read_as = dict(zip(tampering.swapped, reversed(tampering.swapped), strict=True))
        outputs = {}
        for name in names:
            port = ports.outputs.get(read_as.get(name, name)) or ports.outputs[base_name(name)]
            output = self.graphs.sessions[ports.role].to_host(returned[port.name])
            # Probabilities have the axes of the logits that they are made from.
            axes = encoding.output_axes(facts, self.wiring.stage.output if name == PROBABILITIES else name)
            outputs[name] = encoding.cut_back(facts, name, axes, output, feeds, padded)
        return outputs, returned
