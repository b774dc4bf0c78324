"""The base of the heads that find things in an input: entities, an answer, boxes, or tokens for a mask."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from exportgate.metrics.answer import Answer
from exportgate.metrics.fingerprint import OutputFingerprint
from exportgate.metrics.found import Found, dumped, loaded, matched
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Compared, Head, Score
from exportgate.tasks.heads.error_rates import most_different
from exportgate.tasks.tokenizing import tokenizer_of


class Finder(Head):
    """A head whose answer is a list of things, which it keeps as JSON in the answer's `text`.

    A subclass must list its agreement first in `metrics`: the share of what either side finds that the other finds too.
    """

    @abstractmethod
    def find(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> Sequence[Found]:
        """Return the things that the model has found in one input, given its outputs."""

    def describe(self, found: Found) -> str:
        """Return one thing that was found, in words."""
        # A stretch of text is a box whose left and right sides are its start and its end.
        return f"{found.label} {found.words!r} at {found.box[0]}-{found.box[2]}".lstrip()

    def agreement(self, of_artifact: Sequence[Found], of_reference: Sequence[Found]) -> tuple[int, int]:
        """Return how many things, over both sides, have a match on the other side; and how many there are."""
        matches = matched(of_artifact, of_reference, least=1)
        return 2 * len(matches), len(of_artifact) + len(of_reference)

    def sample_size(self, found_count: int) -> int:
        """Return how many chances to differ there were, given how many things both sides found together."""
        return (found_count + 1) // 2

    def tell(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> str:
        outputs = (answer.sketch, *answer.extras.values())
        if not all(np.isfinite(values).all() for values in outputs):
            return dumped([])
        found = self.find(facts, checkpoint, item, answer)
        return dumped([replace(each, score=float(f"{each.score:.3g}")) for each in found])

    def in_words(self, facts: Facts, answer: Answer) -> str:
        return "; ".join(map(self.describe, loaded(answer.text))) or "nothing"

    def score(self, compared: Compared) -> Score:
        examples = most_different(compared.items, *self.both_in_words(compared))
        tally = []
        for artifact, reference in zip(compared.artifact, compared.reference, strict=True):
            tally.append(self.agreement(loaded(artifact.text), loaded(reference.text)))
        agreed = sum(count for count, _ in tally)
        found_count = sum(count for _, count in tally)
        if not found_count:
            return Score(examples=examples)
        metric = self.metrics[0]
        return Score({metric: agreed / found_count}, examples, self.sample_size(found_count), {metric: tally})

    def fingerprint(self, facts: Facts, checkpoint: Checkpoint, label: str, answer: Answer) -> OutputFingerprint:
        return OutputFingerprint(label, self.in_words(facts, answer), found=answer.text)


class TokenOffsets:
    """Where tokens lie in their text, by character. Where a tokenizer cannot say, or there is no text, by token."""

    def __init__(self, checkpoint: Checkpoint, text: str, ids: Sequence[int]) -> None:
        """`ids` are the text's own tokens, or the first of them, without the special tokens around them."""
        self._tokenizer = tokenizer_of(checkpoint)
        self._text = text
        self._ids = list(ids)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=self._tokenizer.is_fast)
        is_same_text = encoded["input_ids"][: len(ids)] == self._ids
        self._offsets = encoded.get("offset_mapping") if is_same_text else None

    def found(self, label: str, first: int, last: int, score: float) -> Found:
        """Return the stretch of text from the token `first` to the token `last`, both included."""
        if self._offsets:
            start = self._offsets[first][0]
            stop = self._offsets[last][1]
            words = self._text[start:stop]
        else:
            start = first
            stop = last + 1
            words = str(self._tokenizer.decode(self._ids[start:stop]))
        return Found(label, (start, 0, stop, 1), score, words)
