"""The Model of a set of graphs. The reference and each artifact get the same rows, padding and steps through it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.models.base import Features, Model
from exportgate.models.graph import timed_request
from exportgate.models.graph.decoder_stage import DecoderStage
from exportgate.models.graph.encoder_stage import EncoderStage
from exportgate.models.graph.encoding import padded_to_fixed_axes
from exportgate.models.graph.loaded_graphs import Feeds, LoadedGraphs, Taps
from exportgate.models.graph.stepper import Context
from exportgate.models.graph.vision_stages import Memory, VisionStages
from exportgate.models.graph.wiring import Wiring
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item
from exportgate.pipelines.pipeline import IMAGE_FEATURES
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import Row
from exportgate.runtimes.base import Session
from exportgate.timing.workload import Workload


@dataclass(frozen=True)
class GraphModel(Model):
    """Loaded graphs, or the reference, ready for probes. It lives in a worker, and hands each probe to its stages."""

    # The loaded graphs, by role.
    sessions: Mapping[str, Session]
    wiring: Wiring
    facts: Facts
    # Returns an encoder's inputs for a probe, by the processor in a folder, or by the source's if that is None.
    prepare: Callable[[Probe, Path | None], Feeds]
    # Returns the text of some tokens.
    spell: Callable[[Sequence[int]], str]
    taps: Taps
    # The images that its vision encoder has encoded so far.
    memory: Memory = field(default_factory=Memory)
    # The reference applies the transforms that an artifact has baked in, and is never tampered with.
    is_reference: bool = False
    # Returns the `Answer.text` of an encoder alone for one input. It is the `tell` of the task's head.
    tell: Callable[[Item, Answer], str] | None = None

    def answer(self, probe: Probe) -> Answer:
        """Feed the probe's rows in its steps, and return the outputs."""
        if probe.plan is None:
            answer = self._encoder().answer(probe, self._preprocess(probe))
            if self.tell and probe.batch == 1:
                return replace(answer, text=self.tell(probe.items[0], answer))
            return answer
        if probe.output == IMAGE_FEATURES:
            return self._vision().answer(probe)
        return self._decoder().answer(probe, self._context(probe))

    def token_losses(self, probe: Probe) -> Array:
        """Return minus the log-probability of each token but the first, for a probe of one row of text."""
        return self._decoder().token_losses(probe)

    def last_logits(self, probe: Probe) -> list[Array]:
        """Return what a server reads after each step: every row's logits at its last column."""
        return self._decoder().last_logits(probe, self._context(probe))

    def logits_in_pieces(self, sequence: Row) -> Iterator[Array]:
        """Yield the logits [positions, vocabulary] of one row of text, in as few steps as keep them small."""
        return self._decoder().logits_in_pieces(sequence)

    def trace(self, probe: Probe) -> dict[str, Array]:
        """Return inner values at the probe's real positions, a row for each, in the order of their computation."""
        if probe.plan and probe.output == IMAGE_FEATURES:
            return self._vision().trace(probe)
        if self.wiring.encoder is None:
            return self._decoder().trace(probe, {})
        feeds = self._preprocess(probe)
        states, found = self._encoder().trace(probe, feeds)
        if probe.plan:
            decoder = self._decoder()
            found |= decoder.trace(probe, decoder.context(states, feeds))
        return found

    def overwritten(self, probe: Probe) -> dict[str, bool]:
        """Return, for each output of one call, whether the next call changes it."""
        feeds = self._preprocess(probe)
        held: dict[str, Array] = {}
        context: Context = {}
        if self.wiring.encoder:
            held |= self._encoder().outputs(feeds)
            if self.wiring.decoder:
                context = self._decoder().context(held[self.wiring.encoder.output].copy(), feeds)
        if probe.plan:
            held |= self._decoder().last_outputs(probe.plan, context)
        copies = {name: value.copy() for name, value in held.items()}

        # Other inputs of the same shapes, for which a runtime would use the same buffers.
        if self.wiring.encoder:
            self._encoder().encode({name: value[::-1, ::-1].copy() for name, value in feeds.items()})
        if probe.plan:
            self._decoder().last_outputs(probe.plan.reworded(), context)
        return {name: not np.array_equal(held[name], copies[name], equal_nan=True) for name in held}

    def serve(self, workload: Workload) -> Iterator[str]:
        """Make one request that is timed. After each step, yield its kind: "encode", "prompt" or "decode"."""

        def pad_texts(probe: Probe) -> Feeds:
            return self.prepare(probe, None)

        if self.wiring.encoder is None:
            return timed_request.serve_decoder(self._decoder(), workload)
        if self.wiring.decoder is None:
            return timed_request.serve_encoder(self._encoder(), workload, pad_texts)
        return timed_request.serve_encoder_decoder(self._encoder(), self._decoder(), workload, pad_texts)

    def settings(self) -> Mapping[str, str]:
        """Return what took effect when the main graph was loaded."""
        return self.sessions["model"].settings()

    def encode_images(self, probes: Iterable[Probe]) -> None:
        """Run the vision encoder on the probes' images ahead of time, and remember their features."""
        for probe in probes:
            if probe.plan and probe.plan.images:
                self._vision().encode_images(probe.plan.images, probe.served)

    def with_features(self, features: Mapping[Item, Features]) -> "GraphModel":
        """Return the same graphs, fed these features of some images or recordings in place of the processor's."""

        def prepare(probe: Probe, folder: Path | None) -> Feeds:
            feeds = dict(self.prepare(probe, folder))
            given = features.get(probe.items[0])
            if given:
                feeds[given.name] = given.values
            return feeds

        return replace(self, prepare=prepare, memory=Memory())

    def _preprocess(self, probe: Probe) -> Feeds:
        """Return the processor's output for a probe's items. Synthetic states need it only for a text's mask."""
        if not probe.items or (probe.synthetic and not probe.longest):
            return {}
        feeds = self.prepare(probe, self.wiring.folder if probe.served else None)
        if probe.fixed_axes:
            return padded_to_fixed_axes(self.facts, dict(probe.fixed_axes), feeds)
        return feeds

    def _context(self, probe: Probe) -> Context:
        """Run whatever comes once before the decoder, and return what the decoder takes from that."""
        if self.wiring.encoder is None:
            return {}
        feeds = self._preprocess(probe)
        return self._decoder().context(self._encoder().states_for(probe, feeds), feeds)

    # The stages are made at each use. One that was kept would refer back to the model, and delay freeing its sessions.

    def _graphs(self) -> LoadedGraphs:
        return LoadedGraphs(self.sessions, self.taps, self.is_reference)

    def _encoder(self) -> EncoderStage:
        assert self.wiring.encoder
        return EncoderStage(self._graphs(), self.wiring.encoder, self.facts)

    def _decoder(self) -> DecoderStage:
        assert self.wiring.decoder
        vision = self._vision() if self.wiring.vision else None
        return DecoderStage(self._graphs(), self.wiring.decoder, self.facts, vision, self.spell)

    def _vision(self) -> VisionStages:
        assert self.wiring.vision
        assert self.facts.vision
        return VisionStages(self._graphs(), self.wiring.vision, self.facts.vision, self._preprocess, self.memory)
