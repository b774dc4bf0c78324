"""An embedder's inputs: each different text by itself, and which of them are queries and which are passages."""

from collections.abc import Sequence
from dataclasses import dataclass

from exportgate.inputs.files import ANCHOR_FIELDS, Texts
from exportgate.inputs.text_labels import relevance_grades
from exportgate.pipelines.gold import SearchPassage, SearchQuery


@dataclass(frozen=True)
class EmbeddedText:
    """One text to embed. It has a `role` if it is part of a search."""

    text: str
    origin: str
    role: SearchQuery | SearchPassage | None = None


@dataclass(frozen=True)
class Search:
    """The texts to embed, and notes of how the user's file was read."""

    texts: list[EmbeddedText]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Judgement:
    """How relevant a passage is to a query. The grade is None if the user does not say."""

    query: str
    passage: str
    grade: float | None
    origin: str


def read_search(given: Texts) -> Search:
    """Return the queries, then the passages, and then each other text, such as those of a pair of sentences."""
    if not given.has_pairs:
        return Search([EmbeddedText(text, origin) for (text,), origin in given.with_origins])
    judgements = []
    other_origins: dict[str, str] = {}
    for row, inputs in given.by_row:
        if len(inputs[0]) == 2 and row.key(ANCHOR_FIELDS):
            grades: Sequence[float | None] | None = relevance_grades(row, [passage for _, passage in inputs])
            for (query, passage), grade in zip(inputs, grades or [None] * len(inputs), strict=True):
                judgements.append(_Judgement(query, passage, grade, row.origin))
        else:
            for text in (text for parts in inputs for text in parts):
                other_origins.setdefault(text, row.origin)

    notes = ["the two texts of each pair are embedded apart"]
    is_one_passage_each = len({each.query for each in judgements}) == len(judgements)
    if judgements and is_one_passage_each and all(each.grade is None for each in judgements):
        judgements = [_Judgement(each.query, each.passage, 1.0, each.origin) for each in judgements]
        notes.append("each query's one passage is taken to be relevant")
    others = [EmbeddedText(text, origin) for text, origin in other_origins.items()]
    return Search([*_queries_and_passages(judgements), *others], tuple(notes))


def _queries_and_passages(judgements: Sequence[_Judgement]) -> list[EmbeddedText]:
    query_origins: dict[str, str] = {}
    passage_origins: dict[str, str] = {}
    for each in judgements:
        query_origins.setdefault(each.query, each.origin)
        passage_origins.setdefault(each.passage, each.origin)
    index_of_passage = {passage: index for index, passage in enumerate(passage_origins, len(query_origins))}

    relevant: dict[str, dict[int, float]] = {query: {} for query in query_origins}
    for each in judgements:
        if each.grade:
            relevant[each.query][index_of_passage[each.passage]] = each.grade
    queries = [
        EmbeddedText(query, origin, SearchQuery(tuple(relevant[query].items())))
        for query, origin in query_origins.items()
    ]
    return queries + [EmbeddedText(passage, origin, SearchPassage()) for passage, origin in passage_origins.items()]
