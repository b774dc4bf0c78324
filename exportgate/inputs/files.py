"""A user's file of texts or pairs, and the digest that identifies any `inputs`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from exportgate.core.digests import file_digest, value_digest
from exportgate.core.errors import GateError
from exportgate.inputs.folders import list_files
from exportgate.inputs.image_questions import named_images
from exportgate.inputs.rows import (
    QUERY_FIELDS,
    TEXT_FIELDS,
    Row,
    has_fields,
    read_rows,
    refuse_too_many,
    unused_field_notes,
)

# Each way to write a pair: the names of its first text, and those of its second, which may be a list of passages.
_TEXT_PAIR_FIELDS = (TEXT_FIELDS, ("text_pair",))
_LIST_FIELDS = ("passages", "documents")
_PAIR_FIELDS = (
    _TEXT_PAIR_FIELDS,
    (QUERY_FIELDS, ("passage", "document", "context", "answer", *_LIST_FIELDS, "text")),
    (("sentence1", "text1", "text_a", "question1"), ("sentence2", "text2", "text_b", "question2")),
    (("premise",), ("hypothesis",)),
)
# A query with its relevant passages and others, as data for training and testing embedders has it.
ANCHOR_FIELDS = (*QUERY_FIELDS, "anchor")
POSITIVE_FIELDS = ("positive", "positives", "pos")
_NEGATIVE_FIELDS = ("negative", "negatives", "neg")
# A text that is split into words, as data for taggers has it.
WORD_FIELDS = ("tokens", "words")
ANSWER_FIELDS = ("answers", "answer", "expected", "target")
_UNREAD_SUFFIXES = (".json", ".xlsx", ".xls", ".ods", ".parquet", ".docx")
# Whether a model takes pairs. A row with `query` and `text` is a pair only where pairs are "expected". Otherwise its
# `text` is the input, and its `query` is noted as unused.
Pairs = Literal["never", "possible", "expected"]


@dataclass(frozen=True)
class Texts:
    """The inputs in a file of text."""

    # Each input: one text, or a pair.
    inputs: list[tuple[str, ...]]
    # The row that each is from. A query with several passages is several inputs from one row.
    rows: list[Row]
    pairs: Pairs = "never"

    @property
    def origins(self) -> list[str]:
        """The file and line of each input."""
        return [row.origin for row in self.rows]

    @property
    def by_row(self) -> list[tuple[Row, list[tuple[str, ...]]]]:
        """Each row, with the inputs that are from it."""
        groups: dict[int, tuple[Row, list[tuple[str, ...]]]] = {}
        for parts, row in zip(self.inputs, self.rows, strict=True):
            groups.setdefault(row.line, (row, []))[1].append(parts)
        return list(groups.values())

    @property
    def notes(self) -> tuple[str, ...]:
        """Notes of what the file holds that has not been used. Read any labels first, which uses their fields."""
        if not self.rows:
            return ()
        path = self.rows[0].path
        if not has_fields(path):
            return _wrong_suffix_notes(path, [parts[0] for parts in self.inputs])
        notes = unused_field_notes(self.rows)
        if self.pairs == "never" and any(row.get(["text_pair"]) for row in self.rows):
            return tuple(f"{note} (this model takes no pairs)" for note in notes)
        return notes

    @property
    def with_origins(self) -> list[tuple[tuple[str, ...], str]]:
        """Each input beside its origin."""
        return list(zip(self.inputs, self.origins, strict=True))

    @property
    def has_pairs(self) -> bool:
        """Whether any input is a pair."""
        return any(len(parts) == 2 for parts in self.inputs)


def digest_inputs(path: Path, with_images: bool = True) -> str:
    """Return a digest of a file or a folder. `with_images` adds the images that its rows name, wherever they lie."""
    if not path.exists():
        raise GateError(f"There is no {path}. `inputs` is relative to the matrix file.")
    files = set(list_files(path).files)
    # A lone file's relative path is ".", and its suffix decides how it is read.
    digests = {file.relative_to(path).as_posix() + file.suffix: file_digest(file) for file in files}
    if with_images:
        for name, image in named_images(path).items():
            if image not in files:
                digests[name] = file_digest(image)
    return value_digest(digests)


def read_texts(path: Path | None, pairs: Pairs = "never") -> Texts:
    """Return the text on each line of a file, or the text or pairs in each row. With no file, there are none."""
    if path is None:
        return Texts([], [])
    if path.is_dir():
        raise GateError(f"{path} is a folder, and this model reads text. Give a .txt, .jsonl or .csv file.")
    if path.suffix.lower() in _UNREAD_SUFFIXES:
        raise GateError(f"{path}: this kind of file is not read. Save it as .txt, .jsonl or .csv.")
    inputs = []
    rows = []
    for row in read_rows(path):
        for parts in _inputs_in(row, pairs):
            if parts[0].strip():
                inputs.append(parts)
                rows.append(row)
    if not inputs:
        raise GateError(f"{path} holds no prompts. Write one per line, or remove `inputs`.")
    refuse_too_many(len(inputs), path)
    return Texts(inputs, rows, pairs)


def _inputs_in(row: Row, pairs: Pairs) -> list[tuple[str, ...]]:
    """Return a row's pairs, or else its one text: a row may leave the second text empty."""
    if pairs != "never" and row.key(POSITIVE_FIELDS) and row.key(ANCHOR_FIELDS):
        query = row.take(ANCHOR_FIELDS)
        return [(query, passage) for passage in [*texts_in(row, POSITIVE_FIELDS), *texts_in(row, _NEGATIVE_FIELDS)]]
    present = _pair_fields_in(row, pairs)
    for first_names, second_key in present:
        value = row.structure(_LIST_FIELDS) if second_key == row.key(_LIST_FIELDS) else row.values[second_key]
        seconds = value if isinstance(value, list) else [value]
        if seconds and all(isinstance(text, str) and text.strip() for text in [row.get(first_names), *seconds]):
            row.used.add(second_key)
            return [(row.take(first_names), row.checked(str(second))) for second in seconds]

    names: tuple[str, ...] = TEXT_FIELDS
    if not row.key(TEXT_FIELDS):
        if present:
            # The row has a pair's fields with no second text, so its first text is the input.
            names, _ = present[0]
        elif row.key(WORD_FIELDS):
            return [(" ".join(words_in(row)),)]
        elif row.key(QUERY_FIELDS) and row.key(ANSWER_FIELDS):
            names = QUERY_FIELDS
    advice = " This model takes no pairs." if pairs == "never" else " For a pair, add text_pair."
    return [(row.take(names, advice),)]


def texts_in(row: Row, names: Sequence[str]) -> list[str]:
    """Return the text, or the texts in the list, that a row has under one of these names, without blank ones."""
    texts = []
    for value in row.take_list(names):
        if not isinstance(value, str):
            raise row.error(f"{row.key(names)} must be a text, or a list of texts.")
        if value.strip():
            texts.append(row.checked(value))
    return texts


def words_in(row: Row) -> list[str]:
    """Return the words of a row that is split into them: a list, or one text with spaces between them."""
    value = row.take_structure(WORD_FIELDS) or []
    words = value.split() if isinstance(value, str) else value
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise row.error(f'{row.key(WORD_FIELDS)} must be a list of words, such as ["Ada", "left"].')
    return [row.checked(word) for word in words]


def _pair_fields_in(row: Row, pairs: Pairs) -> list[tuple[tuple[str, ...], str]]:
    """Return each way in which a row's fields could be a pair: the first text's names, and the second's key."""
    if pairs == "never":
        return []
    spellings = (_TEXT_PAIR_FIELDS,) if pairs == "possible" and row.key(TEXT_FIELDS) else _PAIR_FIELDS
    present: list[tuple[tuple[str, ...], str]] = []
    for first_names, second_names in spellings:
        second_key = row.key(second_names)
        if second_key and row.key(first_names):
            present.append((first_names, second_key))
    return present


def _wrong_suffix_notes(path: Path, lines: Sequence[str]) -> tuple[str, ...]:
    """Return a note if plain lines look like a table or JSON. It is no error, since they may be meant as they are."""
    if len(lines) > 1 and all("\t" in line.strip() for line in lines[:2]):
        return (f"{path.name} looks like a table, and each line is read whole: name it .tsv",)
    if all(line.startswith('{"') and line.rstrip().endswith("}") for line in lines):
        return (f"{path.name} looks like JSON lines, and each line is read whole: name it .jsonl",)
    return ()
