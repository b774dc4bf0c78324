"""An encoder's inputs at the lengths that a probe asks for: texts, recordings, images, and an image's labels."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from exportgate.pipelines.facts import Item, Samples, Tokens


def text(samples: Samples, length: int, offset: int) -> Item:
    return samples.builtin[0].with_ids(f"{length} tokens", _framed(samples, length, offset))


def medium(samples: Samples, length: int, offset: int) -> Item:
    """One of the samples. Where their size is free, it grows with the length."""
    item = samples.builtin[(length + offset) % len(samples.builtin)]
    # An image is taller than wide as often as not.
    sides = [length, 1 + (length - 1) * 29 % 53][: len(item.size)][:: 1 if (length + offset) % 2 else -1]
    return item.with_size(min(item.least + samples.step * (side - 1), samples.largest) for side in sides)


def with_texts(samples: Samples, items: Sequence[Item], lengths: Sequence[int], offset: int) -> tuple[Item, ...]:
    """Were there always as many texts as images, an export that confused the two would pass."""
    sizes = [*lengths, lengths[0]] if sum(lengths) > 2 else lengths
    texts = tuple(_framed(samples, size, offset + 7 * row) for row, size in enumerate(sizes))
    return tuple(replace(item, texts=texts) for item in items)


def _framed(samples: Samples, length: int, offset: int) -> Tokens:
    """With the tokens that open and close a text."""
    first, *middle, last = samples.passage
    ids = (first, *itertools.islice(itertools.cycle(middle), offset, offset + length), last)
    return Item("", ids).cut(length).ids
