"""Reads the entities that the user marks in a text: a tag for each word, or spans of characters."""

import re
from collections.abc import Mapping, Sequence

from exportgate.inputs.class_labels import LABEL_FIELDS, ModelLabels
from exportgate.inputs.files import WORD_FIELDS, words_in
from exportgate.inputs.rows import Row
from exportgate.metrics.tag_chunks import chunks, kind_of
from exportgate.pipelines.gold import Entity

_TAG_FIELDS = ("ner_tags", "tags", "labels", "label")
_SPAN_FIELDS = ("entities", "spans", "labels", "label")
_KIND_KEYS = ("label", "type", "entity_group", "entity")
# A run of letters and digits, or any other character alone. Chinese and Japanese have no spaces between words.
_WORD = re.compile("[^\\W\u3040-\u9fff]+|\\S")
# Where a word starts and stops, by character.
Extent = tuple[int, int]


def read_entities(row: Row, text: str, labels: ModelLabels) -> tuple[list[Extent], tuple[Entity, ...] | None]:
    """Return where the words of a row's text lie, and then its entities, or None if the row marks none."""
    if row.key(WORD_FIELDS):
        words = _given_words(row, text)
        return words, _from_tags(row, words, labels)
    words = [match.span() for match in _WORD.finditer(text)]
    marked = row.get(_SPAN_FIELDS)
    # A column named `label` may also hold a class of the whole text, which is not for this task.
    is_for_another_task = row.key(_SPAN_FIELDS) == row.key(LABEL_FIELDS) and not str(marked).lstrip().startswith("[")
    if marked in (None, "") or is_for_another_task:
        return words, None
    return words, tuple(_from_span(row, span, words, labels) for span in row.take_list(_SPAN_FIELDS))


def _given_words(row: Row, text: str) -> list[Extent]:
    extents = []
    stop = 0
    for number, word in enumerate(words_in(row), 1):
        start = text.find(word, stop)
        if start < 0:
            raise row.error(f"word {number} of its {row.key(WORD_FIELDS)} is not in its text. Make the two agree.")
        stop = start + len(word)
        extents.append((start, stop))
    return extents


def _from_tags(row: Row, words: Sequence[Extent], labels: ModelLabels) -> tuple[Entity, ...] | None:
    value = row.take_structure(_TAG_FIELDS)
    if value is None:
        return None
    tags = value if isinstance(value, list) else str(value).split()
    if len(tags) != len(words):
        raise row.error(f"it has {len(words)} words and {len(tags)} tags. Give one tag for each word.")
    found = chunks([labels.require(tag, row) for tag in tags])
    return tuple(Entity(kind, words[first][0], words[last][1]) for kind, first, last in found)


def _from_span(row: Row, span: object, words: Sequence[Extent], labels: ModelLabels) -> Entity:
    """Return the entity that a span marks, widened to whole words."""
    parts = span
    if isinstance(span, Mapping):
        parts = [span.get("start"), span.get("end"), next((span[key] for key in _KIND_KEYS if key in span), None)]
    match parts:
        case [int(start), int(stop), str(given_kind)]:
            covered = [word for word in words if word[0] < stop and word[1] > start]
        case _:
            raise row.error('write each entity as {"start": 0, "end": 3, "label": "PER"}, or give `tokens` with tags.')
    if not covered:
        raise row.error(f"the span from {start} to {stop} holds no word of the text. Count characters, from 0.")
    kinds = {kind_of(name).casefold(): kind_of(name) for name in labels.names}
    kind = kinds.get(kind_of(given_kind).casefold())
    if kind is None:
        raise labels.unknown(given_kind, row)
    return Entity(kind, covered[0][0], covered[-1][1])
