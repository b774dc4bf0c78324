"""The user's own `inputs`: what identifies them, and a file of texts, pairs, or questions about images."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from exportgate.core.digests import file_digest, value_digest
from exportgate.core.errors import GateError
from exportgate.core.private import private
from exportgate.inputs.folders import FILE, no_such_file, tables_in, visible_files
from exportgate.inputs.rows import Row, is_rows, read_rows, require_few, unused

_TEXT, _QUERY = ("text", "prompt"), ("query", "question")
_TEXT_PAIR = (_TEXT, ("text_pair",))
# The names of a pair's first text, and of its second, which may be a list of passages.
_PAIRS = (
    _TEXT_PAIR,
    (_QUERY, ("passage", "document", "context", "answer", "passages", "documents", "text")),
    (("sentence1", "text1", "text_a", "question1"), ("sentence2", "text2", "text_b", "question2")),
    (("premise",), ("hypothesis",)),
)
_IMAGES = ("image", "images", "image_path", "file_names", *FILE)
_LONGEST_PATH = 1000
# What a model makes of pairs. Unless they are expected, `text` is a row's input, and a `query` beside it is a remark.
Pairs = Literal["never", "possible", "expected"]


@dataclass(frozen=True)
class Texts:
    # Each input: one text, or a pair.
    inputs: list[tuple[str, ...]]
    # The file and line of each.
    origins: list[str]
    notes: tuple[str, ...] = ()

    @property
    def with_origins(self) -> list[tuple[tuple[str, ...], str]]:
        return list(zip(self.inputs, self.origins, strict=True))


class Shown(NamedTuple):
    """A question about some images."""

    # Their paths.
    images: tuple[str, ...]
    question: str
    origin: str


def digest_inputs(path: Path, shown: bool = True) -> str:
    """With `shown`, also of the images that its tables name, which may lie anywhere."""
    if not path.exists():
        raise GateError(f"There is no {path}. `inputs` is relative to the matrix file.")
    files = set(visible_files(path)[0])
    digests = {file.relative_to(path).as_posix() + file.suffix: file_digest(file) for file in files}
    if shown:
        digests |= {name: file_digest(file) for name, file in dict(_named(path)).items() if file not in files}
    return value_digest(digests)


def _named(path: Path) -> Iterator[tuple[str, Path]]:
    """What is wrong with a table or a row is said when it is read."""
    with suppress(GateError):
        for row in (row for table in ([path] if is_rows(path) else tables_in(path)) for row in read_rows(table)):
            with suppress(GateError):
                yield from ((name, row.path.parent / name) for name in _images(row))


def read_texts(path: Path, pairs: Pairs = "never") -> Texts:
    """One text per line, or the text or the pair in each JSON line or row."""
    if path.is_dir():
        raise GateError(f"{path} is a folder, and this model reads text. Give a .txt, .jsonl or .csv file.")
    if path.suffix.lower() in (".json", ".xlsx", ".xls", ".ods", ".parquet", ".docx"):
        raise GateError(f"{path}: this kind of file is not read. Save it as .txt, .jsonl or .csv.")
    rows = read_rows(path)
    found = [(texts, row.origin) for row in rows for texts in _texts(row, pairs) if texts[0].strip()]
    inputs = [texts for texts, _ in found]
    if not inputs:
        raise GateError(f"{path} holds no prompts. Write one per line, or remove `inputs`.")
    require_few(len(inputs), path)
    dropped = pairs == "never" and any(row.get(["text_pair"]) for row in rows)
    notes = tuple(note + " (this model takes no pairs)" * dropped for note in unused(rows))
    if not is_rows(path):
        notes = tuple(_misnamed(path, [texts[0] for texts in inputs]))
    return Texts(inputs, [origin for _, origin in found], notes)


def read_shown(table: Path, home: Path) -> tuple[list[Shown], tuple[str, ...]]:
    """Each row's images, by their paths from `home`, with its question. Then notes."""
    found, question = [], (*_TEXT, *_QUERY)
    require_few(len(rows := read_rows(table)), table)
    for row in rows:
        names = tuple((table.parent.relative_to(home) / name).as_posix() for name in _images(row))
        text = row.take(question).strip() if row.get(question) is not None or not names else ""
        found.append(Shown(names, text, row.origin))
    return found, tuple(unused(rows))


def _texts(row: Row, pairs: Pairs) -> list[tuple[str, ...]]:
    """Its pairs, or else its one text: a row may leave the second empty."""
    plain = row.key(_TEXT)
    spellings = () if pairs == "never" else [_TEXT_PAIR] if plain and pairs == "possible" else _PAIRS
    present = [(firsts, key) for firsts, seconds in spellings if row.key(firsts) and (key := row.key(seconds))]
    for firsts, key in present:
        seconds = value if isinstance(value := row.values[key], list) else [value]
        if seconds and all(isinstance(text, str) and text.strip() for text in [row.get(firsts), *seconds]):
            row.used.add(key)
            return [(row.take(firsts), row.checked(str(second))) for second in seconds]
    cure = " This model takes no pairs." if pairs == "never" else " For a pair, add text_pair."
    return [(row.take(present[0][0] if present and not plain else _TEXT, cure),)]


def _misnamed(path: Path, lines: Sequence[str]) -> Iterator[str]:
    """Such lines may be meant as they are, so they are only remarked on."""
    if len(lines) > 1 and all("\t" in line.strip() for line in lines[:2]):
        yield f"{path.name} looks like a table, and each line is read whole: name it .tsv"
    elif all(line.startswith('{"') and line.rstrip().endswith("}") for line in lines):
        yield f"{path.name} looks like JSON lines, and each line is read whole: name it .jsonl"


def _images(row: Row) -> Iterator[str]:
    """Their paths from the table's folder, as the disk spells them."""
    value, cure = row.get(_IMAGES) or [], "Give the path of a file, from the folder that the table is in."
    row.used.update(filter(None, [row.key(_IMAGES)]))
    for name in value if isinstance(value, list) else [value]:
        if not isinstance(name, str):
            raise row.error('an image is not a path. Write {"image": "cat.jpg"}.')
        if name.startswith("data:") or len(name) > _LONGEST_PATH:
            start = private(f"{name[:30]!r}...", instead="this")
            raise row.error(f"{start} is an image's data, or too long to be a path. Save the image. {cure}")
        if name := name.strip().replace("\\", "/"):
            spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
            # Path.is_file raises for a name that is too long.
            if not (there := [each for each in spellings if os.path.isfile(row.path.parent / each)]):  # noqa: PTH113
                raise row.error(f"{no_such_file(name)}. {cure}")
            yield there[0]
