"""The source's logits at each step of a reply that is forced on it.

A server's long prompts differ only in their last sentence, so the cache of their common start is kept between them.
"""

import copy
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.precision import EXACT
from exportgate.models.graph.model import GraphModel
from exportgate.models.pytorch.mistakes import making
from exportgate.models.pytorch.shared_passes import can_share_passes
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import LONGEST_STEP, Row

# A common start ends this many tokens or more before its prompt does, at a multiple of that number.
_OWN_TOKENS = 64


class ForcedLogits:
    """Feeds one loaded reference the probes that `Prompt.followed_by` makes."""

    def __init__(self, model: Any, loop: GraphModel) -> None:
        """`loop` is the PyTorch `model` as a GraphModel."""
        self._model = model
        self._loop = loop
        # The cache after the latest common start, for each mistake that the model was made to make.
        self._starts: dict[str, tuple[Row, Any]] = {}

    def __call__(self, probe: Probe) -> Array:
        """Return the logits [step, vocabulary] from which each of the probe's last `keep` tokens would be chosen."""
        plan, facts = probe.plan, self._loop.facts
        assert plan
        assert facts.decoder
        fed = plan.rows[0][:-1]
        common = (plan.width - plan.keep - _OWN_TOKENS) // _OWN_TOKENS * _OWN_TOKENS
        keeps_plain_cache = facts.decoder.incremental and not facts.decoder.replaces_state
        with making(self._model, probe.mistake):
            if common > 0 and keeps_plain_cache and can_share_passes(facts, probe, EXACT):
                logits, _ = self._step(fed[common:], common, self._cache_after(fed[:common], probe.mistake), plan.keep)
                return logits
            last = [piece[-plan.keep :].copy() for piece in self._loop.logits_in_pieces(fed)]
        return np.concatenate(last)[-plan.keep :]

    def _cache_after(self, start: Row, mistake: str) -> Any:
        """Return a copy of the cache after some tokens."""
        if mistake not in self._starts or self._starts[mistake][0] != start:
            cache = None
            for past in range(0, len(start), LONGEST_STEP):
                _, cache = self._step(start[past : past + LONGEST_STEP], past, cache, keep=1)
            self._starts[mistake] = start, cache
        return copy.deepcopy(self._starts[mistake][1])

    def _step(self, tokens: Row, past: int, cache: Any, keep: int) -> tuple[Array, Any]:
        """Feed some tokens after a cache of `past` others. Return the last `keep` logits, and the cache."""
        import torch

        from exportgate.pipelines.calling import decode

        feeds = {
            "input_ids": torch.tensor([tokens]),
            "attention_mask": torch.ones(1, past + len(tokens), dtype=torch.long),
            "position_ids": torch.arange(past, past + len(tokens))[None],
            "logits_to_keep": torch.arange(len(tokens) - keep, len(tokens)),
        }
        with torch.no_grad():
            output = decode(self._model, feeds, cache, use_cache=True)
        return output.logits[0, -keep:].numpy(force=True), output.cache
