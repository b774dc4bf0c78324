"""Served as it would be in use, the artifact is as quick and as small as its budgets ask."""

import pytest

from exportgate.judge import speed
from exportgate.judge.proving import Prove
from exportgate.plan import asks
from exportgate.plan.claims import claim
from exportgate.verdict.roles import Role

pytestmark = pytest.mark.latency


@claim(asks.LOADS, about="both", role=Role.LATENCY)
def test_latency(prove: Prove) -> None:
    """Its load time, and its times to the first token and to each later one, or else its one latency."""
    prove(speed.latency_within_budget)


@claim(asks.MEMORY)
def test_memory(prove: Prove) -> None:
    """Its peak memory, in a process that holds only the runtime."""
    prove(speed.memory_within_budget)


@claim(asks.OTHER_SIZES)
def test_other_sizes(prove: Prove) -> None:
    """It serves other context lengths and batch sizes. Their times are recorded, and have no budget."""
    prove(speed.serves_other_sizes)


@claim(only_for=lambda cell: not cell.model.source.miniature)
def test_cache_saves_time(prove: Prove) -> None:
    """A step through the cache is much quicker than working through the whole context again."""
    prove(speed.cache_saves_time)


@claim(only_for=lambda cell: "min_speedup" in cell.budgets)
def test_speedup(prove: Prove) -> None:
    """It is faster than PyTorch by its budget, in interleaved rounds."""
    prove(speed.faster_than_pytorch)
