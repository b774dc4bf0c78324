"""The export patch for Qwen4's embedding of n-grams.

Its hash takes integers of 63 bits. OpenVINO has 32, and does some of its sums in floats, so the hash is worked out
here in small pieces.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from exportgate.core.errors import GateError
from exportgate.graphs.ports import CONV, slot
from exportgate.make.patches.model_parts import find_modules
from exportgate.make.patches.tracing_cache import active_cache

# A large number is held as two "digits", and is `high` * _BASE + `low`. Either may be larger than the base.
_BASE = 2**12
# Up to this size of table no sum of digits passes 2 ** 24, so that fp32 holds it exactly.
_LARGEST_TABLE = 2**25
_HASH_BYTES = 8
# Which of the layer's convolution states holds the last token ids.
_HISTORY_STATE = 2


def patch(model: torch.nn.Module) -> None:
    """Replace the `forward` of the model's n-gram embeddings."""
    for embedding in find_modules(model, "Qwen4ExpTextNGramEmbedding", "Qwen4MoeTextNGramEmbedding"):
        table_sizes = embedding.ngram_heads_vocab_sizes.tolist()
        embedding.hash = NgramHash(embedding.unigram_vocab_size, embedding.layer_multipliers, table_sizes)
        embedding.forward = partial(_embed_ngrams, embedding)


def _embed_ngrams(embedding: Any, ids: Tensor, *_: Any, **__: Any) -> Tensor:
    """Return, for each token, the embeddings of the n-grams that end at it.

    The end token takes the place of whatever came before an end token, or before the start.
    """
    end_id = embedding.eos_token_id
    context = embedding.context_len
    history = _with_history(ids, slot(embedding.layer_idx, CONV, _HISTORY_STATE), context, end_id)
    # shifted[back] has, for each token, the one that came `back` places before it.
    shifted = []
    for back in range(context + 1):
        columns = torch.arange(ids.shape[1]) + context - back
        shifted.append(history.index_select(1, columns))
    for back in range(2, context + 1):
        shifted[back] = torch.where(shifted[back - 1] == end_id, end_id, shifted[back])
    rows = embedding.hash(shifted) + embedding.ngram_heads_offsets
    vectors: Tensor = embedding.ngram_embedding(rows)
    return vectors.flatten(2)


def _with_history(ids: Tensor, state_name: str, context: int, end_id: int) -> Tensor:
    """Return `ids` [batch, length] after the `context` ids that came before them."""
    # The state starts as zeros, which must mean end tokens. It is int32, since OpenVINO cannot keep state in 64 bits.
    relative_ids = (ids[:, None] - end_id).int()
    window = active_cache().slide_window(state_name, relative_ids, context)
    return window[:, 0].long() + end_id


class NgramHash(torch.nn.Module):
    """Qwen4's hash: each token times its multiplier, joined by exclusive or, modulo the size of each head's table."""

    def __init__(self, vocabulary: int, multipliers: Tensor, sizes: list[int]) -> None:
        super().__init__()
        if max(sizes) > _LARGEST_TABLE:
            raise GateError(f"A table of {max(sizes):,} n-grams cannot be exported. The most is {_LARGEST_TABLE:,}.")
        # [multipliers, vocabulary, bytes]: each product of a token and a multiplier, byte by byte.
        products = multipliers[:, None] * torch.arange(vocabulary)
        product_bytes = (products[..., None] >> torch.arange(0, 8 * _HASH_BYTES, 8)) & 0xFF
        self.products = torch.nn.Buffer(product_bytes.int(), persistent=False)
        # [digits, heads, bytes]: what a 1 in each byte is worth, modulo the head's size.
        worths = torch.tensor([[pow(256, byte, size) for byte in range(_HASH_BYTES)] for size in sizes])
        self.worths = torch.nn.Buffer(torch.stack([worths // _BASE, worths % _BASE]).int(), persistent=False)
        # [digits, heads]: the size of each head's table.
        size_digits = torch.tensor([divmod(size, _BASE) for size in sizes]).T
        self.sizes = torch.nn.Buffer(size_digits.int(), persistent=False)

    def forward(self, tokens: list[Tensor]) -> Tensor:
        """Return a row of each head's table, from the tokens [batch, length] and then each shift of them."""
        heads_per_ngram = self.sizes.shape[1] // (len(tokens) - 1)
        hash_bytes = self.products[0][tokens[0]]
        by_head = []
        for back in range(1, len(tokens)):
            hash_bytes = hash_bytes ^ self.products[back][tokens[back]]
            by_head += [hash_bytes] * heads_per_ngram
        high_worths, low_worths = self.worths
        high = (torch.stack(by_head, 2) * high_worths).sum(3).int()
        low = (torch.stack(by_head, 2) * low_worths).sum(3).int()
        return self._remainder(high, low)

    def _remainder(self, high: Tensor, low: Tensor) -> Tensor:
        """Return a number of two digits modulo each head's size."""
        quotient = (_as_float(high, low) / _as_float(*self.sizes)).round().int()
        high = high - quotient * self.sizes[0]
        low = low - quotient * self.sizes[1]
        # The quotient was rounded to the nearest, so it may be one too large.
        is_negative = (_as_float(high, low) < 0).int()
        high_part = (high + is_negative * self.sizes[0]).long() * _BASE
        low_part = (low + is_negative * self.sizes[1]).long()
        return high_part + low_part


def _as_float(high: Tensor, low: Tensor) -> Tensor:
    """Return a number of two digits as a float, which may be rounded but has the right sign."""
    return high.float() * _BASE + low.float()
