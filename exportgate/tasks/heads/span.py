"""Where in a passage the answer to a question starts and ends."""

import numpy as np

from exportgate.metrics.answer import Answer
from exportgate.metrics.found import Found
from exportgate.metrics.measure import MEAN_KL, Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item, QuestionItem
from exportgate.pipelines.pipeline import Pipeline, Stage
from exportgate.pipelines.transforms import transformed
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Compared, Score
from exportgate.tasks.heads.finder import Finder, Places

SPANS = Metric("span_agreement", 1, "min_span_agreement", (0.99, 0.98, 0.97, 0.95, 0.8), noise=0.01, counted=True)
_LONGEST = 30


class Span(Finder):
    metrics = (SPANS, MEAN_KL)

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return Pipeline((Stage("model", inputs, "start_logits", beside=("end_logits",)),))

    def find(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> list[Found]:
        """The likeliest span of the passage that ends after it starts, and is not too long."""
        if not isinstance(item, QuestionItem) or len(item.spans) < 2:
            return []
        passage = slice(*item.spans[1])
        starts, ends = (
            transformed("softmax", each[passage, 0]) for each in (answer.sketch, answer.extras["end_logits"])
        )
        chances = np.tril(np.triu(np.outer(starts, ends)), _LONGEST - 1)
        first, last = map(int, np.unravel_index(chances.argmax(), chances.shape))
        return [Places(checkpoint, item.passage, item.ids[passage]).found("", first, last, chances[first, last])]

    def score(self, compared: Compared) -> Score:
        """KL is over the positions, for the start and for the end."""
        ours, theirs = (
            [transformed("log_softmax", each[:, 0]) for one in side for each in (one.sketch, one.extras["end_logits"])]
            for side in (compared.ours, compared.theirs)
        )
        kl = [np.dot(np.exp(right), right - found) for found, right in zip(ours, theirs, strict=True)]
        return super().score(compared).with_means({MEAN_KL: np.maximum(kl, 0).reshape(-1, 2)})
