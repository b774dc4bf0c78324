"""The rows of a user's file: lines of text, JSON lines, or a table."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from exportgate.core.errors import GateError
from exportgate.core.files import parsed, read_text

MOST_INPUTS, MOST_TEXT_BYTES, MOST_CHARACTERS = 10_000, 64_000_000, 1_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")
# A table's cells, after the line that they end on.
_Cells = tuple[int, list[str]]


@dataclass(frozen=True)
class Row:
    """It keeps track of the fields that have been read."""

    path: Path
    line: int
    values: Mapping[str, object]
    used: set[str] = field(default_factory=set)

    @property
    def origin(self) -> str:
        return f"{self.path.name}, line {self.line}"

    def error(self, message: str) -> GateError:
        return GateError(f"{self.path}, line {self.line}: {message}")

    def key(self, names: Sequence[str]) -> str | None:
        keys = {key.strip().lower(): key for key in self.values}
        return next((keys[name] for name in names if name in keys), None)

    def get(self, names: Sequence[str]) -> object:
        return self.values[key] if (key := self.key(names)) else None

    def take(self, names: Sequence[str], more: str = "") -> str:
        if (key := self.key(names)) and isinstance(value := self.values[key], str):
            self.used.add(key)
            return self.checked(value)
        if _is_table(self.path):
            raise GateError(f"{self.path}: no column is named {' or '.join(names[:2])}. Add a header with one.{more}")
        raise self.error(f'there is no {names[0]}. Write {{"{names[0]}": "..."}}.{more}')

    def checked(self, text: str) -> str:
        if len(text) > MOST_CHARACTERS:
            raise self.error(f"an input has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}. Cut it.")
        if half := _SURROGATE.search(text):
            raise self.error(f"{half[0]!a} is half of a character, such as an emoji that was cut in two. Remove it.")
        return text


def require_few(count: int, path: Path) -> None:
    if count > MOST_INPUTS:
        raise GateError(f"{path} holds more than {MOST_INPUTS:,} inputs, which is the limit. Give a sample of them.")


def is_rows(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".jsonl", ".ndjson", ".csv", ".tsv")


def read_rows(path: Path) -> list[Row]:
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise GateError(f"{path} is over {MOST_TEXT_BYTES // 10**6} MB, which is the limit. Give a sample of it.")
    text = read_text(path)
    if _is_table(path):
        rows = _table(path, text)
    else:
        lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        fields = _json_fields if is_rows(path) else lambda row, line: {"text": line}
        rows = (Row(path, number, fields(Row(path, number, {}), line)) for number, line in lines)
    # Some rows may hold no input, so the exact count comes later.
    found = list(itertools.islice(rows, 10 * MOST_INPUTS + 1))
    require_few(-(-len(found) // 10), path)
    return found


def unused(rows: Sequence[Row]) -> Iterator[str]:
    """A note of the fields that hold something that was not read."""
    used = {key for row in rows for key in row.used}
    left = {k: None for row in rows for k, value in row.values.items() if k not in row.used and value not in ("", None)}
    if names := [(key if key.isprintable() and key else ascii(key)) + " in some rows" * (key in used) for key in left]:
        more = f"; and {len(names) - 20} more" * (len(names) > 20)
        yield f"not used from {rows[0].path.name}: {'; '.join(names[:20])}{more}"


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def _json_fields(place: Row, line: str) -> Mapping[str, object]:
    try:
        value = parsed(json.loads, line)
    except ValueError as error:
        raise place.error(f"this is not JSON that can be read ({error}). Write one object per line.") from None
    if isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value):
        return {"text": value[0], "text_pair": value[1]}
    return value if isinstance(value, dict) else {"text": value}


def _table(path: Path, text: str) -> Iterator[Row]:
    header = next((line for line in text.split("\n") if line.strip()), "")
    # Excel names its separator in a line of its own.
    declared = header.lower().startswith("sep=") and len(header) == 5
    delimiter = header[4] if declared else max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=header.count)
    text = text.replace(header, "", declared)
    rows = iter(_tabbed(path, text)) if delimiter == "\t" else _quoted(path, text, delimiter)
    names = dict[str, str]()
    for number, name in enumerate(map(str.strip, next(rows, (0, []))[1]), 1):
        name = name if name and name.lower() not in names else f"column {number}"
        names[name.lower()] = name
    for line, cells in rows:
        row = Row(path, line, dict.fromkeys(names.values(), "") | dict(zip(names.values(), cells, strict=False)))
        if any(map(str.strip, cells[len(names) :])):
            raise row.error("more fields than the header. Put the text in double quotes.")
        yield row


def _quoted(path: Path, text: str, delimiter: str) -> Iterator[_Cells]:
    """A cell keeps its leading spaces, unless a quote follows them or the header shows that they are layout."""
    csv.field_size_limit(MOST_TEXT_BYTES)
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    spaced, laid_out = csv.reader(io.StringIO(text), delimiter=delimiter), None
    try:
        for cells, kept in ((cells, next(spaced, [])) for cells in rows):
            if any(map(str.strip, cells)):
                laid_out = cells != kept if laid_out is None else laid_out
                if not laid_out and len(cells) == len(kept):
                    cells = [
                        whole if whole.lstrip(" ") == cell else cell for cell, whole in zip(cells, kept, strict=True)
                    ]
                yield rows.line_num, cells
    except csv.Error as error:
        raise GateError(f'{path}, line {rows.line_num}: {error}. Write a " inside quoted text as "".') from None


def _tabbed(path: Path, text: str) -> Iterable[_Cells]:
    """Spreadsheets quote a cell as in CSV, and other programs never do. Only the second kind has stray quotes."""
    lines = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    width = len(lines[0][1]) if lines else 0
    try:
        rows = list(_quoted(path, text, "\t"))
    except GateError:
        if any(len(cells) != width for _, cells in lines):
            raise
        return lines
    whole = {number for number, cells in lines if len(cells) == width > 1 and cells[0].strip()}
    for last, cells in rows:
        first = last - sum(cell.count("\n") for cell in cells)
        if first < last and whole.issuperset(range(first, last + 1)):
            raise GateError(
                f'{path}, line {first}: a " opens here and closes on line {last}, with whole rows between. '
                'Put each such text in double quotes, with its own " as "", or save the file as .jsonl.'
            )
    return rows
