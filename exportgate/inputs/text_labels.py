"""Reads a row's right answers to its question or prompt, and the relevance of its passages to its query."""

import math
from collections.abc import Mapping, Sequence

from exportgate.inputs.class_labels import as_flag
from exportgate.inputs.files import ANSWER_FIELDS, POSITIVE_FIELDS, texts_in
from exportgate.inputs.rows import Row

_GRADE_FIELDS = ("label", "labels", "relevance", "relevant", "score", "scores")
# With a list of passages, this names the relevant ones.
_RELEVANT_FIELDS = ("relevant",)


def right_answers(row: Row) -> tuple[str, ...]:
    """Return the answers that count as right: a text, a list of them, or `answers` in either of SQuAD's forms."""
    texts = []
    for answer in row.take_list(ANSWER_FIELDS):
        inner = answer.get("text") if isinstance(answer, Mapping) else answer
        for text in inner if isinstance(inner, list) else [inner]:
            if not isinstance(text, str | int | float):
                raise row.error(f'{row.key(ANSWER_FIELDS)} must be a text, a list of texts, or {{"text": [...]}}.')
            if str(text).strip():
                texts.append(row.checked(str(text)))
    return tuple(dict.fromkeys(texts))


def relevance_grades(row: Row, passages: Sequence[str]) -> list[float] | None:
    """Return how relevant each of a row's passages is to its query, from 0 up, or None if the row does not say."""
    if row.key(POSITIVE_FIELDS):
        positives = texts_in(row, POSITIVE_FIELDS)
        return [float(passage in positives) for passage in passages]
    if row.get(_GRADE_FIELDS) in (None, ""):
        return None
    names_passages = row.key(_GRADE_FIELDS) == row.key(_RELEVANT_FIELDS) and len(passages) > 1
    values = row.take_list(_GRADE_FIELDS)
    if names_passages and not _has_a_flag_for_each(values, passages):
        relevant = {_passage_named(row, value, passages) for value in values}
        return [float(passage in relevant) for passage in passages]
    if len(values) != len(passages):
        raise row.error(
            f"it has {len(passages)} passages and {len(values)} grades in {row.key(_GRADE_FIELDS)}. "
            "Give one for each, or list the relevant passages' indices under `relevant`."
        )
    return [_grade(row, value) for value in values]


def _has_a_flag_for_each(values: Sequence[object], passages: Sequence[str]) -> bool:
    return len(values) == len(passages) and all(as_flag(value) is not None for value in values)


def _passage_named(row: Row, value: object, passages: Sequence[str]) -> str:
    """Return the passage that an entry of `relevant` stands for: its index from 0, or its very text."""
    if type(value) is int and 0 <= value < len(passages):
        return passages[value]
    if isinstance(value, str) and value in passages:
        return value
    raise row.error(f"`relevant` names a passage that the row lacks. Give indices from 0 to {len(passages) - 1}.")


def _grade(row: Row, value: object) -> float:
    flag = as_flag(value)
    try:
        grade = float(str(value)) if flag is None else float(flag)
    except ValueError:
        grade = math.nan
    if not 0 <= grade < math.inf:
        key = row.key(_GRADE_FIELDS)
        raise row.error(f"{key} is a passage's relevance, and must be a number from 0 up. If it is not, rename it.")
    return grade
