"""Batch sizes, lengths, paddings and step plans that hypothesis draws ahead of the run, so that answers can be stored.

Keep every range under 100. Above that, hypothesis mixes in constants from whichever modules are imported, and the same
seed would no longer give the same cases.
"""

import itertools
from dataclasses import dataclass

import hypothesis
from hypothesis import strategies

_CASES = 28
_WIDEST = 40
_MOST_ROWS = 5
_MOST_CACHED_STEPS = 3


@dataclass(frozen=True)
class Shape:
    """The shape of one drawn probe."""

    # How many columns each call takes.
    steps: tuple[int, ...]
    # Left and right padding of each row.
    padding: tuple[tuple[int, int], ...]


@strategies.composite
def _shapes(draw: strategies.DrawFn) -> Shape:
    width = draw(strategies.integers(1, _WIDEST))
    cuts = draw(strategies.sets(strategies.integers(1, width), max_size=_MOST_CACHED_STEPS))
    steps = tuple(after - before for before, after in itertools.pairwise(sorted({0, *cuts, width})))
    padding = []
    for _ in range(draw(strategies.integers(1, _MOST_ROWS))):
        left = draw(strategies.just(0) | strategies.integers(0, width - 1))
        right = draw(strategies.just(0) | strategies.integers(0, width - 1 - left))
        padding.append((left, right))
    return Shape(steps, tuple(padding))


def draw_shapes(seed: int) -> list[Shape]:
    """Return distinct shapes, which are the same whenever the seed is."""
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
    # Neighbouring draws are often small mutations of each other, so the cases are spread over five times as many.
    distinct = list(dict.fromkeys(drawn))
    stride = max(1, len(distinct) // _CASES)
    return distinct[::stride][:_CASES]
