"""Qwen4's embedding of n-grams, whose hash takes 63 bits. OpenVINO has 32, and does some of its sums in floats."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from exportgate.core.errors import GateError
from exportgate.graphs.ports import CONV, slot
from exportgate.make.patches.carried import current
from exportgate.make.patches.replacing import numbered

# A remainder is worked out in two digits of this base. Up to the largest table, no sum of digits passes 2 ** 24.
_BASE, _LARGEST_TABLE = 2**12, 2**25


def patch(model: torch.nn.Module) -> None:
    for _, part in numbered(model, "Qwen4ExpTextNGramEmbedding", "Qwen4MoeTextNGramEmbedding"):
        sizes = part.ngram_heads_vocab_sizes.tolist()
        part.hash = NgramHash(part.unigram_vocab_size, part.layer_multipliers, sizes)
        part.forward = partial(_embed, part)


def _embed(part: Any, ids: Tensor, *_: Any, **__: Any) -> Tensor:
    """An end token stands for whatever came before it, or before the start. So the state is relative to that."""
    end, size = part.eos_token_id, part.context_len
    # OpenVINO cannot keep state in 64 bits.
    history = current().window(slot(part.layer_idx, CONV, 2), (ids[:, None] - end).int(), size)[:, 0].long() + end
    earlier = [history.index_select(1, torch.arange(ids.shape[1]) + size - back) for back in range(size + 1)]
    for back in range(2, size + 1):
        earlier[back] = torch.where(earlier[back - 1] == end, end, earlier[back])
    vectors: Tensor = part.ngram_embedding(part.hash(earlier) + part.ngram_heads_offsets)
    return vectors.flatten(2)


class NgramHash(torch.nn.Module):
    """Each token times its multiplier, joined by exclusive or, modulo each head's size. It goes byte by byte."""

    def __init__(self, vocabulary: int, multipliers: Tensor, sizes: list[int]) -> None:
        super().__init__()
        if max(sizes) > _LARGEST_TABLE:
            raise GateError(f"A table of {max(sizes):,} n-grams cannot be exported. The most is {_LARGEST_TABLE:,}.")
        products = multipliers[:, None] * torch.arange(vocabulary)
        self.products = torch.nn.Buffer((products[..., None] >> torch.arange(0, 64, 8) & 255).int(), persistent=False)
        worths = torch.tensor([[pow(256, byte, size) for byte in range(8)] for size in sizes])
        self.worths = torch.nn.Buffer(torch.stack([worths // _BASE, worths % _BASE]).int(), persistent=False)
        self.sizes = torch.nn.Buffer(torch.tensor([divmod(size, _BASE) for size in sizes]).T.int(), persistent=False)

    def forward(self, tokens: list[Tensor]) -> Tensor:
        """From each token [batch, length], and then those before it, to a row for each head."""
        mixed, ngrams = self.products[0][tokens[0]], []
        for back, ids in enumerate(tokens[1:], 1):
            mixed = mixed ^ self.products[back][ids]
            ngrams += [mixed] * (self.sizes.shape[1] // len(tokens[1:]))
        high, low = ((torch.stack(ngrams, 2) * worth).sum(3).int() for worth in self.worths)

        def roughly(high: Tensor, low: Tensor) -> Tensor:
            """It has the right sign."""
            return high.float() * _BASE + low.float()

        times = (roughly(high, low) / roughly(*self.sizes)).round().int()
        high, low = high - times * self.sizes[0], low - times * self.sizes[1]
        short = (roughly(high, low) < 0).int()
        rows: Tensor = (high + short * self.sizes[0]).long() * _BASE + (low + short * self.sizes[1]).long()
        return rows
