"""The one loop. The reference and every artifact go through it, with the same rows, padding and steps."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array, DeviceArray
from exportgate.graphs.ports import PAST, PRESENT
from exportgate.metrics.answer import Answer
from exportgate.models.base import Features, Model
from exportgate.models.graph import encoding, recording
from exportgate.models.graph.ports import GraphPorts
from exportgate.models.graph.stepper import Stepper, run_graph
from exportgate.models.graph.vision_stages import Memory, VisionStages
from exportgate.models.graph.wiring import Wiring
from exportgate.pipelines.facts import BATCH, LENGTH, TEXTS, Facts, PromptImage
from exportgate.pipelines.image_tokens import with_whole_images
from exportgate.pipelines.items import Item, TextItem, content_seed
from exportgate.pipelines.pipeline import IMAGE_FEATURES, PROBABILITIES
from exportgate.pipelines.probe import Probe, Tampering
from exportgate.pipelines.token_plan import LONGEST_STEP, Row, TokenPlan
from exportgate.pipelines.transforms import as_logits, transformed
from exportgate.runtimes.base import Session
from exportgate.timing.workload import Workload

Feeds = Mapping[str, Array]
Returned = Mapping[str, DeviceArray]
# By a graph's role, then by module: the name of that module's output among the graph's outputs.
Taps = Mapping[str, Mapping[str, str]]
# How many texts an image is held against in a timed request.
_TIMED_TEXTS = 4


@dataclass(frozen=True)
class GraphModel(Model):
    """Loaded graphs, or the reference, ready for probes. It lives in a worker."""

    sessions: Mapping[str, Session]
    wiring: Wiring
    facts: Facts
    # An encoder's inputs for a probe, by the processor in a folder if that has one; and tokens as text.
    prepare: Callable[[Probe, Path | None], Feeds]
    spell: Callable[[Sequence[int]], str]
    taps: Taps
    memory: Memory = field(default_factory=Memory)
    # The reference applies the transforms that an artifact has baked in, and is never tampered with.
    is_reference: bool = False
    # What a model that does not generate has found in one input, as its head words it.
    tell: Callable[[Item, Answer], str] | None = None

    def answer(self, probe: Probe) -> Answer:
        feeds = self._feeds(probe)
        if probe.plan is None:
            return self._encoded(probe, feeds)
        if probe.output == IMAGE_FEATURES:
            (seen,) = self._vision_stages().look(probe.plan.images, probe.served).values()
            return recording.encoded(IMAGE_FEATURES, seen.features[None], {}, None)
        context = self._context(self._states(probe, feeds), feeds)
        plan = with_whole_images(probe.plan, self.facts.vision)
        if plan.generate:
            return self._generate(probe, plan, context)
        plan = plan.merged() if self.sessions["model"].starts_afresh() else plan
        answer = recording.decoded(plan, self._steps(probe, plan, self._stepper(probe.batch, context)))
        return replace(answer, output=probe.output or self.wiring.output)

    def logits_in_pieces(self, sequence: Row) -> Iterator[Array]:
        """Yield the logits [positions, vocabulary] of one row of text, in as few steps as keep them small."""
        later_steps = [LONGEST_STEP] * ((len(sequence) - 1) // LONGEST_STEP) if self.wiring.limits.cache else []
        plan = TokenPlan.of(sequence, last_steps=later_steps)
        for outputs in self._steps(Probe(""), plan, self._stepper(1, {})):
            yield outputs["logits"][0]

    def encode_images(self, probes: Iterable[Probe]) -> None:
        """Run the vision encoder on the probes' images now, and remember their features."""
        for probe in probes:
            if probe.plan and probe.plan.images:
                self._vision_stages().look(probe.plan.images, probe.served)

    def with_features(self, features: Mapping[Item, Features]) -> "GraphModel":
        """Return the same graphs, fed these features of some images or recordings in place of the processor's."""

        def prepare(probe: Probe, folder: Path | None) -> Feeds:
            feeds = dict(self.prepare(probe, folder))
            if given := features.get(probe.items[0]):
                feeds[given.name] = given.values
            return feeds

        return replace(self, prepare=prepare, memory=Memory())

    def settings(self) -> Mapping[str, str]:
        return self.sessions["model"].settings()

    def overwritten(self, probe: Probe) -> dict[str, bool]:
        """For each output of one call, whether the next call changes it."""
        feeds, held = self._feeds(probe), dict[str, Array]()
        if encoder := self.wiring.encoder:
            held |= self._outputs(feeds, (encoder.output, *encoder.beside))[0]
        context = self._context(held[encoder.output].copy() if encoder else None, feeds)
        if probe.plan:
            held |= list(self._steps(Probe(""), probe.plan, self._stepper(probe.batch, context)))[-1]
        copies = {name: value.copy() for name, value in held.items()}
        if encoder:
            self._encode({name: value[::-1, ::-1].copy() for name, value in feeds.items()})
        if probe.plan:
            list(self._steps(Probe(""), probe.plan.reworded(), self._stepper(probe.batch, context)))
        return {name: not np.array_equal(held[name], copies[name], equal_nan=True) for name in held}

    def last_logits(self, probe: Probe) -> list[Array]:
        """What a server reads after each step: every row's logits at its last column."""
        assert probe.plan
        feeds = self._feeds(probe)
        stepper = self._stepper(probe.batch, self._context(self._states(probe, feeds), feeds))
        stepper.last_only = True
        plan = with_whole_images(probe.plan, self.facts.vision)
        return [outputs["logits"][:, -1] for outputs in self._steps(probe, plan, stepper)]

    def trace(self, probe: Probe) -> dict[str, Array]:
        """Inner values at the probe's real positions, one row each, in the order in which they are computed."""
        feeds, found = self._feeds(probe), dict[str, Array]()
        states = self._states(probe, feeds) if probe.synthetic else None
        if self.wiring.encoder and not probe.synthetic:
            states, returned = self._encode(feeds)
            text = feeds["attention_mask"] if self.wiring.encoder.stage.inputs[0] == "input_ids" else None
            found |= recording.modules(self._tapped(self.wiring.encoder.ports.role, returned), text)
        if probe.plan and probe.output == IMAGE_FEATURES:
            return self._vision_stages().trace(probe.plan.images[0], probe.served, self._tapped)
        if plan := probe.plan and with_whole_images(probe.plan, self.facts.vision):
            list(self._steps(probe, plan, stepper := self._stepper(probe.batch, self._context(states, feeds))))
            mask, role = stepper.mask[:, : plan.width], "decode" if "decode" in stepper.returned else "model"
            found |= recording.modules(self._tapped(role, stepper.returned[role]), mask[:, -stepper.last_fed :])
            found |= recording.cached(stepper.cache(), mask)
        return found

    def serve(self, workload: Workload) -> Iterator[str]:
        """One request, as a server would make it. After each step, its kind: "encode", "prompt" or "decode".

        There is no processor, whose time is not the artifact's, and no end token, so that all requests do the same.
        """
        # Ids that every vocabulary has. Their meaning makes no difference to the time.
        ids, context = tuple(3 + index % 11 for index in range(max(workload.prompt_tokens, workload.said))), {}
        said = workload.said or workload.prompt_tokens
        if encoder := self.facts.encoder:
            sizes = {BATCH: workload.batch, LENGTH: workload.prompt_tokens, TEXTS: _TIMED_TEXTS}
            feeds: Feeds = encoding.plain_feeds(encoder, sizes)
            if encoder.reads_tokens:
                feeds = self.prepare(Probe("", (TextItem("", ids[: workload.prompt_tokens]),) * workload.batch), None)
            context = self._context(self._encode(feeds)[0], feeds)
            said = workload.said or len(self.facts.samples.builtin[0].opening)
            yield "encode"
        tokens, wanted = np.tile(np.resize(ids, said), (workload.batch, 1)), [self.wiring.output]
        embedding = None
        if self.facts.vision:
            embedding, tokens = self._vision_stages().timed(tokens)
            yield "encode"
        timed = replace(self, sessions={role: session.for_timing() for role, session in self.sessions.items()})
        for step in range(workload.new_tokens) if self.wiring.decoder else ():
            if step and self.wiring.limits.cache:
                tokens = tokens[:, -1:]
            else:
                stepper = timed._stepper(workload.batch, context)
                stepper.embedding, stepper.last_only = embedding, True
            tokens = np.concatenate([tokens, stepper.step(tokens, wanted)[wanted[0]][:, -1:].argmax(-1)], axis=1)
            yield "decode" if step else "prompt"

    def _feeds(self, probe: Probe) -> Feeds:
        needed = probe.longest or (probe.items and not probe.synthetic)
        return self.prepare(probe, self.wiring.folder if probe.served else None) if needed else {}

    def _encoded(self, probe: Probe, feeds: Feeds) -> Answer:
        """With its main output come those that are beside it. Any other is compared alone."""
        wiring = self.wiring.encoder
        assert wiring
        name = probe.output or wiring.output
        usual = name in (wiring.stage.output, PROBABILITIES)
        outputs = self._outputs(feeds, (name, *wiring.beside * usual), probe)[0]
        outputs = {wiring.stage.output if usual else name: self._view(probe, name, outputs.pop(name)), **outputs}
        answer = encoding.recorded(wiring.stage, self.facts, name.partition(":")[0], outputs, feeds)
        return replace(answer, text=self.tell(probe.items[0], answer)) if self.tell and probe.batch == 1 else answer

    def _encode(self, feeds: Feeds, probe: Probe | None = None) -> tuple[Array, Returned]:
        """The encoder's main output, and all that its runtime returned."""
        assert self.wiring.encoder
        outputs, returned = self._outputs(feeds, [self.wiring.encoder.output], probe)
        return outputs[self.wiring.encoder.output], returned

    def _outputs(
        self, feeds: Feeds, names: Sequence[str], probe: Probe | None = None
    ) -> tuple[dict[str, Array], Returned]:
        wiring, facts, tampering = self.wiring.encoder, self.facts.encoder, self._tampering(probe) or Tampering()
        assert wiring
        assert facts
        fed, found = encoding.filled(wiring, self.facts, feeds), {}
        returned, ports = self._run(wiring.ports, tampering.apply(fed)), wiring.ports.outputs
        others = dict(zip(tampering.swapped, tampering.swapped[::-1], strict=True))
        for name in names:
            port, _ = ports.get(others.get(name, name)) or ports[name.partition(":")[0]]
            axes = facts.axes.get(wiring.stage.output if name == PROBABILITIES else name, (BATCH, 0))
            output = self.sessions[wiring.ports.role].to_host(returned[port])
            found[name] = encoding.unfilled(facts, name, axes, output, feeds, fed)
        return found, returned

    def _run(self, ports: GraphPorts, values: Feeds) -> Returned:
        feeds = {name: np.ascontiguousarray(values[ours], port.dtype) for ours, (name, port) in ports.inputs.items()}
        return run_graph(self.sessions[ports.role], feeds)

    def _states(self, probe: Probe, feeds: Feeds) -> Array | None:
        if self.facts.encoder is None:
            return None
        if not probe.synthetic:
            return self._encode(feeds, probe=probe)[0]
        mean, spread = np.array(self.facts.encoder.channels, np.float32)
        mask = feeds.get("attention_mask", np.ones((probe.batch, self.facts.encoder.output_shape[0]))) > 0
        # What is under the padding is far from zero too, so that a decoder which reads it goes wrong.
        states = np.tile(mean + spread, (*mask.shape, 1))
        for row, item in enumerate(probe.items):
            chance = np.random.RandomState(content_seed(item))
            # One shift for the whole row, or attention would average the noise away and all sources look alike.
            noise = chance.standard_normal((mask[row].sum(), len(mean))) + chance.standard_normal(len(mean))
            states[row, mask[row]] = mean + spread * noise * 0.5**0.5
        return states

    def _context(self, states: Array | None, feeds: Feeds) -> dict[str, DeviceArray]:
        """What the stages that run once have made, under the names of the decoder's inputs."""
        if states is None or self.wiring.decoder is None:
            return {}
        mask = feeds.get("attention_mask", np.ones(states.shape[:2], np.int64))
        context = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
        for ports in self.wiring.decoder.once:
            returned = self._run(ports, context)
            context |= {ours.replace(PRESENT, PAST): returned[name] for ours, (name, _) in ports.outputs.items()}
        return context

    def _stepper(self, batch: int, context: Returned) -> Stepper:
        assert self.wiring.decoder
        return Stepper(self.sessions, self.wiring.decoder, self.facts, batch, context)

    def _vision_stages(self) -> VisionStages:
        assert self.wiring.vision
        assert self.facts.vision
        return VisionStages(self.sessions, self.wiring.vision, self.facts.vision, self._pixels, self.memory)

    def _pixels(self, image: PromptImage, served: bool) -> Feeds:
        return self._feeds(Probe("", (image.item,), served=served))

    def _generate(self, probe: Probe, plan: TokenPlan, context: Returned) -> Answer:
        assert self.wiring.decoder
        stepper, stop_ids = self._stepper(1, context), self.wiring.decoder.stop_ids
        for outputs in self._steps(probe, plan, stepper):
            scores = [outputs["logits"][0, -1].astype(np.float32)]
        tokens = [int(scores[0].argmax())]
        while len(tokens) < plan.generate and tokens[-1] not in stop_ids:
            stepper = stepper if plan.cached else self._stepper(1, context)
            fed = TokenPlan.of(tokens[-1:] if plan.cached else [*plan.rows[0], *tokens])
            scores.append(next(self._steps(probe, fed, stepper))["logits"][0, -1].astype(np.float32))
            tokens.append(int(scores[-1].argmax()))
        return replace(recording.generated(plan, np.stack(scores), tokens[-1] in stop_ids), text=self.spell(tokens))

    def _steps(self, probe: Probe, plan: TokenPlan, stepper: Stepper) -> Iterator[dict[str, Array]]:
        tokens, start, name = np.array(plan.rows), 0, probe.output or self.wiring.output
        tampering = None if probe.items else self._tampering(probe)
        if self.facts.vision:
            stepper.embedding = partial((sight := self._vision_stages()).inputs, sight.look(plan.images, probe.served))
        for number, size in enumerate(plan.steps, 1):
            if plan.reorder and number == len(plan.steps):
                stepper.reorder(plan.reorder)
            span = slice(start, start := start + size)
            outputs = stepper.step(tokens[:, span], (name, *plan.outputs), plan.gaps[span], tampering)
            logits = self._view(probe, name, outputs.pop(name))
            yield {"logits": _biased(logits, probe), **outputs}

    def _view(self, probe: Probe, name: str, values: Array) -> Array:
        """An output in the form in which both sides' are compared."""
        if (transform := dict(probe.transforms).get(name.partition(":")[0])) is None:
            return values
        return as_logits(transform, transformed(transform, values) if self.is_reference else values)

    def _tampering(self, probe: Probe | None) -> Tampering | None:
        return probe.tampering if probe and not self.is_reference else None

    def _tapped(self, role: str, returned: Returned) -> dict[str, Array]:
        """Each module's output. PyTorch returns them under the modules' own names."""
        names = self.taps.get(role) or {name: name for name in returned if name.startswith("module ")}
        return {
            module: self.sessions[role].to_host(returned[name]) for module, name in names.items() if name in returned
        }


def _biased(logits: Array, probe: Probe) -> Array:
    """Return the logits with the probe's favoured token, if it has one, lifted over all others."""
    if probe.plan is None or probe.plan.favoured is None:
        return logits
    lifted = logits.astype(np.float32)
    is_favoured = np.arange(logits.shape[-1]) == probe.plan.favoured
    top = lifted.max(axis=-1, keepdims=True)
    return np.where(is_favoured, top + np.abs(top) + 1, lifted)
