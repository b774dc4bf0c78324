"""Writes and removes a report's three files: report.json, index.html and summary.md."""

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

# In bytes. GitHub drops a step's summary that is over 1 MiB.
_LONGEST_STEP_SUMMARY = 900_000


def remove_reports(folder: Path) -> None:
    """Remove an earlier run's reports, so that they cannot be taken for this one's."""
    for name in ("report.json", "index.html", "summary.md"):
        with contextlib.suppress(OSError):
            (folder / name).unlink()


def write_reports(folder: Path, report: Report) -> None:
    """Write a report's files, and in GitHub Actions, the step's summary too."""
    try:
        make_ignored(folder)
        # This one is for programs, and has each text as it was.
        write_json(folder / "report.json", report_to_json(report))
        safe_to_show = escaped(report)
        write_text(folder / "index.html", page(safe_to_show))
        markdown = summary(safe_to_show)
        write_text(folder / "summary.md", markdown)
    except OSError as error:
        raise GateError(f"Cannot write the reports in {folder}: {error}. {disk_cure(error, '--report')}") from None
    step_summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if step_summary:
        _append_step_summary(Path(step_summary), markdown)


def _append_step_summary(file: Path, markdown: str) -> None:
    data = markdown.encode(errors="replace")
    if len(data) >= _LONGEST_STEP_SUMMARY:
        data = data[:_LONGEST_STEP_SUMMARY] + b"\n\nThe rest is cut.\n"
    with file.open("ab") as stream:
        stream.write(data)
