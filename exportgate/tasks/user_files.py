"""The user's own `inputs`: a file of texts, or a folder."""

import csv
import io
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from exportgate.core.digests import file_digest, value_digest
from exportgate.core.errors import GateError
from exportgate.core.files import read_text

MOST_INPUTS, MOST_TEXT_BYTES = 10_000, 64_000_000
_TEXT = ("text", "prompt")
_TABLES = ("metadata.csv", "metadata.jsonl", "transcripts.csv", "transcripts.jsonl")
_FILE, _TRANSCRIPT = ("file_name", "file", "filename", "path"), ("text", "transcript", "transcription")
_QUERY, _TEXT_PAIR = ("query", "question"), (_TEXT, ("text_pair",))
# The names of a pair's first text, and of its second, which may be a list of passages.
_PAIRS = (
    _TEXT_PAIR,
    (_QUERY, ("passage", "document", "context", "answer", "passages", "documents", "text")),
    (("sentence1", "text1", "text_a", "question1"), ("sentence2", "text2", "text_b", "question2")),
    (("premise",), ("hypothesis",)),
)
_IMAGES = ("image", "images", "image_path", "file_names", *_FILE)
# A question's images, by their paths, and its text.
Shown = tuple[tuple[str, ...], str]
# What a model makes of pairs. Unless they are expected, `text` is a row's input, and a `query` beside it is a remark.
Pairs = Literal["never", "possible", "expected"]


@dataclass(frozen=True)
class Texts:
    # Each input: one text, or a pair.
    inputs: list[tuple[str, ...]]
    # Each row's `text` alone. A baseline that has no answers to pairs has answers to these.
    alone: list[str]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Row:
    """A JSON line or a table's row, which keeps track of the fields that have been read."""

    path: Path
    line: int
    values: Mapping[str, object]
    used: set[str] = field(default_factory=set)

    def key(self, names: Sequence[str]) -> str | None:
        keys = {key.strip().lower(): key for key in self.values}
        return next((keys[name] for name in names if name in keys), None)

    def get(self, names: Sequence[str]) -> object:
        return self.values[key] if (key := self.key(names)) else None

    def take(self, names: Sequence[str], more: str = "") -> str:
        if (key := self.key(names)) and isinstance(value := self.values[key], str):
            self.used.add(key)
            return value
        if _is_table(self.path):
            raise GateError(f"{self.path}: no column is named {' or '.join(names[:2])}. Add a header with one.{more}")
        raise GateError(f'{self.path}, line {self.line}: there is no {names[0]}. Write {{"{names[0]}": "..."}}.{more}')

    def images(self) -> list[str]:
        value = self.get(_IMAGES) or []
        names = value if isinstance(value, list) else [value]
        if not all(isinstance(name, str) for name in names):
            raise GateError(f'{self.path}, line {self.line}: an image is not a path. Write {{"image": "cat.jpg"}}.')
        self.used.update(filter(None, [self.key(_IMAGES)]))
        return [name.strip().replace("\\", "/") for name in map(str, names) if name.strip()]

    def texts(self, pairs: Pairs) -> list[tuple[str, ...]]:
        """Its pairs, or else its one text: a row may leave the second empty."""
        plain = self.key(_TEXT)
        spellings = () if pairs == "never" else [_TEXT_PAIR] if plain and pairs == "possible" else _PAIRS
        present = [(firsts, key) for firsts, seconds in spellings if self.key(firsts) and (key := self.key(seconds))]
        for firsts, key in present:
            seconds = value if isinstance(value := self.values[key], list) else [value]
            if seconds and all(isinstance(text, str) and text.strip() for text in [self.get(firsts), *seconds]):
                self.used.add(key)
                return [(self.take(firsts), str(second)) for second in seconds]
        cure = " This model takes no pairs." if pairs == "never" else " For a pair, add text_pair."
        return [(self.take(present[0][0] if present and not plain else _TEXT, cure),)]


def visible_files(path: Path) -> list[Path]:
    """The file itself, or those under a folder, without what file managers and archivers leave there."""
    if path.is_file():
        return [path]
    found = sorted(file for file in path.rglob("*") if file.is_file())
    return [f for f in found if not any(part.startswith((".", "__MACOSX")) for part in f.relative_to(path).parts)]


def digest_inputs(path: Path) -> str:
    if not path.exists():
        raise GateError(f"There is no {path}. `inputs` is relative to the matrix file.")
    files = visible_files(path)
    # A transcript may lie beside each input.
    require_few(len(files) // 2, path)
    digests = {file.relative_to(path).as_posix() + file.suffix: file_digest(file) for file in files}
    with suppress(GateError, OSError):
        # A table may name images that lie anywhere. What is wrong with it is said when it is read.
        for table in [path] if is_rows(path) else tables_in(path):
            names = (name for row in _read_rows(table) for name in row.images())
            named = {name: file for name in names if (file := table.parent / name) not in files and file.is_file()}
            digests |= {name: file_digest(file) for name, file in named.items()}
    return value_digest(digests)


def require_few(count: int, path: Path) -> None:
    if count > MOST_INPUTS:
        raise GateError(f"{path} holds more than {MOST_INPUTS:,} inputs, which is the limit. Give a sample of them.")


def read_texts(path: Path, pairs: Pairs = "never") -> Texts:
    """One text per line, or the text or the pair in each JSON line or row."""
    if path.is_dir():
        raise GateError(f"{path} is a folder, and this model reads text. Give a .txt, .jsonl or .csv file.")
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise GateError(f"{path} is over {MOST_TEXT_BYTES // 10**6} MB, which is the limit. Give a sample of it.")
    if path.suffix.lower() in (".json", ".xlsx", ".xls", ".ods", ".parquet", ".docx"):
        raise GateError(f"{path}: this kind of file is not read. Save it as .txt, .jsonl or .csv.")
    if is_rows(path):
        rows = _read_rows(path)
    else:
        rows = [_Row(path, number, {"text": line}) for number, line in enumerate(read_text(path).split("\n"), 1)]
    inputs = [texts for row in rows for texts in row.texts(pairs)]
    if not (inputs := [texts for texts in inputs if texts[0].strip()]):
        raise GateError(f"{path} holds no prompts. Write one per line, or remove `inputs`.")
    require_few(len(inputs), path)
    dropped = pairs == "never" and any(row.get(["text_pair"]) for row in rows)
    notes = tuple(note + " (this model takes no pairs)" * dropped for note in _unused(rows))
    return Texts(inputs, [text for row in rows if isinstance(text := row.get(_TEXT), str) and text.strip()], notes)


def read_folder(
    path: Path, suffixes: Collection[str], transcribed: bool = True
) -> tuple[dict[Path, str | None], tuple[str, ...]]:
    """Files with their transcripts, and notes. A transcript is in a .txt file of the same name, or in a table."""
    present = visible_files(path)
    files = [file for file in present if file.suffix.lower() in suffixes]
    if not files:
        raise GateError(f"{path} holds no {', '.join(suffixes)} files. Give a folder that does, or remove `inputs`.")
    require_few(len(files), path)
    beside = {file.with_suffix(""): file for file in present if file.suffix.lower() == ".txt"}
    found = {file: read_text(text).strip() if (text := beside.get(file.with_suffix(""))) else None for file in files}
    notes = list[str]()
    for table in tables_in(path):
        for row in (rows := _read_rows(table)):
            if (file := table.parent / (name := row.take(_FILE)).strip().replace("\\", "/")) not in found:
                raise GateError(
                    f"{table}, line {row.line}: there is no file {name!r}. Correct the name, or remove the row."
                )
            if transcribed:
                found[file] = row.take(_TRANSCRIPT).strip()
        notes += _unused(rows)
    return found, tuple(dict.fromkeys(notes))


def is_rows(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".jsonl", ".ndjson", ".csv", ".tsv")


def tables_in(path: Path) -> list[Path]:
    return [file for file in visible_files(path) if file.name.lower() in _TABLES]


def read_shown(table: Path, home: Path) -> tuple[list[Shown], tuple[str, ...]]:
    """Each row's images, by their paths from `home`, with its question. Then notes."""
    found, question = [], (*_TEXT, *_QUERY)
    require_few(len(rows := _read_rows(table)), table)
    for row in rows:
        if absent := [name for name in row.images() if not (table.parent / name).is_file()]:
            cure = "Give the path of a file, from the folder that the table is in."
            raise GateError(f"{table}, line {row.line}: there is no file {absent[0][:80]!r}. {cure}")
        names = tuple((table.parent.relative_to(home) / name).as_posix() for name in row.images())
        found.append((names, row.take(question).strip() if row.get(question) is not None or not names else ""))
    return found, tuple(_unused(rows))


def _unused(rows: Sequence[_Row]) -> Iterator[str]:
    """A note of the fields that hold something that was not read."""
    used = {key for row in rows for key in row.used}
    left = {k: None for row in rows for k, value in row.values.items() if k not in row.used and value not in ("", None)}
    if names := [(key if key.isprintable() and key else ascii(key)) + " in some rows" * (key in used) for key in left]:
        yield f"not used from {rows[0].path.name}: {'; '.join(names)}"


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def _read_rows(path: Path) -> list[_Row]:
    return list(_table(path) if _is_table(path) else _json_lines(path))


def _json_lines(path: Path) -> Iterator[_Row]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except ValueError as error:
            raise GateError(f"{path}, line {number}: this is not JSON ({error}). Write one object per line.") from None
        if isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value):
            value = {"text": value[0], "text_pair": value[1]}
        yield _Row(path, number, value if isinstance(value, dict) else {"text": value})


def _table(path: Path) -> Iterator[_Row]:
    text = read_text(path)
    header = next((line for line in text.split("\n") if line.strip()), "")
    # Excel names its separator in a line of its own.
    declared = header.lower().startswith("sep=") and len(header) == 5
    delimiter = header[4] if declared else max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=header.count)
    csv.field_size_limit(MOST_TEXT_BYTES)
    rows = csv.reader(
        io.StringIO(text.replace(header, "", declared)), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    filled = (row for row in rows if any(map(str.strip, row)))
    try:
        names = list[str]()
        for number, name in enumerate(map(str.strip, next(filled, [])), 1):
            names.append(name if name and name.lower() not in map(str.lower, names) else f"column {number}")
        for row in filled:
            if any(row[len(names) :]):
                raise GateError(
                    f"{path}, line {rows.line_num}: more fields than the header. Put the text in double quotes."
                )
            yield _Row(path, rows.line_num, dict.fromkeys(names, "") | dict(zip(names, row, strict=False)))
    except csv.Error as error:
        raise GateError(f'{path}, line {rows.line_num}: {error}. Write a " inside quoted text as "".') from None
