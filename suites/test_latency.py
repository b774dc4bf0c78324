"""Served as it would be in use, the artifact is as quick and as small as its budgets ask."""

import pytest

from exportgate.checks.claims import claim
from exportgate.checks.judge import Judge
from exportgate.checks.timer import Timer

pytestmark = pytest.mark.latency


def test_latency(timer: Timer, judge: Judge) -> None:
    """Its load time, and its times to the first token and to each later one, or else its one latency."""
    judge.assert_within(*timer.latency_measures())


def test_memory(timer: Timer, judge: Judge) -> None:
    """Its peak memory, in a process that holds only the runtime."""
    judge.assert_within(*timer.memory_measures())


def test_other_sizes(timer: Timer) -> None:
    """It serves other context lengths and batch sizes. Their times are recorded, and have no budget."""
    timer.record_other_sizes()


@claim(only_for=lambda cell: not cell.model.source.miniature)
def test_cache_saves_time(timer: Timer, judge: Judge) -> None:
    """A step through the cache is much quicker than working through the whole context again."""
    judge.assert_within(timer.cache_measure())


@claim(only_for=lambda cell: "min_speedup" in cell.budgets)
def test_speedup(timer: Timer, judge: Judge) -> None:
    """It is faster than PyTorch by its budget, the two timed in turns."""
    judge.assert_within(timer.speedup_measure())
