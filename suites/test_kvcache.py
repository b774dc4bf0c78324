"""Fed its own cache, the artifact gives the original's logits at every step."""

import pytest

from exportgate.judge.cache_state import cache_keeps_its_past, padding_leaves_state
from exportgate.judge.matching import matches_itself, matches_reference
from exportgate.judge.proving import Prove
from exportgate.plan import asks
from exportgate.plan.claims import claim
from exportgate.probes.groups import Probes

pytestmark = pytest.mark.kvcache


@claim(asks.against_reference("decode"))
def test_one_token_per_step(probes: Probes, prove: Prove) -> None:
    """After a prompt, token by token."""
    prove(matches_reference, probes.decode)


@claim(asks.against_reference("chunks"))
def test_several_tokens_per_step(probes: Probes, prove: Prove) -> None:
    """Several tokens at a time, as chunked prompts and speculative decoding feed it."""
    prove(matches_reference, probes.chunks)


@claim(asks.against_reference("empty"))
def test_from_empty_cache(probes: Probes, prove: Prove) -> None:
    """Token by token from the very first."""
    prove(matches_reference, probes.empty)


@claim(asks.against_reference("windows"))
def test_across_windows(probes: Probes, prove: Prove) -> None:
    """Across each window and RoPE switch in the config, and at the longest length."""
    prove(matches_reference, probes.windows)


@claim(asks.against_reference("padded_decode"), asks.cache_contents("idle"))
def test_padded_decoding(probes: Probes, prove: Prove) -> None:
    """After a padded prompt, whose masked positions are now in the cache, and never in recurrent state."""
    prove(matches_reference, probes.padded_decode)
    prove(padding_leaves_state, probes.idle)


@claim(asks.against_reference("reordered"))
def test_reordered_rows(probes: Probes, prove: Prove) -> None:
    """After rows swap and share their caches, as in beam search."""
    prove(matches_reference, probes.reordered)


@claim(asks.against_itself("stepwise"), asks.cache_contents("growing"))
def test_cached_matches_uncached(probes: Probes, prove: Prove) -> None:
    """Against itself in one step, which is a tight check even where its weights are rounded."""
    prove(matches_itself, probes.stepwise)
    prove(cache_keeps_its_past, probes.growing)
