"""summary.md: the summary for a pull request."""

import html
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from exportgate.core.escaping import map_texts
from exportgate.core.private import in_public, public_path
from exportgate.reports import grid
from exportgate.reports.cell import CellReport, Report
from exportgate.reports.label_table import FEW_CLASSES, label_rows
from exportgate.verdict.decision import EXIT_OK, Result
from exportgate.verdict.outcome import Status

# By pytest's exit code. Any other is a failure.
_ENDINGS = {0: "Passed", 2: "Interrupted", 4: "Wrong matrix or option", 5: "Not proven"}
# Characters that are markup or a mention, an underscore at the edge of a word, and what makes an address a link.
_MARKUP = re.compile(r"[\\`*\[\]|~$@#]|(?<!\w)_|_(?!\w)|:(?=//)|(?<=www)\.")


def headline(report: Report) -> str:
    """Return how a run ended in one line, such as "Passed: 2 passed; 1 check accepted"."""
    counts = Counter(cell.verdict.result for cell in report.cells)
    ending = _ENDINGS.get(report.exit_code, "Failed")
    if report.exit_code == EXIT_OK and counts and not counts[Result.PASSED]:
        ending = "Nothing judged"
    cells = ", ".join(f"{count} {result}" for result, count in counts.items()) or "no cells"
    parts = [f"{ending}: {cells}"]
    for status in (Status.INCONCLUSIVE, Status.ACCEPTED):
        count = sum(len(cell.having(status)) for cell in report.cells)
        if count:
            parts.append(f"{count} {'check' if count == 1 else 'checks'} {status}")
    return "; ".join(parts)


def remarks(report: Report) -> Iterator[str]:
    """Yield the lines about a whole run that go below its table."""
    yield from report.problems
    yield from grid.verdict_lines(report.cells)
    if report.shard:
        yield f"This is shard {report.shard.index} of {report.shard.count}."
    if any(cell.is_miniature for cell in report.cells):
        yield grid.MINIATURES
    yield from grid.left_out_lines(report.left_out, width=sys.maxsize)


def summary(report: Report) -> str:
    """Return summary.md. It is published, so it quotes no input and holds no absolute path."""
    report = replace(report, cells=[_published(cell) for cell in report.cells])
    report = map_texts(report, lambda text: in_public(text, Path.cwd()))
    lines = [f"## exportgate. {plain(headline(report))}", ""]
    lines += _table([grid.HEADER, *map(grid.row, report.cells)])
    for cells in grid.by_model(report.cells).values():
        lines += _table(label_rows(cells, FEW_CLASSES))
    lines += _bullets(report)
    for cell in report.cells:
        lines += _failure_sections(cell)
    return "\n".join(lines) + "\n"


def _published(cell: CellReport) -> CellReport:
    """Return a copy of a cell that has the public message of each check, and the public path of its files."""
    outcomes = [replace(outcome, message=outcome.public_message) for outcome in cell.outcomes]
    about = dict(cell.about)
    artifact = about["artifact"]
    if artifact:
        about["artifact"] = {**artifact, "path": public_path(artifact["path"])}
    if "endpoint" in about:
        about["endpoint"] = {**about["endpoint"], "url": "a server"}
    return replace(cell, outcomes=outcomes, about=about)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table whose first row is its header, and a blank line. With no rows, there are none."""
    if not rows:
        return []
    header, *body = rows
    return [_table_row(header), "|---" * len(header) + "|", *map(_table_row, body), ""]


def _table_row(texts: Iterable[str]) -> str:
    return "| " + " | ".join(map(plain, texts)) + " |"


def _bullets(report: Report) -> Iterator[str]:
    """Yield the terminal's lines as a list, in which those that it indents are nested."""
    lines = [
        *grid.recommendations(report.cells),
        *grid.score_lines(report.cells),
        *grid.upgrade_lines(report.cells),
        *remarks(report),
    ]
    for line in lines:
        indent = "  " if line.startswith(" ") else ""
        yield f"{indent}- {plain(in_public(line))}"


def _failure_sections(cell: CellReport) -> list[str]:
    lines = []
    for outcome in cell.first_failures:
        heading = f"### {plain(cell.id)}: {plain(outcome.check)}, {outcome.status}"
        lines += ["", heading, "", f"<pre>{_preformatted(outcome.message)}</pre>"]
    repeats = grid.repeat_line(cell)
    if repeats:
        lines += ["", plain(repeats)]
    return lines


def plain(text: str) -> str:
    """Return a text on one line, with nothing that Markdown would take for markup or make into a link."""
    on_one_line = " ".join(text.split())
    return _MARKUP.sub(r"\\\g<0>", html.escape(on_one_line, quote=False))


def _preformatted(text: str) -> str:
    return html.escape(text, quote=False).replace("`", "&#96;")
