"""A tagger against the user's entities."""

import json
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.metrics.tag_chunks import OUTSIDE, chunks
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.gold import Entity, TaggedWords, Word
from exportgate.pipelines.items import ids_of
from exportgate.pipelines.transforms import transformed
from exportgate.tasks.graders.base import F1, ClassCounts, Grader, Grades, Predictions


class EntityGrader(Grader):
    """A prediction is a list of entities, each as its kind, its start, its stop and its probability.

    A word's tag is that of its first token, since taggers are trained on those alone.
    """

    name = "entities"
    metrics = (F1,)
    gates_on_changes = True

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._gold = self.gold_of(TaggedWords)

    def predict(self, answers: Mapping[int, Answer]) -> Predictions:
        return {
            index: json.dumps(self._found(index, answer), separators=(",", ":"))
            for index, answer in answers.items()
            if index in self._gold
        }

    def _found(self, index: int, answer: Answer) -> list[tuple[str, int, int, float]]:
        if not np.isfinite(answer.logits).all():
            return []
        words = _words_fed(self._gold[index].words, len(ids_of(self.items[index])), len(answer.where))
        logits_at = dict(zip(answer.kept.tolist(), answer.logits, strict=True))
        tags = []
        probabilities = []
        for word in words:
            logits = logits_at.get(word.token)
            tags.append(OUTSIDE if logits is None else self.facts.labels[int(logits.argmax())])
            probabilities.append(0 if logits is None else transformed("softmax", logits).max())
        return [
            (kind, words[first].start, words[last].stop, round(float(np.mean(probabilities[first : last + 1])), 2))
            for kind, first, last in chunks(tags)
        ]

    def labelled(self, indices: Sequence[int]) -> list[int]:
        return [index for index in indices if index in self._gold and self._gold[index].entities is not None]

    def grade(self, predictions: Predictions) -> Grades:
        units = self.labelled(list(predictions))
        wanted = [frozenset(self._gold[unit].entities or ()) for unit in units]
        found = [_entities(predictions[unit]) for unit in units]
        kinds = sorted({entity.kind for entities in (*wanted, *found) for entity in entities})
        in_both = [one & other for one, other in zip(wanted, found, strict=True)]
        counts = ClassCounts(kinds, _count(wanted, kinds), _count(found, kinds), _count(in_both, kinds))
        hits = counts.hits.sum(1)
        mentions = (counts.labelled + counts.predicted).sum(1)

        def f1(drawn: Array) -> Array:
            # Where neither has any entity, the model has made no mistake.
            return np.where(drawn @ mentions, 2 * (drawn @ hits) / np.maximum(drawn @ mentions, 1), 1)

        return Grades(units, -counts.errors, counts.errors == 0, {F1: f1}, counts)

    def describe(self, unit: int, predictions: Predictions) -> str:
        found = json.loads(predictions[unit])
        return ", ".join(f"{kind} at {start}-{stop} ({sure:.2f})" for kind, start, stop, sure in found) or "no entity"

    def describe_gold(self, unit: int) -> str:
        entities = self._gold[unit].entities or ()
        return ", ".join(f"{kind} at {start}-{stop}" for kind, start, stop in entities) or "no entity"

    def choices(self, predictions: Predictions) -> Mapping[int, Hashable]:
        return {index: _entities(prediction) for index, prediction in predictions.items()}

    def classes_in(self, choice: Hashable) -> Sequence[str]:
        assert isinstance(choice, frozenset)
        return sorted({entity.kind for entity in choice})


def _words_fed(words: Sequence[Word], whole_length: int, fed_length: int) -> Sequence[Word]:
    """Return the words that the model has read. A text that is cut keeps its closing token in its last place."""
    if fed_length == whole_length:
        return words
    return [word for word in words if word.token < fed_length - 1]


def _entities(prediction: str) -> frozenset[Entity]:
    return frozenset(Entity(kind, start, stop) for kind, start, stop, _ in json.loads(prediction))


def _count(entities: Sequence[frozenset[Entity]], kinds: Sequence[str]) -> Array:
    """Return an array [units, kinds] of how many entities of each kind a unit has."""
    counts = np.zeros((len(entities), len(kinds)), np.float32)
    for row, of_unit in enumerate(entities):
        for entity in of_unit:
            counts[row, kinds.index(entity.kind)] += 1
    return counts
