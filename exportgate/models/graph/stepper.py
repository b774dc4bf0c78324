"""Feeds one sequence of steps to a decoder's graphs, and keeps its state between them.

Every timed decode step goes through this file, so whatever can be worked out beforehand belongs in the wiring.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from exportgate.core.arrays import Array, DeviceArray
from exportgate.core.errors import Refused
from exportgate.graphs.ports import is_cross
from exportgate.graphs.signature import Port
from exportgate.models.graph.decoder_wiring import DecoderWiring
from exportgate.models.graph.loaded_graphs import Feeds, Returned, run_session
from exportgate.models.graph.ports import GraphPorts, cache_path, state_name
from exportgate.models.graph.state import UpdateRule, cut_or_pad, first_carried_value, next_carried_value
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.probe import Tampering
from exportgate.pipelines.token_plan import PAD
from exportgate.runtimes.base import Session
from exportgate.runtimes.on_device import DeviceSession

# What an additive mask holds for a column that is masked out. It is finite in fp16, also when two are added.
_MASKED_OUT = -30000.0
# Makes the inputs that a vision-language model's decoder takes, from its ports, every token so far, and the inputs
# that the step would have if it were plain text.
Embedding = Callable[[GraphPorts, Array, Feeds], dict[str, Array]]
# What the stages that run once have made for a batch, by the names of the decoder's inputs.
Context = Mapping[str, DeviceArray]


class Stepper:
    """One batch on its way through a decoder. Making one clears any cache that the sessions keep inside.

    A graph with a fixed length gets *filler* after a step's real tokens, where a causal model does not look.
    """

    def __init__(
        self, sessions: Mapping[str, Session], wiring: DecoderWiring, facts: Facts, batch: int, context: Context
    ) -> None:
        self._sessions = sessions
        self._wiring = wiring
        self._facts = facts
        self._batch = batch
        self._encoder_inputs = {name: value for name, value in context.items() if not is_cross(name)}
        self._cross_cache = {name: value for name, value in context.items() if is_cross(name)}
        # Which row of the batch each of the graph's rows is. A fixed batch is made up with copies of the first.
        self._rows = np.arange(wiring.fixed.batch or batch)
        self._rows[batch:] = 0
        # What has been added to the position of each column so far.
        self._gaps: list[int] = []

        # The caller sets this for a vision-language model. It knows the images that are about to be fed.
        self.embedding: Embedding | None = None
        # The caller sets this if the graph may give the last position's outputs alone.
        self.last_only = False
        # How many columns the last step fed to the graph.
        self.last_fed = 0
        # What the runtime returned for the last step, by role.
        self.returned: dict[str, Returned] = {}
        self._clear()

    def _clear(self) -> None:
        """Go back to an empty cache. Cross-attention's keys and values stay."""
        # The row whose cache each row takes over at the next call. A stateful graph is told that by `beam_idx`.
        self._beams = np.arange(len(self._rows))
        # Every token so far, for each of the graph's rows.
        self._history: Array = np.zeros((len(self._rows), 0), np.int64)
        self._cache: dict[str, DeviceArray] = dict(self._cross_cache)
        # The parts of the cache that are fed back as they are, by path.
        self._carried: dict[str, Array] = {}
        for session in self._sessions.values():
            session.reset()

    @property
    def mask(self) -> Array:
        """Which of the tokens so far are not padding, as [batch, columns]."""
        return np.asarray(self._history[: self._batch] != PAD)

    def step(
        self,
        tokens: Array,
        wanted: Sequence[str] = ("logits",),
        gaps: Sequence[int] = (),
        tampering: Tampering | None = None,
    ) -> dict[str, Array]:
        """Return the `wanted` outputs for `tokens` [batch, length], in which PAD marks padding.

        `gaps` are added to their positions. Where transformers' `generate()` would recompute the cache, every token so
        far is fed again on an empty one.
        """
        past = self._history.shape[1]
        self._gaps += gaps or [0] * tokens.shape[1]
        if not self._must_recompute(past, past + tokens.shape[1]):
            return self._feed(tokens, wanted, gaps, tampering)
        sequence = np.concatenate([self._history[: self._batch], tokens], axis=1)
        self._clear()
        outputs = self._feed(sequence, wanted, self._gaps, tampering)
        # A graph that gave the last position alone has nothing to cut.
        return {name: values if values.shape[1] == 1 else values[:, past:] for name, values in outputs.items()}

    def reorder(self, order: Sequence[int]) -> None:
        """Let row i go on from all that row `order[i]` has been fed, as beam search does."""
        self._beams = np.array(order)[self._rows]
        self._history = self._history[self._beams]
        to_host = self._sessions["model"].to_host
        self._cache = {name: to_host(value)[self._beams] for name, value in self._cache.items()}
        # A count of tokens is the same for every row, and has no axis for them.
        self._carried = {path: value[self._beams] if value.ndim else value for path, value in self._carried.items()}
        self._encoder_inputs = {name: value[self._beams] for name, value in self._encoder_inputs.items()}

    def cache(self) -> dict[str, Array]:
        """Return the decoder's own state, by names such as "0.key" and "1.conv_state"."""
        session = self._sessions[self._wiring.decode[0].role]
        state = session.state() if self._wiring.stateful else self._cache
        found = {}
        for name, value in state.items():
            short_name = state_name(name)
            if short_name is None:
                continue
            held = session.to_host(value)[: self._batch]
            if name in self._wiring.slots:
                held = self._wiring.slots[name].written_columns(held, self._history.shape[1])
            found[short_name] = held
        return found

    def _must_recompute(self, past: int, total: int) -> bool:
        """Return whether a step crosses the RoPE switch. Padding counts, as in Phi3's prepare_inputs_for_generation."""
        switch = self._facts.decoder.recomputes_past if self._facts.decoder else None
        return switch is not None and 0 < past <= switch < total

    # A step is one call, or several. In each call, the decoder's graphs run in turn.

    def _feed(
        self, tokens: Array, wanted: Sequence[str], gaps: Sequence[int], tampering: Tampering | None
    ) -> dict[str, Array]:
        """Feed `tokens` after the cache. A graph with a cache and a fixed length takes as many calls as it needs."""
        length = tokens.shape[1]
        self.last_fed = length
        calls = []
        start = 0
        while start < length:
            graphs = self._wiring.decode if self._history.shape[1] else self._wiring.prompt
            fixed_length = graphs[0].length if self._wiring.limits.cache else None
            end = start + (fixed_length or length)
            calls.append(self._call(graphs, tokens[:, start:end], wanted, gaps[start:end], tampering))
            start = end
        if len(calls) == 1:
            return calls[0]
        return {name: np.concatenate([outputs[name] for outputs in calls], axis=1) for name in wanted}

    def _call(
        self,
        graphs: Sequence[GraphPorts],
        tokens: Array,
        wanted: Sequence[str],
        gaps: Sequence[int],
        tampering: Tampering | None,
    ) -> dict[str, Array]:
        """Run each of the graphs once, and return the `wanted` outputs for the real rows and tokens."""
        tokens = tokens[self._rows]
        filler = max(0, (graphs[0].length or self._wiring.shortest) - tokens.shape[1])
        if filler:
            tokens = np.pad(tokens, ((0, 0), (0, filler)), constant_values=self._facts.pad_id)
        history = np.concatenate([self._history, tokens], axis=1)

        inputs = self._text_inputs(tokens, history, gaps, filler)
        if self.embedding:
            inputs = self.embedding(graphs[0], history, inputs)
        if tampering:
            inputs = tampering.apply(inputs)

        outputs: dict[str, Array] = {}
        for ports in graphs:
            # A head in a graph of its own reads the hidden states of the graph before it.
            names = wanted if ports is graphs[-1] else [*wanted, "full_hidden"]
            outputs |= self._run_graph(ports, inputs | outputs, names, filler)
        self._history = history[:, : history.shape[1] - filler]
        self._beams = np.arange(len(self._rows))

        for name in wanted:
            self._require_shape(name, outputs.get(name), tokens)
        return {name: outputs[name][: self._batch, : outputs[name].shape[1] - filler] for name in wanted}

    def _text_inputs(self, tokens: Array, history: Array, gaps: Sequence[int], filler: int) -> dict[str, Array]:
        """Return every input beside the cache that a decoder may take for `tokens`, which end the `history`."""
        rows, total = history.shape
        past = total - tokens.shape[1]
        columns = np.arange(past, total)
        mask = (history != PAD).astype(np.int64)
        if self._wiring.writes_at_positions:
            positions = np.tile(columns, (rows, 1))
        else:
            positions = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, past:]
        if gaps:
            positions = positions + np.pad(gaps, (0, filler))
        if filler and self._wiring.limits.cache:
            mask[:, -filler:] = 0
        return {
            "input_ids": np.where(tokens == PAD, self._facts.pad_id, tokens),
            "attention_mask": mask,
            "position_ids": positions,
            "cache_position": columns,
            "write_indices": np.full(rows, past),
            "nonpad_kv_seqlen": np.full(rows, total),
            "beam_idx": self._beams,
            "use_cache_branch": np.array([past > 0]),
            **self._encoder_inputs,
        }

    def _require_shape(self, name: str, output: Array | None, tokens: Array) -> None:
        """Refuse an output that does not have a row and a position for each of the tokens that were fed."""
        if output is None:
            raise Refused(f"{name} is missing for input_ids of shape {list(tokens.shape)}")
        rows, length = tokens.shape
        if name == "token_logprobs":
            # No token follows the last, so it has none.
            length -= 1
        found = output.shape[:2]
        if found != (rows, length) and not (self.last_only and found == (rows, 1)):
            raise Refused(f"{name} has shape {list(output.shape)} for input_ids of shape {list(tokens.shape)}")

    # One graph.

    def _run_graph(self, ports: GraphPorts, inputs: Feeds, wanted: Sequence[str], filler: int) -> dict[str, Array]:
        """Run a graph on the inputs and the cache, keep its new cache, and return those `wanted` that it has."""
        fed = inputs["input_ids"].shape[1]
        feeds = {name: self._held(ours) for ours, name in ports.pasts.items()}
        for ours, (name, port) in ports.step_inputs.items():
            value = inputs[ours]
            if ours == "attention_mask":
                value = self._mask_for_port(value, ports, port, fed)
            feeds[name] = np.ascontiguousarray(value, port.dtype)

        for path, (name, port) in ports.carried_inputs.items():
            feeds[name] = self._carried[path] if path in self._carried else first_carried_value(path, port, self._facts)

        session = self._sessions[ports.role]
        returned = run_session(session, feeds)
        self.returned[ports.role] = returned
        for path, (name, _) in ports.carried_outputs.items():
            self._carried[path] = next_carried_value(path, session.to_host(returned[name]), filler)
        if self._wiring.hands_cache_over and ports is self._wiring.prompt[0]:
            self._hand_cache_over(returned)
        else:
            self._keep_cache(ports, returned, fed, filler)

        outputs = {}
        for ours in wanted:
            # A graph has one `hidden`. PyTorch has one for each layer, such as `hidden.3`.
            named = ports.outputs.get(ours) or ports.outputs.get(ours.partition(".")[0])
            if named is None:
                continue
            value = returned[named.name]
            if ours == "logits" and isinstance(session, DeviceSession) and session.serving:
                # A server reads only the last real position, so only that is copied from the device.
                value = session.position_to_host(value, -1 - filler)
            outputs[ours] = session.to_host(value)
        return outputs

    def _hand_cache_over(self, returned: Returned) -> None:
        """Put the cache that the first step returned inside the stateful graph that takes the later steps."""
        by_path = {cache_path(name): value for name, value in returned.items()}
        session = self._sessions[self._wiring.decode[0].role]
        values = {}
        for variable in session.state_names():
            path = cache_path(variable)
            if path is None or path not in by_path:
                raise Refused(f"the graph of the first step returns nothing for the next graph's state {variable}")
            values[variable] = by_path[path]
        session.set_state(values)

    def _keep_cache(self, ports: GraphPorts, returned: Returned, fed: int, filler: int) -> None:
        """Make the next call's cache of what a graph returned. It stays on its device unless it must be cut."""
        cache = self._cache
        slots = self._wiring.slots
        for ours, name in ports.presents.items():
            slot = slots.get(ours)
            if slot and (slot.capacity or (filler and slot.rule is UpdateRule.APPEND)):
                present = self._sessions[ports.role].to_host(returned[name])
                cache[ours] = slot.next_input(self._held(ours), present, self._history.shape[1], fed, filler)
            # After its first step, optimum's merged decoder returns empty tensors for cross-attention.
            elif not is_cross(ours) or ours not in cache:
                cache[ours] = returned[name]

    def _held(self, name: str) -> DeviceArray:
        """Return what the cache holds for an input, which is empty at the first step."""
        if name in self._cache:
            return self._cache[name]
        return self._wiring.slots[name].empty(len(self._rows))

    def _mask_for_port(self, mask: Array, ports: GraphPorts, port: Port, fed: int) -> Array:
        """Return a mask [batch, columns] in the form that a graph takes it, for a call of `fed` tokens."""
        # A mask with four axes is [batch, 1, queries, keys], and has to be causal too.
        is_causal = len(port.shape) == 4
        if is_causal:
            total = mask.shape[1]
            causal = np.tri(fed, total, total - fed, np.int64)
            mask = (mask[:, None] * causal)[:, None]

        # Over a cache of fixed size, it has that cache's columns, and then the new tokens' if those are appended.
        if self._wiring.capacity and (ports.pasts or self._wiring.in_place):
            appends = not self._wiring.in_place
            width = port.shape[-1] if port.shape else None
            if not width:
                width = self._wiring.capacity + fed if appends else self._wiring.capacity
            mask = cut_or_pad(mask, width, -1, keep_end=appends)

        if is_causal and port.dtype.startswith("float"):
            return np.where(mask, 0, _MASKED_OUT)
        return mask
