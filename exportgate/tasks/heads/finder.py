"""What heads share that find things in an input: entities, an answer, boxes, or tokens for a gap."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from exportgate.metrics.answer import Answer
from exportgate.metrics.fingerprint import OutputFingerprint
from exportgate.metrics.found import Found, dumped, loaded, matched
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Compared, Head, Score
from exportgate.tasks.heads.generation import most_different

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Finder(Head):
    """Its first metric is the share of what either side finds that the other finds too."""

    @abstractmethod
    def find(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> Sequence[Found]: ...

    def agreeing(self, ours: Sequence[Found], theirs: Sequence[Found]) -> tuple[int, int]:
        """Over both sides: how many have their like on the other, and how many there are."""
        return 2 * len(matched(ours, theirs, 1)), len(ours) + len(theirs)

    def tell(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> str:
        sound = all(np.isfinite(values).all() for values in (answer.sketch, *answer.extras.values()))
        found = self.find(facts, checkpoint, item, answer) if sound else ()
        return dumped([replace(each, score=float(f"{each.score:.3g}")) for each in found])

    def says(self, facts: Facts, answer: Answer) -> str:
        return "; ".join(map(self.worded, loaded(answer.text))) or "nothing"

    def worded(self, found: Found) -> str:
        return f"{found.label} {found.words!r} at {found.box[0]}-{found.box[2]}".lstrip()

    def score(self, compared: Compared) -> Score:
        sides = compared.ours, compared.theirs
        counts = [self.agreeing(loaded(one.text), loaded(other.text)) for one, other in zip(*sides, strict=True)]
        agreed, total = map(sum, zip(*counts, strict=True))
        said, meant = ([self.says(compared.facts, each) for each in side] for side in sides)
        values = {self.metrics[0]: agreed / total} if total else {}
        return Score(values, most_different(compared, said, meant), self.count(total), dict.fromkeys(values, counts))

    def count(self, total: int) -> int:
        """Of the chances to differ, given how many things both sides found."""
        return (total + 1) // 2

    def fingerprint(self, facts: Facts, checkpoint: Checkpoint, label: str, answer: Answer) -> OutputFingerprint:
        return OutputFingerprint(label, self.says(facts, answer), found=answer.text)


def tokenizer_of(checkpoint: Checkpoint) -> "PreTrainedTokenizerBase":
    from exportgate.sources.pretrained import load_tokenizer

    tokenizer: PreTrainedTokenizerBase = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
    return tokenizer


class Places:
    """Where tokens lie in their text, by character. Where a tokenizer cannot say, or there is no text, by token."""

    def __init__(self, checkpoint: Checkpoint, text: str, ids: Sequence[int]) -> None:
        """`ids` are the text's own, or the first of them, without those that frame it."""
        self._tokenizer, self._text, self._ids = tokenizer_of(checkpoint), text, list(ids)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=self._tokenizer.is_fast)
        self._offsets = encoded.get("offset_mapping") if encoded["input_ids"][: len(ids)] == self._ids else None

    def found(self, label: str, first: int, last: int, score: float) -> Found:
        if not self._offsets:
            return Found(
                label, (first, 0, last + 1, 1), score, str(self._tokenizer.decode(self._ids[first : last + 1]))
            )
        start, stop = self._offsets[first][0], self._offsets[last][1]
        return Found(label, (start, 0, stop, 1), score, self._text[start:stop])
