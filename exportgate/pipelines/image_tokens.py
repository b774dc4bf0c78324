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
from exportgate.pipelines.token_plan import PAD, Row, TokenPlan, is_image


def token_of(item: ImageItem) -> int:
    """Return an image's token. It is made from the content, so stored answers are never taken for another image's."""
    return PAD - 1 - int(value_digest([item.digest, item.seed, item.size])[:12], 16)


def with_whole_images(plan: TokenPlan, facts: VisionFacts | None) -> TokenPlan:
    """Return the plan with plain text for what is left of any image that is cut, or split between steps."""
    if facts is None or not plan.images:
        return plan
    step_edges = list(itertools.accumulate(plan.steps, initial=0))
    rows = []
    for row in plan.rows:
        mended: list[int] = []
        for start, stop in itertools.pairwise(step_edges):
            mended += _without_partial_images(row[start:stop], facts)
        rows.append(tuple(mended))
    return replace(plan, rows=tuple(rows))


def _without_partial_images(step: Row, facts: VisionFacts) -> list[int]:
    places = Counter(token for token in step if is_image(token))
    partial = {token for token, count in places.items() if count % facts.image(token).count}
    return [facts.filler if token in partial else token for token in step]


def placed(row: Array, facts: VisionFacts) -> Iterator[tuple[PromptImage, Array]]:
    """Yield the images in a row of tokens, in order, each with its columns."""
    columns = np.flatnonzero(row < PAD)
    while len(columns):
        image = facts.image(int(row[columns[0]]))
        yield image, columns[: image.count]
        columns = columns[image.count :]


def grid_offsets(tokens: Array, facts: VisionFacts) -> Array:
    """Return what multimodal RoPE adds to each token's position in time, height and width: [3, batch, length].

    An image's tokens lie on its grid, and the text after it goes on from the grid's longer side.
    """
    offsets = np.zeros((3, *tokens.shape), np.int64)
    for index, row in enumerate(tokens):
        for image, columns in placed(row, facts):
            height, width = image.grid
            places = np.arange(image.count)
            on_grid = np.stack([np.zeros_like(places), places // width, places % width])
            offsets[:, index, columns] += on_grid - places
            offsets[:, index, columns[-1] + 1 :] += max(height, width) - image.count
    return offsets


def with_features(embeds: Array, tokens: Array, features: Mapping[int, Array], facts: VisionFacts) -> Array:
    """Return a copy of `embeds` [batch, length, width], with each image's features in its places."""
    merged = embeds.copy()
    for index, row in enumerate(tokens):
        for image, columns in placed(row, facts):
            merged[index, columns] = features[image.token]
    return merged
