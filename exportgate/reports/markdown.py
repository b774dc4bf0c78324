"""The summary for a pull request."""

import html
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from exportgate.core.escaping import map_texts
from exportgate.core.private import in_public, public_path
from exportgate.reports.cell import CellReport, Report
from exportgate.reports.grid import (
    HEADER,
    MINIATURES,
    left_out_lines,
    recommendations,
    repeat_line,
    row,
    score_lines,
    upgrade_lines,
    verdict_lines,
)
from exportgate.verdict.decision import Result
from exportgate.verdict.outcome import Status

_ENDINGS = {0: "Passed", 2: "Interrupted", 4: "Wrong matrix or option", 5: "Not proven"}
_MARKUP = re.compile(r"[\\`*\[\]|~$@#]|(?<!\w)_|_(?!\w)|:(?=//)|(?<=www)\.")


def headline(report: Report) -> str:
    counts = Counter(cell.verdict.result for cell in report.cells)
    ending = _ENDINGS.get(report.exit_code, "Failed")
    if report.exit_code == 0 and counts and not counts[Result.PASSED]:
        ending = "Nothing judged"
    cells = ", ".join(f"{count} {result}" for result, count in counts.items()) or "no cells"
    parts = [f"{ending}: {cells}"]
    for status in (Status.INCONCLUSIVE, Status.ACCEPTED):
        if count := sum(len(cell.having(status)) for cell in report.cells):
            parts.append(f"{count} {'check' if count == 1 else 'checks'} {status}")
    return "; ".join(parts)


def remarks(report: Report) -> Iterator[str]:
    yield from report.problems
    yield from verdict_lines(report.cells)
    if report.shard:
        yield f"This is shard {report.shard.index} of {report.shard.count}."
    if any(cell.about.get("miniature") for cell in report.cells):
        yield MINIATURES
    yield from left_out_lines(report.left_out, 10**9)


def summary(report: Report) -> str:
    """Return summary.md. It is published, so it quotes no input and holds no absolute path."""
    report = replace(report, cells=[_published(cell) for cell in report.cells])
    report = map_texts(report, lambda text: in_public(text, Path.cwd()))
    cells = report.cells
    lines = [f"## exportgate. {plain(headline(report))}", "", _cells(HEADER), "|---" * len(HEADER) + "|"]
    lines += [*(_cells(row(cell)) for cell in cells), ""]
    for line in (*recommendations(cells), *score_lines(cells), *upgrade_lines(cells), *remarks(report)):
        indent = "  " if line.startswith(" ") else ""
        lines.append(f"{indent}- {plain(in_public(line))}")
    for cell in cells:
        for outcome in cell.first_failures:
            lines += ["", f"### {plain(cell.id)}: {plain(outcome.check)}, {outcome.status}", ""]
            lines += [f"<pre>{_preformatted(outcome.message)}</pre>"]
        if repeats := repeat_line(cell):
            lines += ["", plain(repeats)]
    return "\n".join(lines) + "\n"


def _published(cell: CellReport) -> CellReport:
    """Return a copy of a cell that has the public message of each check, and the public path of its files."""
    outcomes = [replace(outcome, message=outcome.public_message) for outcome in cell.outcomes]
    about = dict(cell.about)
    if artifact := about["artifact"]:
        about["artifact"] = {**artifact, "path": public_path(artifact["path"])}
    return replace(cell, outcomes=outcomes, about=about)


def _cells(texts: Iterable[str]) -> str:
    return "| " + " | ".join(map(plain, texts)) + " |"


def plain(text: str) -> str:
    """On one line, and with nothing that Markdown would take for markup or make into a link."""
    return _MARKUP.sub(r"\\\g<0>", html.escape(" ".join(text.split()), quote=False))


def _preformatted(text: str) -> str:
    return html.escape(text, quote=False).replace("`", "&#96;")
