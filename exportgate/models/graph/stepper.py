"""Feeds one sequence of steps to an export's graphs, and keeps its state between them."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from exportgate.core.arrays import Array, DeviceArray
from exportgate.core.errors import Refused, summarise
from exportgate.graphs.ports import is_cross
from exportgate.graphs.signature import Port
from exportgate.models.graph.ports import GraphPorts, state_name
from exportgate.models.graph.state import Rule, fitted
from exportgate.models.graph.wiring import DecoderWiring
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.probe import Tampering
from exportgate.pipelines.token_plan import PAD
from exportgate.runtimes.base import Session
from exportgate.runtimes.on_device import DeviceSession

# What an additive mask holds for a hidden column. It is finite in fp16, also when two are added.
_HIDDEN = -30000.0
# From a step's inputs as plain text to those that a graph takes, given its ports and every token so far.
Embedding = Callable[[GraphPorts, Array, Mapping[str, Array]], dict[str, Array]]


def run_graph(session: Session, feeds: Mapping[str, DeviceArray]) -> Mapping[str, DeviceArray]:
    try:
        return session.run(feeds)
    except Exception as error:
        raise Refused(f"the runtime raised {summarise(error, 300)}") from error


class Stepper:
    def __init__(
        self,
        sessions: Mapping[str, Session],
        wiring: DecoderWiring,
        facts: Facts,
        batch: int,
        given: Mapping[str, DeviceArray],
    ) -> None:
        """`given` is what an encoder made for these rows, under the names of the decoder's inputs."""
        self._sessions, self._wiring, self._facts, self._batch = sessions, wiring, facts, batch
        self._given = {name: value for name, value in given.items() if not is_cross(name)}
        # A graph with a fixed batch gets copies of the first row to fill it.
        self._rows = np.arange(wiring.fixed[0] or batch) * (np.arange(wiring.fixed[0] or batch) < batch)
        # For a vision-language model. It knows the images that are about to be fed.
        self.embedding: Embedding | None = None
        # Whether the graph may give the last position's outputs alone.
        self.last_only = False
        self._cross = {name: value for name, value in given.items() if is_cross(name)}
        # What has been added to the position of each column so far.
        self._gaps: list[int] = []
        # How many columns the last step fed to the graph.
        self.last_fed = 0
        # What the runtime returned for the last step, untouched, by role.
        self.returned: dict[str, Mapping[str, DeviceArray]] = {}
        self._clear()

    def _clear(self) -> None:
        self._beams = np.arange(len(self._rows))
        self._tokens = np.zeros((len(self._rows), 0), np.int64)
        self._cache = dict(self._cross)
        for session in self._sessions.values():
            session.reset()

    @property
    def mask(self) -> Array:
        return np.asarray(self._tokens[: self._batch] != PAD)

    def step(
        self,
        tokens: Array,
        wanted: Sequence[str] = ("logits",),
        gaps: Sequence[int] = (),
        tampering: Tampering | None = None,
    ) -> dict[str, Array]:
        """Outputs for `tokens` [batch, length], in which PAD marks padding. `gaps` are added to their positions.

        Where transformers' `generate()` would recompute the cache, every token so far is fed again on an empty one.
        """
        past = self._tokens.shape[1]
        self._gaps += gaps or [0] * tokens.shape[1]
        if not self._must_recompute(past, past + tokens.shape[1]):
            return self._feed(tokens, wanted, gaps, tampering)
        sequence = np.concatenate([self._tokens[: self._batch], tokens], axis=1)
        self._clear()
        outputs = self._feed(sequence, wanted, self._gaps, tampering)
        # A graph that gave the last position alone has nothing to cut.
        return {name: values if values.shape[1] == 1 else values[:, past:] for name, values in outputs.items()}

    def _must_recompute(self, past: int, total: int) -> bool:
        """Return whether a step crosses the RoPE switch. Padding counts, as in Phi3's prepare_inputs_for_generation."""
        switch = self._facts.decoder.recomputes_past if self._facts.decoder else None
        return switch is not None and 0 < past <= switch < total

    def _feed(
        self, tokens: Array, wanted: Sequence[str], gaps: Sequence[int], tampering: Tampering | None
    ) -> dict[str, Array]:
        """Feed `tokens` after the cache. A graph with a cache and a fixed length takes as many calls as it needs."""
        self.last_fed = tokens.shape[1]
        calls, start = [], 0
        while start < tokens.shape[1]:
            stages = self._wiring.decode if self._tokens.shape[1] else self._wiring.prompt
            length = stages[0].length if self._wiring.limits.cache else None
            span = slice(start, start := start + (length or tokens.shape[1]))
            calls.append(self._call(stages, tokens[:, span], wanted, gaps[span], tampering))
        return {name: np.concatenate([each[name] for each in calls], 1) for name in wanted} if calls[1:] else calls[0]

    def reorder(self, order: Sequence[int]) -> None:
        self._beams = np.array(order)[self._rows]
        self._tokens = self._tokens[self._beams]
        host = self._sessions["model"].to_host
        self._cache = {name: host(value)[self._beams] for name, value in self._cache.items()}
        self._given = {name: value[self._beams] for name, value in self._given.items()}

    def cache(self) -> dict[str, Array]:
        """The decoder's own state, by names such as "0.key" and "1.conv_state"."""
        session, slots, found = self._sessions["model"], self._wiring.slots, {}
        for name, value in (session.state() if self._wiring.stateful else self._cache).items():
            if short := state_name(name):
                held = session.to_host(value)[: self._batch]
                found[short] = slots[name].filled(held, self._tokens.shape[1]) if name in slots else held
        return found

    def _call(
        self,
        stages: Sequence[GraphPorts],
        tokens: Array,
        wanted: Sequence[str],
        gaps: Sequence[int],
        tampering: Tampering | None,
    ) -> dict[str, Array]:
        wiring, past = self._wiring, self._tokens.shape[1]
        filler = max(0, (stages[0].length or wiring.shortest) - tokens.shape[1])
        # A graph with a fixed length gets tokens after the real ones, where a causal model does not look.
        tokens = np.pad(tokens[self._rows], ((0, 0), (0, filler)), constant_values=self._facts.pad_id)
        history = np.concatenate([self._tokens, tokens], axis=1)
        mask = (history != PAD).astype(np.int64)
        columns = np.arange(past, total := mask.shape[1])
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, past:]
        if wiring.limits.cache:
            mask[:, total - filler :] = 0
        values = {
            "input_ids": np.where(tokens == PAD, self._facts.pad_id, tokens),
            "attention_mask": mask,
            "position_ids": np.tile(columns, (len(mask), 1)) if wiring.writes_at_positions else positions,
            "cache_position": columns,
            "write_indices": np.full(len(mask), past),
            "nonpad_kv_seqlen": np.full(len(mask), total),
            "beam_idx": self._beams,
            "use_cache_branch": np.array([past > 0]),
            **self._given,
        }
        if gaps:
            values["position_ids"] = values["position_ids"] + np.pad(gaps, (0, filler))
        values = self.embedding(stages[0], history, values) if self.embedding else values
        values = tampering.apply(values) if tampering else values
        found: dict[str, Array] = {}
        for stage in stages:
            names = wanted if stage is stages[-1] else [*wanted, "full_hidden"]
            found |= self._run(stage, {**values, **found}, names, filler)
        self._tokens, self._beams = history[:, : total - filler], np.arange(len(self._rows))
        for name in wanted:
            lengths = (tokens.shape[1] - (name == "token_logprobs"), *[1] * self.last_only)
            if name not in found or found[name].shape[:2] not in [(len(self._rows), each) for each in lengths]:
                shape = f"has shape {list(found[name].shape)}" if name in found else "is missing"
                raise Refused(f"{name} {shape} for input_ids of shape {list(tokens.shape)}")
        return {name: found[name][: self._batch, : found[name].shape[1] - filler] for name in wanted}

    def _run(
        self, stage: GraphPorts, values: Mapping[str, Array], wanted: Sequence[str], filler: int
    ) -> dict[str, Array]:
        cache, slots, fed = self._cache, self._wiring.slots, values["input_ids"].shape[1]
        feeds = {name: self._held(ours) for ours, name in stage.pasts.items()}
        for ours, (name, port) in stage.plain.items():
            value = self._laid_out(values[ours], stage, port, fed) if ours == "attention_mask" else values[ours]
            feeds[name] = np.ascontiguousarray(value, port.dtype)
        session = self._sessions[stage.role]
        outputs = self.returned[stage.role] = run_graph(session, feeds)
        for ours, name in stage.presents.items():
            slot = slots.get(ours)
            if slot and (slot.capacity or (filler and slot.rule is Rule.APPEND)):
                present = session.to_host(outputs[name])
                cache[ours] = slot.following(self._held(ours), present, self._tokens.shape[1], fed, filler)
            # After its first step, optimum's merged decoder returns empty tensors for cross-attention.
            elif not is_cross(ours) or ours not in cache:
                cache[ours] = outputs[name]
        # A graph has one `hidden`; PyTorch has one for each layer, such as `hidden.3`.
        ports = {ours: stage.outputs.get(ours) or stage.outputs.get(ours.partition(".")[0]) for ours in wanted}
        found = {ours: outputs[port[0]] for ours, port in ports.items() if port}
        if isinstance(session, DeviceSession) and session.serving and "logits" in found:
            found["logits"] = session.position_to_host(found["logits"], -1 - filler)
        return {ours: session.to_host(value) for ours, value in found.items()}

    def _held(self, name: str) -> DeviceArray:
        return self._cache[name] if name in self._cache else self._wiring.slots[name].empty(len(self._rows))

    def _laid_out(self, mask: Array, stage: GraphPorts, port: Port, fed: int) -> Array:
        """The mask over a cache of fixed size has that cache's columns. One with four axes is causal too."""
        if len(port.shape) == 4:
            mask = (mask[:, None] * np.tri(fed, mask.shape[1], mask.shape[1] - fed, np.int64))[:, None]
        if stage.pasts and (size := self._wiring.capacity):
            width = (port.shape or [None])[-1] or size + fed * (not self._wiring.in_place)
            mask = fitted(mask, width, -1, at_end=not self._wiring.in_place)
        return np.where(mask, 0, _HIDDEN) if len(port.shape) == 4 and port.dtype.startswith("float") else mask
