"""A GGUF file in llama.cpp's engine: the loaded model with its tokenizer, and the contexts that run it."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.llamacpp.library import last_error, library

# llama.cpp's own default for how many tokens go through the layers together.
_TOKENS_AT_ONCE = 512
# A token's text is shorter than this.
_LONGEST_TOKEN_BYTES = 1024
# Room for the special tokens that a tokenizer adds, and for characters that it spells out when it normalises them.
_TOKENS_PER_BYTE = 4
_ADDED_TOKENS = 16
# ggml's threads spin while they wait for each other, so on a busy machine two take twenty times as long as one over a
# small batch. A batch is small if its tokens times the model's parameters are fewer than this.
_LEAST_WORK_FOR_THREADS = 2_000_000_000


class Pooling(IntEnum):
    """How the engine makes one output of a sequence's states. These are llama.cpp's own numbers."""

    AS_IN_FILE = -1
    NONE = 0
    MEAN = 1
    CLS = 2
    LAST = 3
    # The scores of a reranker's or a classifier's head.
    RANK = 4


class EngineError(GateError):
    """llama.cpp refuses a file or an input."""


class EngineModel:
    """A loaded file."""

    def __init__(self, file: Path, only_vocabulary: bool = False) -> None:
        llama = library()
        self.handle = llama.bridge_load_model(os.fsencode(file), only_vocabulary)
        if not self.handle:
            raise EngineError(f"llama.cpp cannot load it: {last_error()}")
        weakref.finalize(self, llama.llama_model_free, self.handle).atexit = False
        self._vocabulary = llama.llama_model_get_vocab(self.handle)
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(self._vocabulary)
        self.parameters: int = llama.llama_model_n_params(self.handle)

    def end_tokens(self) -> list[int]:
        """Return the ids at which the engine ends a reply."""
        is_end = library().llama_vocab_is_eog
        return [token for token in range(self.vocabulary_size) if is_end(self._vocabulary, token)]

    def tokenize(self, text: str) -> list[int]:
        """Return a text's ids as llama-server makes them: with any BOS, and with special tokens recognised in it."""
        encoded = text.encode()
        tokens = np.empty(_TOKENS_PER_BYTE * len(encoded) + _ADDED_TOKENS, np.int32)
        count = library().bridge_tokenize(self._vocabulary, encoded, len(encoded), tokens.ctypes.data, len(tokens))
        if count < 0:
            raise EngineError(f"llama.cpp cannot tokenize it: {last_error()}")
        return list(tokens[:count].tolist())

    def detokenize(self, ids: Sequence[int]) -> str:
        """Return the text of some ids, without the special tokens."""
        tokens = np.array(ids, np.int32)
        text = ctypes.create_string_buffer(_LONGEST_TOKEN_BYTES * (len(ids) + 1))
        length = library().bridge_detokenize(self._vocabulary, tokens.ctypes.data, len(tokens), text, len(text))
        if length < 0:
            raise EngineError(f"llama.cpp cannot detokenize it: {last_error()}")
        return text.raw[:length].decode(errors="replace")


@dataclass(frozen=True)
class ContextOptions:
    """How a context computes."""

    threads: int
    # Whether it has an F32 cache and no flash attention. By default the engine has an F16 cache, and flash attention.
    exact: bool
    # With a pooling, it gives embeddings in place of logits.
    pooling: Pooling | None = None
    keeps_layers: bool = False
    # Whether it is timed. It then always uses all its threads, as a server does.
    serving: bool = False


@dataclass(frozen=True)
class Batch:
    """Tokens of one or more sequences, with no padding. Each array has an entry for each token."""

    tokens: Array
    positions: Array
    sequences: Array
    wants_output: Array


class EngineContext:
    """One cache, which all its sequences share, with the buffers that computing takes."""

    def __init__(self, model: EngineModel, options: ContextOptions, tokens: int, sequences: int) -> None:
        llama = library()
        self._model = model
        self._options = options
        # How many tokens it has room for, in how many sequences.
        self.tokens = tokens
        self.sequences = sequences
        embeds = options.pooling is not None
        # An encoder must see the whole of a text at once.
        at_once = tokens if embeds else _TOKENS_AT_ONCE
        pooling = Pooling.AS_IN_FILE if options.pooling is None else options.pooling
        self._handle = llama.bridge_new_context(
            model.handle,
            tokens,
            sequences,
            at_once,
            options.threads,
            options.exact,
            embeds,
            pooling,
            options.keeps_layers,
        )
        if not self._handle:
            raise EngineError(f"llama.cpp cannot make a context of {tokens:,} tokens: {last_error()}")
        weakref.finalize(self, llama.llama_free, self._handle).atexit = False
        self._cache = llama.llama_get_memory(self._handle)

    def clear(self) -> None:
        """Forget every sequence."""
        library().llama_memory_clear(self._cache, False)

    def copy_sequence(self, source: int, destination: int) -> None:
        """Replace all that one sequence has in the cache by what another has."""
        library().llama_memory_seq_rm(self._cache, destination, -1, -1)
        library().llama_memory_seq_cp(self._cache, source, destination, -1, -1)

    def decode(self, batch: Batch) -> None:
        """Run a batch on top of the cache."""
        is_small = len(batch.tokens) * self._model.parameters < _LEAST_WORK_FOR_THREADS
        threads = 1 if is_small and not self._options.serving else self._options.threads
        library().llama_set_n_threads(self._handle, threads, threads)
        arrays = [np.ascontiguousarray(array, np.int32) for array in (batch.tokens, batch.positions, batch.sequences)]
        arrays.append(np.ascontiguousarray(batch.wants_output, np.int8))
        if library().bridge_decode(self._handle, len(batch.tokens), *(array.ctypes.data for array in arrays)):
            raise EngineError(f"llama.cpp refuses the batch: {last_error()}")

    # What the latest batch gave. Each result is a view of the engine's memory, which the next batch overwrites.

    def logits(self, index: int) -> Array:
        """Return the logits after one token of the batch."""
        return _view(library().llama_get_logits_ith(self._handle, index), self._model.vocabulary_size)

    def state(self, index: int) -> Array:
        """Return the last hidden state of one token of the batch."""
        width = library().llama_model_n_embd_out(self._model.handle)
        return _view(library().llama_get_embeddings_ith(self._handle, index), width)

    def pooled(self, sequence: int) -> Array:
        """Return a sequence's embedding."""
        width = library().llama_model_n_embd_out(self._model.handle)
        return _view(library().llama_get_embeddings_seq(self._handle, sequence), width)

    def scores(self, sequence: int) -> Array:
        """Return a sequence's scores, under `Pooling.RANK`."""
        width = library().llama_model_n_cls_out(self._model.handle)
        return _view(library().llama_get_embeddings_seq(self._handle, sequence), width)

    def layer_outputs(self) -> dict[int, Array]:
        """Return the output of each layer that was kept, by its number, with all the tokens' values in a row."""
        outputs = {}
        for layer in range(library().llama_model_n_layer(self._model.handle)):
            values = ctypes.POINTER(ctypes.c_float)()
            count = library().bridge_layer_output(layer, ctypes.byref(values))
            if count:
                outputs[layer] = _view(values, count)
        return outputs


def _view(values: "ctypes._Pointer[ctypes.c_float]", count: int) -> Array:
    if not values:
        raise EngineError(f"llama.cpp gives no such output: {last_error()}")
    return np.ctypeslib.as_array(values, (count,))
