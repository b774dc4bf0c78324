"""A label for each token, gathered into entities."""

from exportgate.metrics.answer import Answer
from exportgate.metrics.found import Found
from exportgate.metrics.measure import MEAN_KL, Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item, TextItem, as_type
from exportgate.pipelines.pipeline import Pipeline, Stage
from exportgate.pipelines.transforms import transformed
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.heads.finder import Finder, Places

ENTITIES = Metric("entity_f1", 1, "min_entity_f1", (0.99, 0.98, 0.97, 0.95, 0.85), noise=0.01, counted=True)


class Tagger(Finder):
    metrics = (ENTITIES, MEAN_KL)
    labels = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return Pipeline((Stage("model", inputs, "logits", holds_logits=True),))

    def find(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> list[Found]:
        """As transformers' pipeline groups them with aggregation_strategy="simple"."""
        item = as_type(item, TextItem)
        if not item.spans or answer.logits.shape != (len(item.ids), len(facts.labels)):
            return []
        words = slice(*item.spans[0])
        chances, places = transformed("softmax", answer.logits[words]), Places(checkpoint, item.label, item.ids[words])
        groups: list[tuple[str, list[int]]] = []
        for index, label in enumerate(facts.labels[column] for column in chances.argmax(1)):
            kind = label[2:] if label.startswith(("B-", "I-")) else label
            if label.startswith("B-") or not groups or groups[-1][0] != kind:
                groups.append((kind, []))
            groups[-1][1].append(index)
        return [places.found(kind, at[0], at[-1], chances[at].max(1).mean()) for kind, at in groups if kind != "O"]
