"""Batch sizes, source and target lengths, paddings and step plans, for hypothesis to draw."""

from dataclasses import dataclass

from hypothesis import strategies

from exportgate.tasks.drawing import draw_cases, draw_steps


@dataclass(frozen=True)
class Shape:
    # For each row: the length of a text, or which sample it is.
    sources: tuple[int, ...]
    extra: int
    left: bool
    steps: tuple[int, ...]
    # How much shorter than the steps each row's target is.
    short: tuple[int, ...]


@strategies.composite
def _shapes(draw: strategies.DrawFn, text: bool, decoder: bool) -> Shape:
    sources = draw(strategies.lists(strategies.integers(1, 72 if text else 32), min_size=1, max_size=5 if text else 3))
    extra, left = (
        (draw(strategies.just(0) | strategies.integers(0, 9)), draw(strategies.booleans())) if text else (0, False)
    )
    if not decoder:
        return Shape(tuple(sources), extra, left, (), ())
    width = draw(strategies.integers(1, 40))
    short = [0, *(draw(strategies.just(0) | strategies.integers(0, width - 1)) for _ in sources[1:])]
    return Shape(tuple(sources), extra, left, draw_steps(draw, width), tuple(short))


def draw_shapes(seed: int, text: bool, decoder: bool) -> list[Shape]:
    return draw_cases(_shapes(text, decoder), seed)
