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
from exportgate.tasks.heads.finder import Finder, tokenizer_of

TOP5 = Metric("top5", 1, "min_top5", (0.99, 0.97, 0.93, 0.9, 0.7), noise=0.01, counted=True)
_TOKENS = 5


class Gap(Finder):
    metrics = (TOP5, MEAN_KL, TOP1)

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return Pipeline((Stage("model", inputs, "logits", holds_logits=True),))

    def find(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> list[Found]:
        """Each one's place is the number of its mask."""
        rows = answer.logits if facts.samples.mask_id in as_type(item, TextItem).ids else ()
        spell = tokenizer_of(checkpoint).convert_ids_to_tokens
        return [
            Found(str(spell(int(id)) or id), (number, 0, number + 1, 1), chances[id])
            for number, chances in enumerate(transformed("softmax", row) for row in rows)
            for id in np.argsort(-chances, kind="stable")[:_TOKENS]
        ]

    def worded(self, found: Found) -> str:
        return found.label

    def count(self, total: int) -> int:
        return total // (2 * _TOKENS)
