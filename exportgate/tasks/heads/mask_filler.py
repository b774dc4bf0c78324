"""The likeliest tokens for each masked one."""

import numpy as np

from exportgate.metrics.answer import Answer
from exportgate.metrics.found import Found
from exportgate.metrics.measure import MEAN_KL, TOP1, Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item, TextItem, as_type
from exportgate.pipelines.pipeline import Pipeline, Stage
from exportgate.pipelines.transforms import transformed
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.heads.finder import Finder
from exportgate.tasks.tokenizing import tokenizer_of

TOP5 = Metric("top5", 1, "min_top5", (0.99, 0.97, 0.93, 0.9, 0.7), noise=0.01, counted=True)
_TOKENS_PER_MASK = 5


class MaskFiller(Finder):
    """The five likeliest tokens for each mask. A token's `box` holds its mask's number, so it matches only there."""

    metrics = (TOP5, MEAN_KL, TOP1)

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return Pipeline((Stage("model", inputs, "logits", holds_logits=True),))

    def find(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> list[Found]:
        if facts.samples.mask_id not in as_type(item, TextItem).ids:
            return []
        tokenizer = tokenizer_of(checkpoint)
        found = []
        # Where a text has masks, its answer keeps whole logits only at those.
        for number, logits in enumerate(answer.logits):
            probabilities = transformed("softmax", logits)
            for id in np.argsort(-probabilities, kind="stable")[:_TOKENS_PER_MASK]:
                # A model may have more ids than its tokenizer has tokens.
                token = tokenizer.convert_ids_to_tokens(int(id)) or id
                found.append(Found(str(token), (number, 0, number + 1, 1), probabilities[id]))
        return found

    def describe(self, found: Found) -> str:
        return found.label

    def sample_size(self, found_count: int) -> int:
        """Return the number of masks, for each of which both sides have found five tokens."""
        return found_count // (2 * _TOKENS_PER_MASK)
