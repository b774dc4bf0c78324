"""Works out from their signatures how to feed an export's graphs, whoever made them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.graphs.ports import PRESENT
from exportgate.graphs.signature import Graph
from exportgate.models.graph.decoder_wiring import DecoderWiring, wire_decoder
from exportgate.models.graph.encoder_wiring import EncoderWiring, wire_encoder
from exportgate.models.graph.ports import GraphPorts, read_ports
from exportgate.models.graph.vision_wiring import VisionWiring, wire_vision
from exportgate.models.module.wiring import ModuleWiring
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.pipeline import Pipeline, decoder_only

# How the names of the encoder's inputs begin where one graph is both encoder and decoder, as a PyTorch model is.
ENCODER_PREFIX = "source."
# The roles of graphs that, by design, hold weights which another graph holds too.
REPEATING_ROLES = ("decode", "head")


@dataclass(frozen=True)
class Wiring:
    """Which of an export's graphs serves each stage, and which port takes which value. An absent stage is None."""

    encoder: EncoderWiring | None
    decoder: DecoderWiring | None
    # The folder with the export's own processor, if it has one.
    folder: Path | None
    vision: VisionWiring | None = None
    # For a module of the user's own, which has none of the other stages.
    module: ModuleWiring | None = None

    @property
    def limits(self) -> Limits:
        """What the signatures rule out."""
        if self.module:
            return self.module.limits
        if self.encoder and self.decoder:
            # The encoder decides the padding, since a decoder after it is only ever padded on the right.
            return self.encoder.limits.within(replace(self.decoder.limits, padding="any"))
        return self._last_stage.limits

    @property
    def output(self) -> str:
        """The output that probes compare, unless they name another. All of a module's are compared."""
        return "" if self.module else self._last_stage.output

    @property
    def other_outputs(self) -> tuple[str, ...]:
        """The further outputs whose names say what they mean. A foreign `hidden` does not say which layer's it is."""
        return () if self.module else self._last_stage.other_outputs

    def with_fixed_axes(self, fixed_axes: tuple[tuple[str, int], ...]) -> "Wiring":
        """Return the wiring of a graph that takes any size, which is to be timed at these."""
        if self.module:
            return replace(self, module=replace(self.module, limits=replace(self.limits, fixed_axes=fixed_axes)))
        if self.encoder:
            limits = replace(self.encoder.limits, fixed_axes=fixed_axes)
            return replace(self, encoder=replace(self.encoder, limits=limits))
        return self

    def outputs_beside(self, checked: Sequence[str]) -> Iterator[str]:
        """Yield the graphs' own names for the outputs that no check reads.

        Those are all but the main ones, those compared with them, the cache, and the further ones in `checked`.
        """
        if self.module:
            yield from self.module.unknown_outputs
        used = {self.output, *checked}
        graphs: list[GraphPorts] = []
        if self.encoder:
            used.update((self.encoder.output, *self.encoder.beside))
            graphs.append(self.encoder.ports)
        if self.decoder:
            graphs += self.decoder.prompt
        for ports in graphs:
            for ours, named in ports.outputs.items():
                if ours not in used and not ours.startswith(PRESENT):
                    yield named.name

    @property
    def _last_stage(self) -> EncoderWiring | DecoderWiring:
        stage = self.decoder or self.encoder
        assert stage
        return stage


def wire(
    pipeline: Pipeline,
    graphs: Mapping[str, Graph],
    facts: Facts,
    names: Mapping[str, str],
    folder: Path | None,
    stop_ids: Sequence[int] | None,
) -> Wiring:
    """Return the wiring of some graphs, which are given by role. It raises a GateError if they cannot be fed.

    `names` is the user's map from our names to the graphs'. `folder` has the export's own processor and `stop_ids` are
    its own end tokens; where either is None, the source's serve.
    """
    # Each stage takes its graphs out of these, and those that are left are the decoder's.
    unwired = read_ports(graphs, names)

    encoder = None
    if pipeline.encoder and facts.encoder:
        if pipeline.encoder.role not in unwired:
            unwired |= _as_encoder_and_decoder(unwired["model"], graphs["model"])
        ports = unwired.pop(pipeline.encoder.role)
        encoder = wire_encoder(pipeline.encoder, ports, graphs[ports.role], facts)

    vision = None
    if facts.vision:
        vision, unwired = wire_vision(unwired, graphs, facts.vision)
        if vision.embed is None:
            # A decoder that embeds its own tokens takes the inputs of a plain language model.
            pipeline = decoder_only()

    decoder = None
    if pipeline.decoder and facts.decoder:
        decoder = wire_decoder(pipeline.decoder, unwired, graphs, facts.decoder)
        if stop_ids is not None and graphs["model"].stop_ids is None:
            decoder = replace(decoder, stop_ids=tuple(stop_ids))
    return Wiring(encoder, decoder, folder, vision)


def _as_encoder_and_decoder(whole: GraphPorts, graph: Graph) -> dict[str, GraphPorts]:
    """Return the ports of a graph that is both stages, as those of two graphs."""
    encoder_inputs = {}
    decoder_inputs = {}
    for name, named in whole.inputs.items():
        if name.startswith(ENCODER_PREFIX):
            encoder_inputs[name.removeprefix(ENCODER_PREFIX)] = named
        else:
            decoder_inputs[name] = named
    if not encoder_inputs:
        raise GateError(
            f"{graph.files[0].name} is one graph, and this model has an encoder and a decoder. "
            "Give the folder that holds encoder_model and decoder_model."
        )
    return {"encoder": replace(whole, inputs=encoder_inputs), "model": replace(whole, inputs=decoder_inputs)}
