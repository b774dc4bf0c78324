"""The right answer to one of the user's inputs, which the field calls its gold label. Each kind of task has a type.

A modality reads these beside the inputs, into `Samples.gold`. The graders in `tasks/graders/` hold a model to them.
"""

from typing import NamedTuple

from msgspec import Struct


class Word(NamedTuple):
    """Where a word lies in its text, by character, and the index of its first token."""

    start: int
    stop: int
    token: int


class Entity(NamedTuple):
    """A stretch of text, by character, and its kind, such as PER."""

    kind: str
    start: int
    stop: int


class Classes(Struct, frozen=True, tag=True):
    """An input's class, as the model spells it. For a multi-label model there may be several, or none."""

    names: tuple[str, ...]


class TaggedWords(Struct, frozen=True, tag=True):
    """A text's words, and the entities among them. `entities` is None if the user has not given them."""

    words: tuple[Word, ...]
    entities: tuple[Entity, ...] | None


class RightTexts(Struct, frozen=True, tag=True):
    """The texts that count as right: the answers to a question or a prompt, or one transcript."""

    texts: tuple[str, ...]
    # For a prompt: how many tokens the longest of them has.
    tokens: int = 0


class Relevance(Struct, frozen=True, tag=True):
    """How well a pair's passage answers its query. 0 is not at all."""

    grade: float


class SearchQuery(Struct, frozen=True, tag=True):
    """Marks an embedder's input as a query. Each relevant passage is its index among the inputs, and its grade."""

    relevant: tuple[tuple[int, float], ...]


class SearchPassage(Struct, frozen=True, tag=True):
    """Marks an embedder's input as one of the passages among which every query searches."""


Gold = Classes | TaggedWords | RightTexts | Relevance | SearchQuery | SearchPassage
