"""Text of a kind that a task needs: with names in it, a mask, a passage to search, or passages to rank."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from exportgate.core.errors import GateError
from exportgate.core.private import name_input
from exportgate.inputs.class_labels import ModelLabels
from exportgate.inputs.entity_labels import Extent, read_entities
from exportgate.inputs.files import ANSWER_FIELDS, Pairs, Texts, read_texts
from exportgate.inputs.text_labels import relevance_grades, right_answers
from exportgate.pipelines.facts import Samples
from exportgate.pipelines.gold import Gold, Relevance, RightTexts, TaggedWords, Word
from exportgate.pipelines.items import QuestionItem, TextItem
from exportgate.samples import task_texts, texts
from exportgate.tasks.modalities.text import Text, TextReader, search_pairs

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The two usual spellings of a mask. Either stands for the model's own.
_MASK = re.compile(r"\[MASK\]|<mask>", re.IGNORECASE)


class _SpecialText(Text):
    """Text with built-in inputs of its own. The text that other probes are made of is as for any encoder."""

    pairs: Pairs = "never"

    @abstractmethod
    def builtin(self) -> Sequence[tuple[str, ...]]:
        """Return the built-in inputs, each of them one text or a pair."""

    def item(self, reader: TextReader, parts: tuple[str, ...]) -> TextItem:
        """Return the item for one input, be it built in or the user's."""
        return reader.item(*parts)

    def notes(self, reader: TextReader, given: Texts) -> tuple[str, ...]:
        """Return notes of what `item` changes in the user's inputs."""
        return ()

    def gold(self, reader: TextReader, given: Texts) -> Sequence[Gold | None]:
        """Return the right answer to each of the user's inputs, if the task reads any."""
        return ()

    def read_with(self, reader: TextReader, own: Path | None) -> Samples:
        given = read_texts(own, self.pairs)
        if self.pairs == "expected":
            _refuse_single_texts(given)
        builtin = [self.item(reader, parts) for parts in self.builtin()]
        own_items = [replace(self.item(reader, parts), own=True, origin=origin) for parts, origin in given.with_origins]
        gold = tuple(self.gold(reader, given))
        return replace(reader.samples(builtin, own_items, (*given.notes, *self.notes(reader, given))), gold=gold)


def _refuse_single_texts(given: Texts) -> None:
    for parts, origin in given.with_origins:
        if len(parts) == 1:
            raise GateError(
                f"{name_input(parts[0], origin)} has no second text, and this task reads two. Give .jsonl or .csv "
                "with `query` and `passage`, or `question` and `context`."
            )


class Searches(_SpecialText):
    """Queries, each with several passages to rank."""

    pairs = "expected"

    def builtin(self) -> Sequence[tuple[str, ...]]:
        return search_pairs()

    def gold(self, reader: TextReader, given: Texts) -> Sequence[Gold | None]:
        gold: list[Gold | None] = []
        for row, pairs in given.by_row:
            grades = relevance_grades(row, [passage for _, passage in pairs])
            gold += map(Relevance, grades) if grades else [None] * len(pairs)
        return gold

    def read_with(self, reader: TextReader, own: Path | None) -> Samples:
        samples = super().read_with(reader, own)
        return replace(samples, ranked=samples.builtin)


class Questions(_SpecialText):
    """Questions, each with a passage that holds its answer."""

    pairs = "expected"

    def builtin(self) -> Sequence[tuple[str, ...]]:
        inputs = []
        for number, (query, *sentences) in enumerate(texts.SEARCHES):
            # The first sentence has the answer, so they are rotated to vary its place.
            start = number % len(sentences)
            inputs.append((query, " ".join(sentences[start:] + sentences[:start])))
        paragraphs = texts.PASSAGE.split("\n\n")
        for index, question in task_texts.QUESTIONS:
            inputs.append((question, paragraphs[index]))
        return inputs

    def item(self, reader: TextReader, parts: tuple[str, ...]) -> QuestionItem:
        pair = reader.item(*parts)
        return QuestionItem(pair.label, pair.ids, pair.second, pair.spans, passage=parts[1])

    def gold(self, reader: TextReader, given: Texts) -> Sequence[Gold | None]:
        gold: list[Gold | None] = []
        for row, pairs in given.by_row:
            # With no `context`, a row's `answer` has been taken for its passage.
            answers = () if row.key(ANSWER_FIELDS) in row.used else right_answers(row)
            gold += [RightTexts(answers) if answers else None] * len(pairs)
        return gold


class Names(_SpecialText):
    """Sentences with named entities."""

    def builtin(self) -> Sequence[tuple[str, ...]]:
        return [(text,) for text in task_texts.NAMED]

    def gold(self, reader: TextReader, given: Texts) -> Sequence[Gold | None]:
        labels = ModelLabels(reader.model.config.id2label or {})
        gold: list[Gold | None] = []
        for (text,), row in zip(given.inputs, given.rows, strict=True):
            extents, entities = read_entities(row, text, labels)
            if reader.tokenizer.is_fast:
                gold.append(TaggedWords(_with_first_tokens(reader, text, extents), entities))
            elif entities is None:
                gold.append(None)
            else:
                raise row.error("its tokenizer does not say where tokens lie, so tags cannot be scored. Remove them.")
        return gold


def _with_first_tokens(reader: TextReader, text: str, extents: Sequence[Extent]) -> tuple[Word, ...]:
    """Return each word with its first token, whose tag is the word's. A word that makes no token is left out."""
    offsets = reader.tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
    token_at = {}
    # Going backwards leaves the first of the tokens that share a character, as the bytes of one do.
    for token, (start, stop) in reversed(list(enumerate(offsets))):
        token_at.update(dict.fromkeys(range(start, stop), token))
    return tuple(Word(start, stop, token_at[start]) for start, stop in extents if start in token_at)


class MaskedText(_SpecialText):
    """Sentences with masks to fill in. A text that has none loses its middle word."""

    def builtin(self) -> Sequence[tuple[str, ...]]:
        return [(text,) for text in texts.SENTENCES]

    def item(self, reader: TextReader, parts: tuple[str, ...]) -> TextItem:
        mask = reader.tokenizer.mask_token
        # As a function, so that a backslash in the mask is not read as an escape.
        text = _MASK.sub(lambda _: mask, parts[0])
        return reader.item(text if mask in text else _mask_middle_word(text, mask))

    def notes(self, reader: TextReader, given: Texts) -> tuple[str, ...]:
        count = sum(not _MASK.search(text) and reader.tokenizer.mask_token not in text for (text,) in given.inputs)
        return (f"{count} of your inputs have no mask, so their middle word is masked",) if count else ()

    def read_with(self, reader: TextReader, own: Path | None) -> Samples:
        mask_id = reader.tokenizer.mask_token_id
        if mask_id is None:
            folder = reader.checkpoint.folder
            raise GateError(f"The tokenizer in {folder} has no mask_token. Set one, or name another `task`.")
        return replace(super().read_with(reader, own), mask_id=mask_id)

    def miniature_tokenizer(self, shared: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
        shared.add_special_tokens({"mask_token": "<mask>"})
        return shared


def _mask_middle_word(text: str, mask: str) -> str:
    """Return the text with a mask for its middle word. A text of one word, as in Chinese, loses a character."""
    words = list(re.finditer(r"\w+", text))
    if len(words) < 2:
        words = list(re.finditer(r"\S", text))
    middle = words[len(words) // 2]
    return text[: middle.start()] + mask + text[middle.end() :]
