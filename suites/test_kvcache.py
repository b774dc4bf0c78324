"""Fed its own cache, the artifact gives the original's logits at every step."""

import pytest

from exportgate.checks.claims import claim
from exportgate.checks.judge import Judge
from exportgate.probes.groups import Probes

pytestmark = pytest.mark.kvcache


@claim(against_reference="decode")
def test_one_token_per_step(probes: Probes, judge: Judge) -> None:
    """After a prompt, token by token."""
    judge.assert_matches_reference(probes.decode)


@claim(against_reference="chunks")
def test_several_tokens_per_step(probes: Probes, judge: Judge) -> None:
    """Several tokens at a time, as chunked prompts and speculative decoding feed it."""
    judge.assert_matches_reference(probes.chunks)


@claim(against_reference="empty")
def test_from_empty_cache(probes: Probes, judge: Judge) -> None:
    """Token by token from the very first."""
    judge.assert_matches_reference(probes.empty)


@claim(against_reference="windows")
def test_across_windows(probes: Probes, judge: Judge) -> None:
    """Across each window and RoPE switch in the config, and at the longest length."""
    judge.assert_matches_reference(probes.windows)


@claim(against_reference="padded_decode", fed="idle")
def test_padded_decoding(probes: Probes, judge: Judge) -> None:
    """After a padded prompt, whose masked positions are now in the cache, and never in recurrent state."""
    judge.assert_matches_reference(probes.padded_decode)
    judge.assert_padding_leaves_state(probes.idle)


@claim(against_reference="reordered")
def test_reordered_rows(probes: Probes, judge: Judge) -> None:
    """After rows swap and share their caches, as in beam search."""
    judge.assert_matches_reference(probes.reordered)


@claim(against_itself="stepwise", fed="growing")
def test_cached_matches_uncached(probes: Probes, judge: Judge) -> None:
    """Against itself in one step, which is a tight check even where its weights are rounded."""
    judge.assert_matches_itself(probes.stepwise)
    judge.assert_cache_keeps_its_past(probes.growing)
