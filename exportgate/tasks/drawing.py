"""Cases that hypothesis draws ahead of the run, so that the reference's answers to them can be stored.

Keep every range in a strategy under 100. Above that, hypothesis mixes in constants from whichever modules are imported,
and the same seed would no longer give the same cases.
"""

import itertools
from typing import TypeVar

import hypothesis
from hypothesis import strategies

T = TypeVar("T")
CASES = 28


def draw_steps(draw: strategies.DrawFn, width: int) -> tuple[int, ...]:
    edges = sorted({0, *draw(strategies.sets(strategies.integers(1, width), max_size=3)), width})
    return tuple(after - before for before, after in itertools.pairwise(edges))


def draw_cases(strategy: strategies.SearchStrategy[T], seed: int) -> list[T]:
    drawn: list[T] = []

    # With CI set, hypothesis would derandomise and ignore the seed.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=5 * CASES,
        derandomize=False,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(case: T) -> None:
        drawn.append(case)

    collect()
    # Neighbouring draws are often small mutations of each other.
    distinct = list(dict.fromkeys(drawn))
    return distinct[:: max(1, len(distinct) // CASES)][:CASES]
