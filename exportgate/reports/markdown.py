"""summary.md: the summary for a pull request."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from exportgate.core.escaping import map_texts
from exportgate.core.private import in_public
from exportgate.reports import grid
from exportgate.reports.causes import Cause, causes, undecided_lines
from exportgate.reports.cell import CellReport, Report
from exportgate.reports.headline import headline
from exportgate.reports.label_table import label_rows
from exportgate.reports.notes import notes, score_lines
from exportgate.reports.recommendation import recommendations
from exportgate.reports.upgrade_text import upgrade_lines

# Characters that are markup or a mention, an underscore at the edge of a word, and what makes an address a link.
_MARKUP = re.compile(r"[\\`*\[\]|~$@#]|(?<!\w)_|_(?!\w)|:(?=//)|(?<=www)\.")


def summary(report: Report) -> str:
    """Return summary.md. It is published, so it quotes no input and holds no absolute path."""
    # Only the whole messages tell one cause from another.
    found_causes = causes(report.cells)
    report = replace(report, cells=[_published(cell) for cell in report.cells])
    report, found_causes = map_texts((report, found_causes), lambda text: in_public(text, Path.cwd()))
    cells = report.cells
    lines = [f"## exportgate. {plain(headline(report))}", ""]
    lines += _bullets([*report.problems, *undecided_lines(cells), *recommendations(cells)])
    lines += _table([grid.HEADER, *map(grid.row, cells)])
    for cause in found_causes:
        lines += _failure_section(cause)
    for of_model in grid.by_model(cells).values():
        lines += _table(label_rows(of_model, brief=True))
    lines += _bullets([*score_lines(cells), *upgrade_lines(cells), *notes(report)])
    return "\n".join(lines)


def _published(cell: CellReport) -> CellReport:
    """Return a copy of a cell that has the public message of each check."""
    return replace(cell, outcomes=[replace(outcome, message=outcome.public_message) for outcome in cell.outcomes])


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table whose first row is its header, and a blank line. With no rows, there are none."""
    if not rows:
        return []
    header, *body = rows
    return [_table_row(header), "|---" * len(header) + "|", *map(_table_row, body), ""]


def _table_row(texts: Iterable[str]) -> str:
    return "| " + " | ".join(map(plain, texts)) + " |"


def _bullets(lines: Sequence[str]) -> Iterator[str]:
    """Yield the terminal's lines as a list, in which those that it indents are nested, and a blank line."""
    for line in lines:
        indent = "  " if line.startswith(" ") else ""
        yield f"{indent}- {plain(in_public(line))}"
    if lines:
        yield ""


def _failure_section(cause: Cause) -> list[str]:
    outcome = cause.outcome
    heading = f"### {plain(cause.cell.id)}: {plain(outcome.check)}, {outcome.status}"
    lines = [heading, "", f"<pre>{_preformatted(outcome.public_message)}</pre>", ""]
    if cause.others:
        lines += [plain(cause.others_line), ""]
    return lines


def plain(text: str) -> str:
    """Return a text on one line, with nothing that Markdown would take for markup or make into a link."""
    on_one_line = " ".join(text.split())
    return _MARKUP.sub(r"\\\g<0>", html.escape(on_one_line, quote=False))


def _preformatted(text: str) -> str:
    return html.escape(text, quote=False).replace("`", "&#96;")
