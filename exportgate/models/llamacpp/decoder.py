"""A causal model in llama.cpp. Each row of a batch is one of the engine's sequences, and padding is never fed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from exportgate.core.arrays import Array
from exportgate.llamacpp.engine import Batch, ContextOptions, EngineContext, EngineError, EngineModel
from exportgate.models.llamacpp import batches
from exportgate.runtimes.base import Session

_SMALLEST_CONTEXT = 2048
# A new context has room for this many tokens after the first step.
_ROOM_TO_GROW = 256


@dataclass
class _Row:
    """One row of the batch: the engine's number for it, and all that it has been fed."""

    sequence: int
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)


class DecoderSession(Session):
    """Takes `input_ids`, `attention_mask`, `position_ids` and `beam_idx`, and gives `logits`."""

    def __init__(self, model: EngineModel, options: ContextOptions, learned_positions: int | None) -> None:
        """`learned_positions` is the size of its table of positions, if it has one."""
        self._model = model
        self._options = options
        self._learned_positions = learned_positions
        self._context: EngineContext | None = None
        self._rows: list[_Row] = []

    def reset(self) -> None:
        """Forget the cache."""
        self._rows = []

    def run(self, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        """Feed one step on top of the cache."""
        ids, positions = feeds["input_ids"], feeds["position_ids"]
        real = feeds["attention_mask"][:, -ids.shape[1] :] > 0
        self._require_positions(positions[real])
        context = self._prepare_context(feeds["beam_idx"], int(real.sum()))

        wanted = real.copy()
        if self._options.serving:
            wanted[:, :-1] = False
        if real.any():
            sequences = np.array([row.sequence for row in self._rows])
            context.decode(batches.without_padding(ids, positions, real, sequences, wanted))
        for index, row in enumerate(self._rows):
            row.tokens += ids[index, real[index]].tolist()
            row.positions += positions[index, real[index]].tolist()

        if self._options.serving:
            last_tokens = real.sum(axis=1).cumsum() - 1
            return {"logits": np.stack([context.logits(int(index)) for index in last_tokens])[:, None]}
        logits = batches.by_position(real, wanted, context.logits, self._model.vocabulary_size)
        layers = batches.layers_by_position(context, real) if self._options.keeps_layers else {}
        return {"logits": logits, **layers}

    def settings(self) -> Mapping[str, str]:
        """Return the precision of its cache, and whether it has flash attention."""
        return batches.settings_of(self._options)

    def for_timing(self) -> Session:
        """Return a session with the engine's defaults, which computes only the logits that a server reads."""
        return self._served

    @cached_property
    def _served(self) -> "DecoderSession":
        return DecoderSession(self._model, replace(self._options, exact=False, serving=True), self._learned_positions)

    def _require_positions(self, positions: Array) -> None:
        """Refuse positions at which the engine would end the process."""
        if (positions < 0).any() or (self._learned_positions and (positions >= self._learned_positions).any()):
            raise EngineError(f"the file has no place for the positions from {positions.min()} to {positions.max()}")

    def _prepare_context(self, beams: Array, new_tokens: int) -> EngineContext:
        """Return a context with room for a step, in which row i has the cache of row `beams[i]`."""
        if not self._rows or self._context is None:
            self._rows = [_Row(sequence) for sequence in range(len(beams))]
            return self._empty_context(new_tokens + _ROOM_TO_GROW)
        if (beams != np.arange(len(beams))).any():
            self._reorder(self._context, beams.tolist())
        needed = new_tokens + sum(len(row.tokens) for row in self._rows)
        if needed <= self._context.tokens:
            return self._context

        # A context cannot grow, so a larger one is fed all the earlier tokens again.
        context = self._empty_context(needed)
        for row in self._rows:
            if row.tokens:
                is_last = np.arange(len(row.tokens)) == len(row.tokens) - 1
                sequences = np.full(len(row.tokens), row.sequence)
                context.decode(Batch(np.array(row.tokens), np.array(row.positions), sequences, is_last))
        return context

    def _empty_context(self, tokens: int) -> EngineContext:
        """Return a context with nothing in its cache, which has room for so many tokens in the session's rows."""
        size = batches.context_size(tokens, _SMALLEST_CONTEXT)
        old = self._context
        # The engine takes LongRoPE's long factors if the context is long, whatever is in it. So an answer would depend
        # on earlier probes if a larger context were kept.
        is_right_size = old is not None and (old.tokens == size or (self._options.serving and old.tokens > size))
        if old is not None and is_right_size and old.sequences >= len(self._rows):
            old.clear()
            return old
        # The old one leaves memory first.
        self._context = old = None
        self._context = EngineContext(self._model, self._options, size, len(self._rows))
        return self._context

    def _reorder(self, context: EngineContext, beams: list[int]) -> None:
        """Let each row go on from another. Where two go on from the same, one takes a sequence that has ended."""
        ended = [row.sequence for index, row in enumerate(self._rows) if index not in beams]
        reordered = []
        for index, beam in enumerate(beams):
            row = self._rows[beam]
            if beam in beams[:index]:
                copy = _Row(ended.pop(), list(row.tokens), list(row.positions))
                context.copy_sequence(row.sequence, copy.sequence)
                row = copy
            reordered.append(row)
        self._rows = reordered
