"""The answers to questions against the user's, as SQuAD scores them."""

import json
import re
import string
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from exportgate.metrics.answer import Answer
from exportgate.metrics.found import loaded
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.gold import RightTexts
from exportgate.pipelines.items import QuestionItem, as_type
from exportgate.tasks.graders.base import EXACT_MATCH, F1, Grader, Grades, Predictions, mean_of

_ARTICLES = re.compile(r"\b(a|an|the)\b")
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


class SpanGrader(Grader):
    """A prediction is where the answer starts and stops in its passage, by character, and its probability."""

    name = "spans"
    metrics = (F1, EXACT_MATCH)
    quotes_inputs = True
    gates_on_changes = True

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._gold = self.gold_of(RightTexts)

    def predict(self, answers: Mapping[int, Answer]) -> Predictions:
        return {index: json.dumps(self._span(index, answer)) for index, answer in answers.items()}

    def _span(self, index: int, answer: Answer) -> tuple[int, int, float]:
        passage = self._passage(index)
        for found in loaded(answer.text):
            start, _, stop, _ = map(int, found.box)
            if passage[start:stop] != found.words:
                # A tokenizer that gives no offsets has counted in tokens, and may have changed the case.
                match = re.search(re.escape(found.words), passage, re.IGNORECASE)
                start, stop = match.span() if match else (0, 0)
            return start, stop, round(found.score, 2)
        return 0, 0, 0

    def labelled(self, indices: Sequence[int]) -> list[int]:
        return [index for index in indices if index in self._gold]

    def grade(self, predictions: Predictions) -> Grades:
        units = self.labelled(list(predictions))
        matches = []
        overlaps = []
        for unit in units:
            said = _words(self._text(unit, predictions[unit]))
            right_answers = [_words(text) for text in self._gold[unit].texts]
            matches.append(said in right_answers)
            overlaps.append(max(_word_f1(said, right) for right in right_answers))
        return Grades(
            units,
            np.array(overlaps),
            np.array(matches),
            {F1: mean_of(overlaps), EXACT_MATCH: mean_of(np.array(matches))},
        )

    def describe(self, unit: int, predictions: Predictions) -> str:
        _, _, probability = json.loads(predictions[unit])
        return f"{self._text(unit, predictions[unit])!r} ({probability:.2f})"

    def describe_gold(self, unit: int) -> str:
        return repr(self._gold[unit].texts[0])

    def choices(self, predictions: Predictions) -> Mapping[int, Hashable]:
        return {index: tuple(_words(self._text(index, prediction))) for index, prediction in predictions.items()}

    def _passage(self, index: int) -> str:
        return as_type(self.items[index], QuestionItem).passage

    def _text(self, index: int, prediction: str) -> str:
        start, stop, _ = json.loads(prediction)
        return self._passage(index)[start:stop]


def _words(text: str) -> list[str]:
    """Return an answer's words in lower case, without punctuation or English articles."""
    return _ARTICLES.sub(" ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _word_f1(said: Sequence[str], right: Sequence[str]) -> float:
    if not said and not right:
        return 1.0
    in_both = (Counter(said) & Counter(right)).total()
    return 2 * in_both / (len(said) + len(right))
