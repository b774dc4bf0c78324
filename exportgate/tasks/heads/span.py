"""Where in a passage the answer to a question starts and ends."""

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.metrics.found import Found
from exportgate.metrics.measure import MEAN_KL, Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item, QuestionItem, TextItem
from exportgate.pipelines.pipeline import Pipeline, Stage
from exportgate.pipelines.transforms import transformed
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Compared, Score
from exportgate.tasks.graders.base import Grader
from exportgate.tasks.graders.spans import SpanGrader
from exportgate.tasks.heads.finder import Finder, TokenOffsets

SPANS = Metric("span_agreement", 1, "min_span_agreement", (0.99, 0.98, 0.97, 0.95, 0.8), noise=0.01, counted=True)
_MOST_ANSWER_TOKENS = 30


class Span(Finder):
    """The likeliest span of the passage that does not end before it starts, and is not too long."""

    reads_offsets = True
    metrics = (SPANS, MEAN_KL)
    label_budgets = ("min_f1", "min_accuracy", "max_score_drop", "max_changed")

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return Pipeline((Stage("model", inputs, "start_logits", beside=("end_logits",)),))

    def grader(self, facts: Facts, checkpoint: Checkpoint) -> Grader:
        return SpanGrader(facts)

    def find(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> list[Found]:
        # Many probes are plain texts, and a pair that is cut very short loses its passage.
        if not isinstance(item, TextItem) or len(item.spans) < 2:
            return []
        passage = slice(*item.spans[1])
        start_logits, end_logits = _start_and_end_logits(answer)
        # A row for each start, and a column for each end.
        joint = np.outer(transformed("softmax", start_logits[passage]), transformed("softmax", end_logits[passage]))
        allowed = np.tril(np.triu(joint), _MOST_ANSWER_TOKENS - 1)
        first, last = map(int, np.unravel_index(allowed.argmax(), allowed.shape))
        # Only a QuestionItem keeps its passage's text. For any other pair, the span is counted in tokens.
        text = item.passage if isinstance(item, QuestionItem) else ""
        offsets = TokenOffsets(checkpoint, text, item.ids[passage])
        return [offsets.found("", first, last, allowed[first, last])]

    def score(self, compared: Compared) -> Score:
        """Return span agreement, and the KL divergence over the positions, for the start and for the end."""
        divergences = []
        for artifact, reference in zip(compared.artifact, compared.reference, strict=True):
            artifact_start, artifact_end = _start_and_end_logits(artifact)
            reference_start, reference_end = _start_and_end_logits(reference)
            divergences.append([_kl(reference_start, artifact_start), _kl(reference_end, artifact_end)])
        # Rounding can leave a divergence just under 0.
        return super().score(compared).with_means({MEAN_KL: np.maximum(divergences, 0)})


def _start_and_end_logits(answer: Answer) -> tuple[Array, Array]:
    """Return each token's logit for starting the answer, which is the main output, and its logit for ending it."""
    return answer.sketch[:, 0], answer.extras["end_logits"][:, 0]


def _kl(reference_logits: Array, artifact_logits: Array) -> Array:
    reference = transformed("log_softmax", reference_logits)
    artifact = transformed("log_softmax", artifact_logits)
    divergence: Array = np.dot(np.exp(reference), reference - artifact)
    return divergence
