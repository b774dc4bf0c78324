"""A report's three files."""

import contextlib
import os
from pathlib import Path

from exportgate.core.errors import GateError, disk_cure
from exportgate.core.escaping import escaped
from exportgate.core.files import make_ignored, write_json, write_text
from exportgate.reports.cell import Report
from exportgate.reports.markdown import summary
from exportgate.reports.page import page
from exportgate.reports.report_json import report_to_json

# GitHub drops a step's summary that is over 1 MiB.
_LONGEST_SUMMARY = 900_000


def remove_reports(folder: Path) -> None:
    for name in ("report.json", "index.html", "summary.md"):
        with contextlib.suppress(OSError):
            (folder / name).unlink()


def write_reports(folder: Path, report: Report) -> None:
    """report.json is for programs, and has each text as it was."""
    try:
        make_ignored(folder)
        write_json(folder / "report.json", report_to_json(report))
        write_text(folder / "index.html", page(shown := escaped(report)))
        write_text(folder / "summary.md", text := summary(shown))
    except OSError as error:
        raise GateError(f"Cannot write the reports in {folder}: {error}. {disk_cure(error, '--report')}") from None
    if step := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(step).open("ab") as file:
            data = text.encode(errors="replace")
            file.write(data if len(data) < _LONGEST_SUMMARY else data[:_LONGEST_SUMMARY] + b"\n\nThe rest is cut.\n")
