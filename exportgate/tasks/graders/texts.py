"""What a model writes against the user's text: a transcript, the reply to a prompt, or each next token."""

import json
import math
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.digests import value_digest
from exportgate.metrics.answer import Answer
from exportgate.metrics.intervals import ratio
from exportgate.metrics.measure import Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.gold import RightTexts
from exportgate.tasks.graders.base import EXACT_MATCH, FEWEST_UNITS, Grader, Grades, Predictions, mean_of
from exportgate.tasks.heads.error_rates import count_edits, normalised

PERPLEXITY = Metric("perplexity")
# Perplexity on less text than this, such as a few prompts, says little of a model.
_FEWEST_TOKENS = 1000
# Stands for a token's loss that is not finite. Its exponential still fits in a float.
_WORST_LOSS = 700
# Where a reply may end: at a line's end, or at punctuation that ends a clause, which that in 3.5 does not.
_STOP = re.compile(r"\n|[.,;!?](?!\S)|[。，！？]|\Z")  # noqa: RUF001
_GOLD_DIGEST_LENGTH = 4


class _ErrorCountGrader(Grader):
    """A baseline may not hold a reply. So a prediction is its count of errors, and a digest of the right text."""

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._gold = self.gold_of(RightTexts)

    @abstractmethod
    def _errors(self, said: str, right_texts: Sequence[str]) -> int:
        """Return how many errors there are in what the model has said."""

    def predict(self, answers: Mapping[int, Answer]) -> Predictions:
        return {
            index: f"{self._errors(answers[index].text, self._gold[index].texts)} {self._digest(index)}"
            for index in self.labelled(list(answers))
        }

    def labelled(self, indices: Sequence[int]) -> list[int]:
        return [index for index in indices if index in self._gold]

    def is_comparable(self, index: int, prediction: str) -> bool:
        return index in self._gold and prediction.endswith(f" {self._digest(index)}")

    def _digest(self, index: int) -> str:
        return value_digest(self._gold[index].texts)[:_GOLD_DIGEST_LENGTH]


def _error_count(prediction: str) -> int:
    return int(prediction.split()[0])


class TranscriptGrader(_ErrorCountGrader):
    """Counts the edits between a transcript and the user's: of words for WER, and of characters for CER."""

    name = "transcripts"
    has_default_drop = False

    def __init__(self, facts: Facts, rate: Metric) -> None:
        super().__init__(facts)
        self._rate = rate
        # The head judges the rate's own budget.
        self.metrics = (replace(rate, name=f"own_transcript_{rate.name}", budget=None),)

    def _edits_and_length(self, said: str, right: str) -> tuple[float, float]:
        return count_edits([normalised(said, self._rate)], [normalised(right, self._rate)], self._rate)[0]

    def _errors(self, said: str, right_texts: Sequence[str]) -> int:
        edits, _ = self._edits_and_length(said, right_texts[0])
        return int(edits)

    def grade(self, predictions: Predictions) -> Grades:
        units = self.labelled(list(predictions))
        edits = np.array([_error_count(predictions[unit]) for unit in units], float)
        lengths = np.array([self._edits_and_length("", self._gold[unit].texts[0])[1] for unit in units], float)

        def rate(drawn: Array) -> Array:
            return np.asarray((drawn @ edits) / np.maximum(drawn @ lengths, 1))

        return Grades(units, -edits, edits == 0, {self.headline: rate})

    def describe(self, unit: int, predictions: Predictions) -> str:
        count = _error_count(predictions[unit])
        return f"{count} {'error' if count == 1 else 'errors'}"


class ReplyGrader(_ErrorCountGrader):
    """A reply is right if, up to some stop, it is an expected answer in any case and spacing."""

    name = "replies"
    metrics = (EXACT_MATCH,)

    def _errors(self, said: str, right_texts: Sequence[str]) -> int:
        beginnings = {_plain(said[: stop.start()]) for stop in _STOP.finditer(said)}
        return int(beginnings.isdisjoint(map(_plain, right_texts)))

    def grade(self, predictions: Predictions) -> Grades:
        units = self.labelled(list(predictions))
        right = np.array([_error_count(predictions[unit]) == 0 for unit in units])
        return Grades(units, right.astype(float), right, {EXACT_MATCH: mean_of(right)})

    def describe(self, unit: int, predictions: Predictions) -> str:
        return "wrong" if _error_count(predictions[unit]) else "right"


def _plain(text: str) -> str:
    """Return a text in lower case, with single spaces and no last stop. pandas writes 42 as 42.0, which is undone."""
    plain = " ".join(text.casefold().split()).rstrip(".!?")
    return re.sub(r"^(-?\d+)\.0$", r"\1", plain)


class PerplexityGrader(Grader):
    """A prediction is the loss on a whole text in nats, and how many of its tokens were predicted."""

    name = "perplexity"
    metrics = (PERPLEXITY,)
    unit_name = "texts"
    reads_losses = True
    has_default_drop = False

    def predict(self, answers: Mapping[int, Array]) -> Predictions:
        predictions = {}
        for index in self.labelled(list(answers)):
            losses = np.nan_to_num(answers[index], nan=_WORST_LOSS, posinf=_WORST_LOSS).clip(max=_WORST_LOSS)
            predictions[index] = json.dumps([round(float(losses.sum()), 3), len(losses)])
        return predictions

    def labelled(self, indices: Sequence[int]) -> list[int]:
        # Nothing comes before a text's first token, so that one is not predicted.
        return [index for index in indices if len(self.items[index].opening) > 1]

    def grade(self, predictions: Predictions) -> Grades:
        units = self.labelled(list(predictions))
        tally = np.array([json.loads(predictions[unit]) for unit in units])
        mean_loss = ratio(tally)
        return Grades(units, -tally[:, 0], None, {PERPLEXITY: lambda drawn: np.exp(mean_loss(drawn))})

    def is_comparable(self, index: int, prediction: str) -> bool:
        # Perplexity is by the token, so it cannot be compared with that of another tokenizer.
        _, token_count = json.loads(prediction)
        return bool(token_count == len(self.items[index].opening[: self.facts.max_length]) - 1)

    def describe(self, unit: int, predictions: Predictions) -> str:
        loss, token_count = json.loads(predictions[unit])
        return f"perplexity {math.exp(loss / token_count):.3g}"

    def drop(self, before: float, after: float) -> float:
        """Return the share by which perplexity has risen."""
        return after / before - 1

    @property
    def is_meaningful(self) -> bool:
        return sum(len(item.opening) for item in self.items) >= _FEWEST_TOKENS

    def can_show_a_drop(self, grades: Grades) -> bool:
        # The paired test is of whole texts, so a few long ones are not enough.
        return self.is_meaningful and len(grades.units) >= FEWEST_UNITS
