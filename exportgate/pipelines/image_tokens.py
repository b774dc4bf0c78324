"""Images among a decoder's tokens.

An image has one token of its own, below PAD, which stands at each place that the model keeps for its features. So
whatever cuts, pads or reorders rows of tokens does the same to their images.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.digests import value_digest
from exportgate.pipelines.facts import PromptImage, VisionFacts
from exportgate.pipelines.items import ImageItem
from exportgate.pipelines.token_plan import PAD, TokenPlan


def token_of(item: ImageItem) -> int:
    """Made from its content, so that stored answers are never taken for another image's."""
    return PAD - 1 - int(value_digest([item.digest, item.seed, item.size])[:12], 16)


def with_whole_images(plan: TokenPlan, facts: VisionFacts | None) -> TokenPlan:
    """A model takes an image only whole and in one step. What is left of any other becomes plain text."""
    if facts is None or not plan.images:
        return plan
    edges = list(itertools.pairwise(itertools.accumulate(plan.steps, initial=0)))

    def mended(row: tuple[int, ...]) -> Iterator[int]:
        for part in (row[start:stop] for start, stop in edges):
            broken = {token for token, n in Counter(part).items() if token < PAD and n % facts.image(token).count}
            yield from (facts.filler if token in broken else token for token in part)

    return replace(plan, rows=tuple(tuple(mended(row)) for row in plan.rows))


def placed(row: Array, facts: VisionFacts) -> Iterator[tuple[PromptImage, Array]]:
    """The images in a row of tokens, in order, each with its columns."""
    columns = np.flatnonzero(row < PAD)
    while len(columns):
        image = facts.image(int(row[columns[0]]))
        yield image, columns[: image.count]
        columns = columns[image.count :]


def grid_offsets(tokens: Array, facts: VisionFacts) -> Array:
    """What multimodal RoPE adds to each token's position in time, height and width: [3, batch, length].

    An image's tokens lie on its grid, and the text after it goes on from the grid's longer side.
    """
    offsets = np.zeros((3, *tokens.shape), np.int64)
    for index, row in enumerate(tokens):
        for image, columns in placed(row, facts):
            count, (height, width) = np.arange(image.count), image.grid
            offsets[:, index, columns] += np.stack([0 * count, count // width, count % width]) - count
            offsets[:, index, columns[-1] + 1 :] += max(height, width) - image.count
    return offsets


def with_features(embeds: Array, tokens: Array, features: Mapping[int, Array], facts: VisionFacts) -> Array:
    """A copy of `embeds` [batch, length, width], with each image's features in its places."""
    merged = embeds.copy()
    for index, row in enumerate(tokens):
        for image, columns in placed(row, facts):
            merged[index, columns] = features[image.token]
    return merged
