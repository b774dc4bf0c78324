"""Splits a CSV or TSV file into cells, as spreadsheets and other programs write them."""

import csv
import io
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from exportgate.core.errors import GateError

# The size of the largest file that is read, and so of the largest cell.
MOST_TEXT_BYTES = 64_000_000
# Excel may name its separator in a first line, such as "sep=;".
_DECLARATION = "sep="
# The header is looked for in this many lines, blank ones included.
_MOST_TITLE_LINES = 10


class Record(NamedTuple):
    """The cells of one row, and the number of the line that it ends on."""

    line: int
    cells: list[str]


def is_table(path: Path) -> bool:
    """Return whether a file is named as a CSV or TSV file is."""
    return path.suffix.lower() in (".csv", ".tsv")


def without_title(path: Path, text: str, column_names: Collection[str]) -> str:
    """Return a table's text with any title above its header blanked, so that the rows keep their line numbers.

    A title is lines of one cell each. The header is the first line of several, if that has one of the `column_names`.
    """
    lines = text.split("\n", _MOST_TITLE_LINES)
    title: dict[int, str] = {}
    for number, line in enumerate(lines[:_MOST_TITLE_LINES]):
        # Inside quotes, a line may be the middle of a cell.
        if line.count('"') % 2:
            return text
        cells = _cells_in(line)
        if len(cells) > 1:
            break
        if cells and not line.lower().startswith(_DECLARATION):
            title[number] = cells[0]
    else:
        return text
    if not title or set(cells).isdisjoint(column_names):
        return text
    if not set(title.values()).isdisjoint(column_names):
        cure = "If the first is a title, remove it. If the second is an input, put it in double quotes."
        raise GateError(f"{path}: line {min(title) + 1} and line {number + 1} both look like the header. {cure}")
    declarations = [line if line.lower().startswith(_DECLARATION) else "" for line in lines[:number]]
    return "\n".join([*declarations, *lines[number:]])


def _cells_in(line: str) -> list[str]:
    """Return the cells of one line that are not blank, in lower case, by the delimiter that gives most."""
    csv.field_size_limit(MOST_TEXT_BYTES)
    readings = []
    for delimiter in ",;\t":
        cells = next(csv.reader([line.replace("\r", "")], delimiter=delimiter, skipinitialspace=True), [])
        readings.append([cell.strip().lower() for cell in cells if cell.strip(" ,;\t")])
    return max(readings, key=len)


def read_records(path: Path, text: str) -> Iterator[Record]:
    """Return the rows in the `text` of a table that are not blank, starting with its header."""
    first_line = next((line for line in text.split("\n") if line.strip()), "")
    if first_line.lower().startswith(_DECLARATION) and len(first_line) == len(_DECLARATION) + 1:
        delimiter = first_line[-1]
        text = text.replace(first_line, "", 1)
    else:
        # The one that the header has most of. On a tie, the one that the file's name suggests.
        candidates = "\t,;" if path.suffix.lower() == ".tsv" else ",;\t"
        delimiter = max(candidates, key=first_line.count)
    if delimiter == "\t":
        return iter(_tab_separated(path, text))
    return _with_csv_quoting(path, text, delimiter)


def _with_csv_quoting(path: Path, text: str, delimiter: str) -> Iterator[Record]:
    """Yield the rows that are not blank, by the rules of CSV for quotes.

    A cell keeps its leading spaces, unless a quote follows them, or the header has some too, as in `a, b, c`.
    """
    csv.field_size_limit(MOST_TEXT_BYTES)
    # The csv module sees a quote after spaces only if it drops those, so the text is read in both ways.
    trimming = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    keeping = csv.reader(io.StringIO(text), delimiter=delimiter)
    # Whether the spaces after a delimiter are only for looks. The header decides, so it is None until that is read.
    spaces_are_layout = None
    try:
        for cells in trimming:
            with_spaces = next(keeping, [])
            if not any(cell.strip() for cell in cells):
                continue
            if spaces_are_layout is None:
                spaces_are_layout = cells != with_spaces
            if not spaces_are_layout and len(cells) == len(with_spaces):
                cells = _restore_spaces(cells, with_spaces)
            yield Record(trimming.line_num, cells)
    except csv.Error as error:
        raise GateError(f'{path}, line {trimming.line_num}: {error}. Write a " inside quoted text as "".') from None


def _restore_spaces(cells: list[str], with_spaces: list[str]) -> list[str]:
    """Return each cell with its leading spaces, where those are all that the two readings differ in."""
    return [whole if whole.lstrip(" ") == cell else cell for cell, whole in zip(cells, with_spaces, strict=True)]


def _tab_separated(path: Path, text: str) -> Iterable[Record]:
    """Return a TSV's rows. Spreadsheets quote a cell as in CSV. Other programs never do, and may leave stray quotes."""
    unquoted = [Record(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    width = len(unquoted[0].cells) if unquoted else 0
    try:
        quoted = list(_with_csv_quoting(path, text, "\t"))
    except GateError:
        if any(len(record.cells) != width for record in unquoted):
            raise
        return unquoted
    if width > 1:
        whole_rows = {record.line for record in unquoted if len(record.cells) == width and record.cells[0].strip()}
        _refuse_rows_inside_quotes(path, quoted, whole_rows)
    return quoted


def _refuse_rows_inside_quotes(path: Path, records: list[Record], whole_rows: set[int]) -> None:
    """Refuse a record of several lines that could each be a row: two stray quotes may have joined them.

    `whole_rows` has the numbers of the lines that have as many cells as the header when quotes are ignored.
    """
    for last, cells in records:
        first = last - sum(cell.count("\n") for cell in cells)
        if first < last and whole_rows.issuperset(range(first, last + 1)):
            raise GateError(
                f'{path}, line {first}: a " opens here and closes on line {last}, with whole rows between. '
                'Put each such text in double quotes, with its own " as "", or save the file as .jsonl.'
            )
