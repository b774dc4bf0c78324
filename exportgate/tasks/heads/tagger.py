"""A label for each token, gathered into entities."""

from collections.abc import Sequence

from exportgate.metrics.answer import Answer
from exportgate.metrics.found import Found
from exportgate.metrics.measure import MEAN_KL, Metric
from exportgate.metrics.tag_chunks import OUTSIDE
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item, TextItem, as_type
from exportgate.pipelines.pipeline import Pipeline, Stage
from exportgate.pipelines.transforms import transformed
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.graders.base import Grader
from exportgate.tasks.graders.entities import EntityGrader
from exportgate.tasks.heads.finder import Finder, TokenOffsets

ENTITIES = Metric("entity_f1", 1, "min_entity_f1", (0.99, 0.98, 0.97, 0.95, 0.85), noise=0.01, counted=True)


class Tagger(Finder):
    """The entities in a text, as transformers' pipeline groups them with aggregation_strategy="simple"."""

    reads_offsets = True
    metrics = (ENTITIES, MEAN_KL)
    label_budgets = ("min_f1", "max_score_drop", "max_changed")
    labels = (OUTSIDE, "B-PER", "I-PER", "B-LOC", "I-LOC")

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return Pipeline((Stage("model", inputs, "logits", holds_logits=True),))

    def grader(self, facts: Facts, checkpoint: Checkpoint) -> Grader:
        return EntityGrader(facts)

    def find(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> list[Found]:
        text = as_type(item, TextItem)
        if not text.spans or answer.logits.shape != (len(text.ids), len(facts.labels)):
            return []
        words = slice(*text.spans[0])
        probabilities = transformed("softmax", answer.logits[words])
        offsets = TokenOffsets(checkpoint, text.label, text.ids[words])
        entities = []
        for kind, tokens in _groups([facts.labels[column] for column in probabilities.argmax(1)]):
            if kind != OUTSIDE:
                score = probabilities[tokens].max(1).mean()
                entities.append(offsets.found(kind, tokens[0], tokens[-1], score))
        return entities


def _groups(labels: Sequence[str]) -> list[tuple[str, list[int]]]:
    """Return each run of tokens of one kind, such as PER, with their indices. A label with B- begins a new run."""
    groups: list[tuple[str, list[int]]] = []
    for index, label in enumerate(labels):
        kind = label[2:] if label.startswith(("B-", "I-")) else label
        if label.startswith("B-") or not groups or groups[-1][0] != kind:
            groups.append((kind, []))
        groups[-1][1].append(index)
    return groups
