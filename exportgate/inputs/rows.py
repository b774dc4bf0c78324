"""The rows of a user's file: lines of text, JSON lines, or a table."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from exportgate.core.errors import GateError
from exportgate.core.files import parsed, read_text
from exportgate.inputs.cells import parsed_cell
from exportgate.inputs.tables import MOST_TEXT_BYTES, is_table, read_records, without_title

MOST_INPUTS = 10_000
MOST_CHARACTERS = 1_000_000
# The names that a field may have, in lower case and in order of preference.
TEXT_FIELDS = ("text", "prompt", "sentence")
QUERY_FIELDS = ("query", "question")
FILE_FIELDS = ("file_name", "file", "filename", "path")
# A table's header has one of these names, whatever the task.
_SIGNS_OF_A_HEADER = (
    *(*TEXT_FIELDS, *QUERY_FIELDS, *FILE_FIELDS),
    *("sentence1", "text1", "text_a", "question1", "premise", "anchor", "tokens", "words"),
    *("image", "images", "image_path", "file_names"),
)
_ABOUT_TITLES = "The first line must be the header, so remove any title above it."
# Some rows may hold no input, so a file may have this many rows for each input that is allowed.
_ROWS_PER_INPUT = 10
_MOST_FIELDS_IN_A_NOTE = 20
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Row:
    """One row of a file, with its fields by name. It records which of them have been used."""

    path: Path
    line: int
    values: Mapping[str, object]
    used: set[str] = field(default_factory=set)

    @property
    def origin(self) -> str:
        """Where the row is, as published files name it."""
        return f"{self.path.name}, line {self.line}"

    def error(self, message: str) -> GateError:
        """Return an error that points to this row."""
        return GateError(f"{self.path}, line {self.line}: {message}")

    def key(self, names: Sequence[str]) -> str | None:
        """Return the first of these names that the row has, as the file spells it."""
        spellings = {key.strip().lower(): key for key in self.values}
        return next((spellings[name] for name in names if name in spellings), None)

    def get(self, names: Sequence[str]) -> object:
        """Return the value under the first of these names, or None. This does not count as using it."""
        key = self.key(names)
        return self.values[key] if key else None

    def take(self, names: Sequence[str], advice: str = "") -> str:
        """Return the text under the first of these names, and mark it as used. With none, raise, adding `advice`."""
        key = self.key(names)
        value = self.get(names)
        if key and isinstance(value, str):
            self.used.add(key)
            return self.checked(value)
        if is_table(self.path):
            lack = f"no column is named {' or '.join(names[:2])}"
            raise GateError(f"{self.path}: {lack}. Add a header with one.{advice} {_ABOUT_TITLES}")
        raise self.error(f'there is no {names[0]}. Write {{"{names[0]}": "..."}}.{advice}')

    def structure(self, names: Sequence[str]) -> object:
        """Return a value as `get` does, with a list or an object in a table's cell parsed. A blank one is None."""
        value = self.get(names)
        if not isinstance(value, str):
            return value
        if not value.strip():
            return None
        return parsed_cell(value) if is_table(self.path) else value

    def take_structure(self, names: Sequence[str]) -> object:
        """Return a value as `structure` does, and mark it as used."""
        if key := self.key(names):
            self.used.add(key)
        return self.structure(names)

    def take_list(self, names: Sequence[str]) -> list[object]:
        """Return the values in a list, as `take_structure` reads it. A lone value is a list of one."""
        value = self.take_structure(names)
        if value is None:
            return []
        return value if isinstance(value, list) else [value]

    def checked(self, text: str) -> str:
        """Return a text from this row as it is, and raise if it is too long or is not valid Unicode."""
        if len(text) > MOST_CHARACTERS:
            raise self.error(f"an input has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}. Cut it.")
        if half := _SURROGATE.search(text):
            raise self.error(f"{half[0]!a} is half of a character, such as an emoji that was cut in two. Remove it.")
        return text


def refuse_too_many(count: int, path: Path) -> None:
    """Raise an error if `count` inputs are more than one file or folder may hold."""
    if count > MOST_INPUTS:
        raise GateError(f"{path} holds more than {MOST_INPUTS:,} inputs, which is the limit. Give a sample of them.")


def has_fields(path: Path) -> bool:
    """Return whether a path is a file of JSON lines or a table, whose rows have named fields."""
    return path.is_file() and path.suffix.lower() in (".jsonl", ".ndjson", ".csv", ".tsv")


def read_rows(path: Path) -> list[Row]:
    """Return a file's rows that are not blank. A line of plain text is a row with the one field `text`."""
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise GateError(f"{path} is over {MOST_TEXT_BYTES // 10**6} MB, which is the limit. Give a sample of it.")
    text = read_text(path)
    if is_table(path):
        all_rows = _table_rows(path, text)
    elif has_fields(path):
        all_rows = map(_parsed_as_json, _plain_rows(path, text))
    else:
        all_rows = _plain_rows(path, text)
    # One row past the limit is enough to refuse the file.
    rows = list(itertools.islice(all_rows, _ROWS_PER_INPUT * MOST_INPUTS + 1))
    refuse_too_many(math.ceil(len(rows) / _ROWS_PER_INPUT), path)
    return rows


def unused_field_notes(rows: Sequence[Row]) -> tuple[str, ...]:
    """Return a note of the fields that hold something which was not used, if there are any."""
    ever_used = {key for row in rows for key in row.used}
    unused = []
    for row in rows:
        for key, value in row.values.items():
            if key not in row.used and value not in ("", None):
                unused.append(key)
    names = []
    for key in dict.fromkeys(unused):
        name = key if key and key.isprintable() else ascii(key)
        names.append(f"{name} in some rows" if key in ever_used else name)
    if not names:
        return ()
    listed = "; ".join(names[:_MOST_FIELDS_IN_A_NOTE])
    if len(names) > _MOST_FIELDS_IN_A_NOTE:
        listed += f"; and {len(names) - _MOST_FIELDS_IN_A_NOTE} more"
    return (f"not used from {rows[0].path.name}: {listed}",)


def _plain_rows(path: Path, text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield Row(path, number, {"text": line})


def _parsed_as_json(row: Row) -> Row:
    """Return a plain row with the fields that its line holds: an object, a pair of texts, or one text."""
    try:
        value = parsed(json.loads, str(row.values["text"]))
    except ValueError as error:
        raise row.error(f"this is not JSON that can be read ({error}). Write one object per line.") from None
    if isinstance(value, dict):
        return replace(row, values=value)
    if isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value):
        return replace(row, values={"text": value[0], "text_pair": value[1]})
    return replace(row, values={"text": value})


def _table_rows(path: Path, text: str) -> Iterator[Row]:
    records = read_records(path, without_title(path, text, _SIGNS_OF_A_HEADER))
    header = next(records, None)
    columns = _column_names(header.cells) if header else []
    for line, cells in records:
        # A short row's last cells are empty.
        values = dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False))
        row = Row(path, line, values)
        if any(cell.strip() for cell in cells[len(columns) :]):
            has_header = any(name.lower() in _SIGNS_OF_A_HEADER for name in columns)
            cure = "Put the text in double quotes." if has_header else _ABOUT_TITLES
            raise row.error(f"more fields than the header. {cure}")
        yield row


def _column_names(header: list[str]) -> list[str]:
    """Return the names in a header. A column with no name, or with that of an earlier one, gets its number."""
    names: dict[str, str] = {}
    for number, cell in enumerate(header, 1):
        name = cell.strip()
        if not name or name.lower() in names:
            name = f"column {number}"
        names[name.lower()] = name
    return list(names.values())
