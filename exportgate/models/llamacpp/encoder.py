"""An embedder, a reranker or a classifier in llama.cpp."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import Refused
from exportgate.llamacpp.engine import ContextOptions, EngineContext, EngineError, EngineModel, Pooling
from exportgate.models.llamacpp import batches
from exportgate.pipelines.transforms import transformed
from exportgate.runtimes.base import Session

STATES = "last_hidden_state"
EMBEDDING = "sentence_embedding"
SCORES = "logits"
# The engine gives one kind of output for each pooling, which is fixed when a context is made.
_POOLINGS = {STATES: Pooling.NONE, EMBEDDING: Pooling.AS_IN_FILE, SCORES: Pooling.RANK}
# All of a batch's tokens are scored against each other before the mask applies, so batches are kept this small.
_USUAL_BATCH_TOKENS = 512
_ROWS_IN_A_BATCH = 32


class EncoderSession(Session):
    """Takes `input_ids` and `attention_mask`, and gives any of STATES, EMBEDDING and SCORES."""

    def __init__(self, model: EngineModel, options: ContextOptions, normalises: bool) -> None:
        """If it `normalises`, embeddings get length 1. The engine leaves that to its caller, such as llama-server."""
        self._model = model
        self._options = options
        self._normalises = normalises
        self._contexts: dict[str, EngineContext] = {}

    def run(self, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        """Return the outputs for some rows. Each is a run of its own, and so is made only when it is read."""
        return _OnDemand(partial(self._outputs, feeds["input_ids"].copy(), feeds["attention_mask"] > 0))

    def settings(self) -> Mapping[str, str]:
        """Return whether it has flash attention."""
        return batches.settings_of(self._options)

    def for_timing(self) -> Session:
        """Return a session with the engine's defaults."""
        return self._served

    @cached_property
    def _served(self) -> "EncoderSession":
        return EncoderSession(self._model, replace(self._options, exact=False, serving=True), self._normalises)

    def _outputs(self, ids: Array, real: Array, name: str) -> dict[str, Array]:
        """Return one output for all the rows, with the layers' outputs if those are kept."""
        rows_at_once = int(np.clip(_USUAL_BATCH_TOKENS // ids.shape[1], 1, _ROWS_IN_A_BATCH))
        context = self._context_for(name, ids.shape[1])
        parts = []
        for start in range(0, len(ids), rows_at_once):
            rows = slice(start, start + rows_at_once)
            parts.append(self._run_batch(context, name, ids[rows], real[rows]))
        layers = batches.layers_by_position(context, real) if self._options.keeps_layers else {}
        return {name: np.concatenate(parts), **layers}

    def _run_batch(self, context: EngineContext, name: str, ids: Array, real: Array) -> Array:
        if not real.any(axis=1).all():
            raise ValueError("a row has no token")
        sequences = np.arange(len(ids))
        context.clear()
        context.decode(batches.without_padding(ids, real.cumsum(axis=1) - 1, real, sequences, wanted=real))
        if name == STATES:
            return batches.by_position(real, real, context.state, len(context.state(0)))
        if name == SCORES:
            return np.stack([context.scores(int(sequence)) for sequence in sequences])
        embeddings = np.stack([context.pooled(int(sequence)) for sequence in sequences])
        return transformed("l2", embeddings) if self._normalises else embeddings

    def _context_for(self, name: str, length: int) -> EngineContext:
        """Return a context that gives this output, with room for a row of this length."""
        size = batches.context_size(length, _USUAL_BATCH_TOKENS)
        if name not in self._contexts or self._contexts[name].tokens < size:
            options = replace(self._options, pooling=_POOLINGS[name])
            self._contexts[name] = EngineContext(self._model, options, size, _ROWS_IN_A_BATCH)
        return self._contexts[name]


class _OnDemand(dict[str, Array]):
    """Outputs that are worked out when they are first read."""

    def __init__(self, compute: Callable[[str], Mapping[str, Array]]) -> None:
        super().__init__()
        self._compute = compute

    def __missing__(self, name: str) -> Array:
        try:
            self.update(self._compute(name))
        except (EngineError, ValueError) as error:
            raise Refused(str(error)) from error
        return self[name]
