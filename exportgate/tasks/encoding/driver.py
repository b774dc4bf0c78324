"""Runs whole probes. The reference and every artifact go through the same loop."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import Refused, summarise
from exportgate.graphs.ports import PAST, PRESENT
from exportgate.parity.answer import Answer
from exportgate.runtimes.base import Session
from exportgate.tasks import Taps
from exportgate.tasks.encoding import feeding
from exportgate.tasks.encoding.facts import Facts, Item
from exportgate.tasks.encoding.probe import Probe
from exportgate.tasks.encoding.wiring import Wiring
from exportgate.tasks.signatures import Stage
from exportgate.tasks.text_generation import driver as causal
from exportgate.timing.workload import Workload

Feeds = Mapping[str, Array]


@dataclass(frozen=True)
class Driver:
    sessions: Mapping[str, Session]
    wiring: Wiring
    facts: Facts
    taps: Taps

    def replay(self, probe: Probe) -> Answer:
        feeds = self._feeds(probe)
        if probe.target is None:
            return self._answer(self._encode(feeds)[0], feeds)
        answer = self._decoder(self._states(probe, feeds), feeds).replay(probe.target)
        if not probe.target.generate:
            return answer
        from exportgate.sources.loading import words

        return replace(answer, text=words(self.facts.source, answer.labels.tolist()))

    def overwritten(self, probe: Probe) -> list[str]:
        feeds = self._feeds(probe)
        held = self._encode(feeds)[0]
        copy = held.copy()
        self._encode({name: value[::-1, ::-1].copy() for name, value in feeds.items()})
        changed = [] if np.array_equal(held, copy, equal_nan=True) else [self.facts.kind.output]
        return changed + (self._decoder(copy, feeds).overwritten(probe.target) if probe.target else [])

    def trace(self, probe: Probe) -> dict[str, Array]:
        feeds, found, role = self._feeds(probe), {}, self.wiring.encoder.role
        states, returned = (self._states(probe, feeds), {}) if probe.made_up else self._encode(feeds)
        mask = feeds.get("attention_mask")
        for module, value in causal.tapped(self.sessions[role], returned, self.taps.get(role)):
            if mask is None or (value.ndim == 2 and len(value) == len(mask)):
                found[module] = value.reshape(-1, value.shape[-1] if value.ndim else 1)
            elif value.shape[:2] == mask.shape:
                found[module] = value.reshape(*mask.shape, -1)[mask > 0]
        return found | (self._decoder(states, feeds).trace(probe.target) if probe.target else {})

    def serve(self, workload: Workload) -> Iterator[str]:
        """Without the processor, whose time is not the artifact's."""
        facts, name = self.facts, self.facts.kind.inputs[0]
        if facts.kind.reads == "text":
            item = Item("", tuple(3 + index % 11 for index in range(workload.prompt_tokens)))
            feeds = feeding.token_feeds([item] * workload.batch, 0, False, facts.pad_id)
        else:
            feeds = {name: np.full((workload.batch, *facts.shapes[name]), 0.1, np.float32)}
        states = self._encode(feeds)[0]
        decoder = self.wiring.decoder and self._decoder(states, feeds)
        yield "encode"
        if decoder:
            yield from decoder.serve(replace(workload, said=workload.said or len(facts.samples[0].opening)))

    def _feeds(self, probe: Probe) -> Feeds:
        facts, trusted = self.facts, self.facts.source.trust_remote_code
        if facts.kind.reads == "text":
            return feeding.token_feeds(probe.items, probe.extra, probe.left, facts.pad_id)
        if probe.made_up:
            return {}
        own = probe.served and self.wiring.folder and feeding.load_processor(facts.kind, self.wiring.folder, trusted)
        processor = own or feeding.load_processor(facts.kind, facts.source.folder, trusted)
        return feeding.media_feeds(facts.kind, processor, probe.items, facts.inputs_path)

    def _encode(self, feeds: Feeds) -> tuple[Array, Mapping[str, Any]]:
        """The encoder's output, and all that its runtime returned."""
        stage, name, main = self.wiring.encoder, self.facts.kind.output, feeds[self.facts.kind.inputs[0]]
        # A graph of fixed size gets copies of the last row, and masked columns, to fill it.
        (batch, length), text = self.wiring.fixed, self.facts.kind.reads == "text"
        rows = np.minimum(np.arange(batch or len(main)), len(main) - 1)
        filled = {key: value[rows] for key, value in feeds.items()} if batch else dict(feeds)
        for key, value in filled.items() if length else ():
            filler = self.facts.pad_id if key == "input_ids" else 0
            filled[key] = np.pad(value, ((0, 0), (0, (length or 0) - main.shape[1])), constant_values=filler)
        returned = self._run(stage, filled)
        output = self.sessions[stage.role].to_host(returned[stage.outputs[name][0]])
        per_token = text and name != "logits"
        expected = (len(rows), *([length or main.shape[1]] if per_token else self.facts.output_shape[:-1]))
        if output.shape[:-1] != expected:
            raise Refused(f"{name} has shape {list(output.shape)} for an input of shape {list(main.shape)}")
        return (output[: len(main), : main.shape[1]] if per_token else output[: len(main)]), returned

    def _run(self, stage: Stage, values: Feeds) -> Mapping[str, Any]:
        feeds = {name: np.ascontiguousarray(values[ours], port.dtype) for ours, (name, port) in stage.inputs.items()}
        try:
            return self.sessions[stage.role].run(feeds)
        except Exception as error:
            raise Refused(f"the runtime raised {summarise(error, 300)}") from error

    def _states(self, probe: Probe, feeds: Feeds) -> Array:
        if not probe.made_up:
            return self._encode(feeds)[0]
        mean, spread = np.array(self.facts.channels, np.float32)
        mask = feeds.get("attention_mask", np.ones((len(probe.items), self.facts.output_shape[0]))) > 0
        # What is under the padding is far from zero too, so that a decoder which reads it goes wrong.
        states = np.tile(mean + spread, (*mask.shape, 1))
        for row, item in enumerate(probe.items):
            chance = np.random.RandomState(zlib.crc32(repr((item.label, item.ids, item.seed)).encode()))
            # One shift for the whole row, or attention would average the noise away and all sources look alike.
            noise = chance.standard_normal((mask[row].sum(), len(mean))) + chance.standard_normal(len(mean))
            states[row, mask[row]] = mean + spread * noise * 0.5**0.5
        return states

    def _decoder(self, states: Array, feeds: Feeds) -> causal.Driver:
        assert self.wiring.decoder is not None
        given = {"encoder_hidden_states": states}
        given["encoder_attention_mask"] = feeds.get("attention_mask", np.ones(states.shape[:2], np.int64))
        if cross := self.wiring.cross:
            returned = self._run(cross, given)
            given |= {ours.replace(PRESENT, PAST): returned[name] for ours, (name, _) in cross.outputs.items()}
        return causal.Driver(self.sessions, self.wiring.decoder, self.facts, self.taps, given)

    def _answer(self, output: Array, feeds: Feeds) -> Answer:
        output, none = output.astype(np.float32), np.zeros(0, np.int64)
        if self.facts.kind.head != "classifier":
            mask = feeds.get("attention_mask", np.ones(output.shape[:2])) > 0
            return Answer(np.argwhere(mask), output[mask], none, output[mask][:0], none, output=self.facts.kind.output)
        # One logit is a score, or the odds of a yes against a no.
        logits = output if output.shape[1] > 1 else np.pad(output, ((0, 0), (1, 0)))
        rows = np.arange(len(logits))
        return Answer(np.stack([rows, 0 * rows], 1), logits, rows, logits, 0 * rows - 1, least_scale=self.facts.scale)
