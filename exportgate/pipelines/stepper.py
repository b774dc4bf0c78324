"""Feeds one sequence of steps to an export's graphs, and keeps its cache between them."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from exportgate.core.arrays import Array, DeviceArray
from exportgate.core.errors import Refused, summarise
from exportgate.graphs.ports import PAST, is_cross
from exportgate.graphs.signature import Port
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.ports import GraphPorts
from exportgate.pipelines.probe import Tampering
from exportgate.pipelines.token_plan import PAD
from exportgate.pipelines.wiring import DecoderWiring
from exportgate.runtimes.base import Session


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
        self._beams = np.arange(len(self._rows))
        self._mask = np.zeros((len(self._rows), 0), np.int64)
        self._cache = {name: value for name, value in given.items() if is_cross(name)}
        # What the runtime returned for the last step, untouched, by role.
        self.returned: dict[str, Mapping[str, DeviceArray]] = {}
        for session in sessions.values():
            session.reset()

    @property
    def mask(self) -> Array:
        return self._mask[: self._batch].astype(bool)

    def step(
        self,
        tokens: Array,
        wanted: Sequence[str] = ("logits",),
        gaps: Sequence[int] = (),
        tampering: Tampering | None = None,
    ) -> dict[str, Array]:
        """Outputs for `tokens` [batch, length], in which PAD marks padding. `gaps` are added to their positions."""
        length, past = tokens.shape[1], self._mask.shape[1]
        filler = max(0, self._wiring.shortest - length)
        # A graph with a fixed length gets tokens after the real ones, where a causal model does not look.
        tokens = np.pad(tokens[self._rows], ((0, 0), (0, filler)), constant_values=self._facts.pad_id)
        self._mask = np.concatenate([self._mask, tokens != PAD], axis=1)
        values = {
            "input_ids": np.where(tokens == PAD, self._facts.pad_id, tokens),
            "attention_mask": self._mask,
            "position_ids": np.maximum(self._mask.cumsum(axis=1) - 1, 0)[:, past:],
            "cache_position": np.arange(past, self._mask.shape[1]),
            "beam_idx": self._beams,
            "use_cache_branch": np.array([past > 0]),
            **self._given,
        }
        if gaps:
            values["position_ids"] = values["position_ids"] + np.pad(gaps, (0, filler))
        values = tampering.apply(values) if tampering else values
        found: dict[str, Array] = {}
        stages = self._wiring.decode if past else self._wiring.prompt
        for stage in stages:
            found |= self._run(stage, {**values, **found}, wanted if stage is stages[-1] else [*wanted, "full_hidden"])
        self._beams = np.arange(len(self._rows))
        for name in wanted:
            expected = (len(self._rows), tokens.shape[1] - (name == "token_logprobs"))
            if name not in found or found[name].shape[:2] != expected:
                shape = f"has shape {list(found[name].shape)}" if name in found else "is missing"
                raise Refused(f"{name} {shape} for input_ids of shape {list(tokens.shape)}")
        return {name: found[name][: self._batch, : found[name].shape[1] - filler] for name in wanted}

    def reorder(self, order: Sequence[int]) -> None:
        self._beams = np.array(order)[self._rows]
        self._mask = self._mask[self._beams]
        host = self._sessions["model"].to_host
        self._cache = {name: host(value)[self._beams] for name, value in self._cache.items()}
        self._given = {name: value[self._beams] for name, value in self._given.items()}

    def cache(self) -> dict[str, Array]:
        """Keys and values by names such as "0.key"."""
        session = self._sessions["model"]
        held = session.state() if self._wiring.stateful else self._cache
        named = ((re.search(r"(\d+)\.(?:decoder\.)?(key|value)", name), value) for name, value in held.items())
        return {f"{match[1]}.{match[2]}": session.to_host(value)[: self._batch] for match, value in named if match}

    def _run(self, stage: GraphPorts, values: Mapping[str, Array], wanted: Sequence[str]) -> dict[str, Array]:
        cache, feeds = self._cache, {}
        for ours, name in stage.pasts.items():
            feeds[name] = cache[ours] if ours in cache else self._empty(ours, stage.inputs[ours][1])
        for ours, (name, port) in stage.plain.items():
            feeds[name] = np.ascontiguousarray(values[ours], port.dtype)
        session = self._sessions[stage.role]
        outputs = self.returned[stage.role] = run_graph(session, feeds)
        for ours, name in stage.presents.items():
            # After its first step, optimum's merged decoder returns empty tensors for cross-attention.
            if ".encoder." not in ours or ours not in cache:
                cache[ours] = outputs[name]
        # A graph has one `hidden`; PyTorch has one for each layer, such as `hidden.3`.
        ports = {ours: stage.outputs.get(ours) or stage.outputs.get(ours.partition(".")[0]) for ours in wanted}
        return {ours: session.to_host(outputs[port[0]]) for ours, port in ports.items() if port}

    def _empty(self, name: str, port: Port) -> Array:
        heads, width = (self._facts.decoder.cache if self._facts.decoder else {}).get(name.removeprefix(PAST), (0, 0))
        return np.zeros((len(self._rows), port.shape[1] or heads, 0, port.shape[3] or width), port.dtype)
