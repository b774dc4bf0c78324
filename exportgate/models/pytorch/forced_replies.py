"""Scores somebody else's reply by making the source's `generate()` take its tokens. This runs in a worker.

That way each token is judged, even after a near-tie has led the reply away from the source's own.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any
from unittest import mock

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.token_choice import TokenChoice
from exportgate.models.base import Query
from exportgate.models.pytorch.reference import ReferenceModel

# Stands for half a character, or for an id that the tokenizer lacks.
ILLEGIBLE = "\ufffd"


@dataclass(frozen=True)
class ForcedReply:
    """Somebody else's reply, with how the source scores each of its tokens."""

    # What the decoder started from.
    opening: tuple[int, ...]
    # The reply's tokens, up to the source's first end token.
    choices: tuple[TokenChoice, ...]
    # Whether the reply is short and shows no end token. The last choice is then the source's likeliest end token.
    ended_unseen: bool
    # Whether the reply has tokens after the source's end token.
    overran: bool
    # The source's decoding of the reply's tokens.
    text: str


class _Enough(Exception):
    """Ends `generate()` early."""


def force_reply(
    reference: ReferenceModel, query: Query, text: str, ids: Sequence[int] | None, limit: int
) -> ForcedReply:
    """Return how the source scores each token of a reply, which has a `text` and may show its `ids`."""
    tokens = _tokens_of(reference, query, text, limit) if ids is None else ids
    stop_ids = reference.stop_ids()
    choices: list[TokenChoice] = []
    opening: list[int] = []

    def force_next_token(so_far: Any, scores: Any) -> Any:
        if not choices:
            opening.extend(so_far[0].tolist())
        row = scores[0].numpy()
        if len(choices) < len(tokens):
            token = tokens[len(choices)]
        else:
            token = max(stop_ids, key=lambda stop_id: row[stop_id], default=-1)
        choices.append(TokenChoice.among(row, token))
        if token in stop_ids or len(choices) == limit or not 0 <= token < len(row):
            raise _Enough
        # Only the forced token is left to choose.
        return scores.new_full(scores.shape, -np.inf).index_fill(1, so_far.new_tensor([token]), 0)

    with suppress(_Enough):
        reference.generated([query], limit, force_next_token)
    return ForcedReply(
        opening=tuple(opening),
        choices=tuple(choices),
        ended_unseen=len(choices) > len(tokens),
        overran=len(choices) < len(tokens),
        text=_decode(reference.tokenizer, tokens),
    )


def rescore_reply(
    reference: ReferenceModel, query: Query, reply: ForcedReply, limit: int, logits: Array
) -> list[TokenChoice]:
    """Return the reply's choices by a graph's `logits`, one row for each, after the source's generation settings."""
    import torch

    apply_settings = _logits_processor(reference, query, limit)
    sequence = torch.tensor([[*reply.opening, *(choice.token for choice in reply.choices)]])
    choices = []
    for step, (choice, row) in enumerate(zip(reply.choices, torch.tensor(logits), strict=True)):
        scores = apply_settings(sequence[:, : len(reply.opening) + step], row[None])
        choices.append(TokenChoice.among(scores[0].numpy(), choice.token))
    return choices


def _logits_processor(reference: ReferenceModel, query: Query, limit: int) -> Any:
    """Return the rules that `generate()` sets up for a query. transformers has no public call for them."""
    made = []
    make = reference.model._get_logits_processor

    def keep_and_stop(*arguments: Any, **named: Any) -> None:
        made.append(make(*arguments, **named))
        raise _Enough

    with mock.patch.object(reference.model, "_get_logits_processor", keep_and_stop), suppress(_Enough):
        reference.generated([query], limit, lambda so_far, scores: scores)
    return made[0]


def _tokens_of(reference: ReferenceModel, query: Query, text: str, limit: int) -> Sequence[int]:
    """Return the tokens of a reply that shows only its text.

    One text can be tokenized in several ways, so the source's own tokens are taken if its reply has the same text.
    """
    own = reference.generate([query], limit)[0]
    if own.text.strip() == text.strip():
        return own.ids or ()
    ids: list[int] = reference.tokenizer(text, add_special_tokens=False)["input_ids"]
    return ids[:limit]


def _decode(tokenizer: Any, tokens: Sequence[int]) -> str:
    """Return the text of the tokens. It ends in ILLEGIBLE at the first id that the tokenizer lacks."""
    known = list(takewhile(lambda token: 0 <= token < len(tokenizer), tokens))
    text: str = tokenizer.decode(known, skip_special_tokens=True)
    return text if len(known) == len(tokens) else text + ILLEGIBLE
