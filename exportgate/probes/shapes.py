"""Batch sizes, lengths, paddings and step plans that hypothesis draws ahead of the run, so that answers can be stored.

Keep every range under 100. Above that, hypothesis mixes in constants from whichever modules are imported, and the same
seed would no longer give the same cases.
"""

import itertools
from dataclasses import dataclass

import hypothesis
from hypothesis import strategies

_CASES = 28


@dataclass(frozen=True)
class Shape:
    steps: tuple[int, ...]
    # Left and right padding of each row.
    padding: tuple[tuple[int, int], ...]


@strategies.composite
def _shapes(draw: strategies.DrawFn) -> Shape:
    width, padding = draw(strategies.integers(1, 40)), []
    edges = sorted({0, *draw(strategies.sets(strategies.integers(1, width), max_size=3)), width})
    for _ in range(draw(strategies.integers(1, 5))):
        left = draw(strategies.just(0) | strategies.integers(0, width - 1))
        padding.append((left, draw(strategies.just(0) | strategies.integers(0, width - 1 - left))))
    return Shape(tuple(after - before for before, after in itertools.pairwise(edges)), tuple(padding))


def draw_shapes(seed: int) -> list[Shape]:
    drawn: list[Shape] = []

    # With CI set, hypothesis would derandomise and ignore the seed.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=5 * _CASES,
        derandomize=False,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(_shapes())
    def collect(shape: Shape) -> None:
        drawn.append(shape)

    collect()
    # Neighbouring draws are often small mutations of each other.
    distinct = list(dict.fromkeys(drawn))
    return distinct[:: max(1, len(distinct) // _CASES)][:_CASES]
