"""Runs a decoder: feeds it a probe's tokens in their steps, or lets it generate."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from exportgate.core.arrays import Array, DeviceArray
from exportgate.graphs.ports import PAST, PRESENT
from exportgate.metrics.answer import Answer
from exportgate.models.graph import recording
from exportgate.models.graph.decoder_wiring import DecoderWiring
from exportgate.models.graph.loaded_graphs import Feeds, LoadedGraphs
from exportgate.models.graph.state import cut_or_pad
from exportgate.models.graph.stepper import Context, Stepper
from exportgate.models.graph.vision_stages import VisionStages
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.image_tokens import with_whole_images
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import LONGEST_STEP, Row, TokenPlan
from exportgate.pipelines.transforms import transformed

# A probe that changes nothing about how a plan is fed or read.
_PLAIN = Probe("")


@dataclass(frozen=True)
class DecoderStage:
    """A loaded decoder. Where a method takes a `context`, it is empty unless an encoder comes before."""

    graphs: LoadedGraphs
    wiring: DecoderWiring
    facts: Facts
    # The stages that make its embeddings, in a vision-language model.
    vision: VisionStages | None
    # Returns the text of some tokens.
    detokenize: Callable[[Sequence[int]], str]

    def context(self, states: Array, encoder_feeds: Feeds) -> Context:
        """Return the inputs that every step takes from an encoder's states. It runs the graphs that run once."""
        mask = encoder_feeds.get("attention_mask", np.ones(states.shape[:2], np.int64))
        states, mask = self._at_fixed_sizes(states, mask)
        context: dict[str, DeviceArray] = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
        for ports in self.wiring.once:
            returned = self.graphs.run(ports, context)
            for ours, named in ports.outputs.items():
                context[ours.replace(PRESENT, PAST)] = returned[named.name]
        return context

    def _at_fixed_sizes(self, states: Array, mask: Array) -> tuple[Array, Array]:
        """Return an encoder's states and mask at the sizes that the decoder's graphs fix, if they fix any."""
        first_graph = (*self.wiring.once, *self.wiring.prompt)[0]
        if "encoder_hidden_states" not in first_graph.inputs:
            return states, mask
        batch, length = first_graph.fixed_sizes("encoder_hidden_states")
        if batch:
            # As in `Stepper`, added rows copy the first.
            rows = np.where(np.arange(batch) < len(states), np.arange(batch), 0)
            states, mask = states[rows], mask[rows]
        if length and "encoder_attention_mask" in self.wiring.prompt[0].inputs:
            states = cut_or_pad(states, length, axis=1, keep_end=False)
            mask = cut_or_pad(mask, length, axis=1, keep_end=False)
        return states, mask

    def stepper(self, batch: int, context: Context) -> Stepper:
        """Return a stepper that starts on an empty cache."""
        return Stepper(self.graphs.sessions, self.wiring, self.facts, batch, context)

    def for_timing(self) -> "DecoderStage":
        """Return the same decoder, in sessions that run as they would in service."""
        return replace(self, graphs=self.graphs.for_timing())

    def answer(self, probe: Probe, context: Context) -> Answer:
        """Return the answer to a probe that has a plan."""
        plan = self._plan(probe)
        if plan.generate:
            return self._generate(probe, plan, context)
        if self.graphs.sessions["model"].starts_afresh():
            plan = plan.merged()
        steps = self._feed(probe, plan, self.stepper(probe.batch, context))
        return replace(recording.decoded(plan, steps), output=probe.output or self.wiring.output)

    def token_losses(self, probe: Probe) -> Array:
        """Return minus the log-probability of each token but the first, for a probe of one row of text."""
        plan = self._plan(probe)
        if self.graphs.sessions["model"].starts_afresh():
            plan = plan.merged()
        steps = self._feed(probe, plan, self.stepper(1, {}))
        by_position = (logits for outputs in steps for logits in outputs["logits"][0])
        next_tokens = plan.rows[0][1:]
        pairs = zip(next_tokens, by_position, strict=False)
        return np.array([-transformed("log_softmax", logits)[token] for token, logits in pairs])

    def last_logits(self, probe: Probe, context: Context) -> list[Array]:
        """Return what a server reads after each step: every row's logits at its last column."""
        stepper = self.stepper(probe.batch, context)
        stepper.last_only = True
        return [outputs["logits"][:, -1] for outputs in self._feed(probe, self._plan(probe), stepper)]

    def logits_in_pieces(self, sequence: Row) -> Iterator[Array]:
        """Yield the logits [positions, vocabulary] of one row of text, in as few steps as keep them small."""
        later_steps = (len(sequence) - 1) // LONGEST_STEP if self.wiring.limits.cache else 0
        plan = TokenPlan.of(sequence, last_steps=[LONGEST_STEP] * later_steps)
        for outputs in self._feed(_PLAIN, plan, self.stepper(1, {})):
            yield outputs["logits"][0]

    def last_outputs(self, plan: TokenPlan, context: Context) -> dict[str, Array]:
        """Return the outputs of a plan's last step. They may share the runtime's memory."""
        *_, last = self._feed(_PLAIN, plan, self.stepper(len(plan.rows), context))
        return last

    def trace(self, probe: Probe, context: Context) -> dict[str, Array]:
        """Return the modules' outputs in a probe's last step, and then the cache, at the real positions."""
        plan = self._plan(probe)
        stepper = self.stepper(probe.batch, context)
        for _ in self._feed(probe, plan, stepper):
            pass
        mask = stepper.mask[:, : plan.width]
        role = "decode" if "decode" in stepper.returned else "model"
        modules = self.graphs.module_outputs(role, stepper.returned[role])
        found = recording.module_rows(modules, mask[:, -stepper.last_fed :])
        return found | recording.cache_rows(stepper.cache(), mask)

    def _plan(self, probe: Probe) -> TokenPlan:
        assert probe.plan
        return with_whole_images(probe.plan, self.facts.vision)

    def _generate(self, probe: Probe, plan: TokenPlan, context: Context) -> Answer:
        """Return the greedy reply to a plan's one row, with the logits that chose each token."""
        stop_ids = self.wiring.stop_ids
        stepper = self.stepper(1, context)
        logits = [self._next_token_logits(probe, plan, stepper)]
        tokens = [int(logits[-1].argmax())]
        while len(tokens) < plan.generate and tokens[-1] not in stop_ids:
            if plan.cached:
                step = TokenPlan.of(tokens[-1:])
            else:
                stepper = self.stepper(1, context)
                step = TokenPlan.of([*plan.rows[0], *tokens])
            logits.append(self._next_token_logits(probe, step, stepper))
            tokens.append(int(logits[-1].argmax()))
        answer = recording.generated(plan, np.stack(logits), stopped=tokens[-1] in stop_ids)
        return replace(answer, text=self.detokenize(tokens))

    def _next_token_logits(self, probe: Probe, plan: TokenPlan, stepper: Stepper) -> Array:
        """Feed a plan of one row, and return a copy of the logits at its last column."""
        steps = self._feed(probe, plan, stepper)
        after_each_step: list[Array] = [outputs["logits"][0, -1].astype(np.float32) for outputs in steps]
        return after_each_step[-1]

    def _feed(self, probe: Probe, plan: TokenPlan, stepper: Stepper) -> Iterator[dict[str, Array]]:
        """Yield the outputs of each of a plan's steps. Whichever output the probe compares is called "logits"."""
        name = probe.output or self.wiring.output
        # Where a probe has an input for an encoder, it is the encoder that is tampered with.
        tampering = None if probe.items else self.graphs.tampering(probe)
        if self.vision:
            stepper.embedding = self.vision.embedding(plan.images, probe.served)
        tokens = np.array(plan.rows)
        start = 0
        for number, size in enumerate(plan.steps, 1):
            if plan.reorder and number == len(plan.steps):
                stepper.reorder(plan.reorder)
            end = start + size
            outputs = stepper.step(tokens[:, start:end], (name, *plan.outputs), plan.gaps[start:end], tampering)
            logits = self.graphs.as_compared(probe, name, outputs.pop(name))[..., : probe.vocabulary]
            yield {"logits": _with_favoured_token(logits, probe), **outputs}
            start = end


def _with_favoured_token(logits: Array, probe: Probe) -> Array:
    """Return the logits with the probe's favoured token, if it has one, lifted over all others."""
    if probe.plan is None or probe.plan.favoured is None:
        return logits
    logits = logits.astype(np.float32)
    is_favoured = np.arange(logits.shape[-1]) == probe.plan.favoured
    top = logits.max(axis=-1, keepdims=True)
    above_top = top + np.abs(top) + 1
    return np.where(is_favoured, above_top, logits)
