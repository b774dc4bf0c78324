"""Batch sizes, lengths, paddings and step plans, for hypothesis to draw."""

from dataclasses import dataclass

from hypothesis import strategies

from exportgate.tasks.drawing import draw_cases, draw_steps


@dataclass(frozen=True)
class Shape:
    steps: tuple[int, ...]
    # Left and right padding of each row.
    padding: tuple[tuple[int, int], ...]


@strategies.composite
def _shapes(draw: strategies.DrawFn) -> Shape:
    width = draw(strategies.integers(1, 72))
    steps = draw_steps(draw, width)
    padding = []
    for _ in range(draw(strategies.integers(1, 5))):
        left = draw(strategies.just(0) | strategies.integers(0, width - 1))
        padding.append((left, draw(strategies.just(0) | strategies.integers(0, width - 1 - left))))
    return Shape(steps, tuple(padding))


def draw_shapes(seed: int) -> list[Shape]:
    return draw_cases(_shapes(), seed)
