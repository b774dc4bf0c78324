"""A report's three files."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exportgate.core.files import write_json, write_text
from exportgate.reports.markdown import summary
from exportgate.reports.page import page

# GitHub drops a step's summary that is over 1 MiB.
_LONGEST_SUMMARY = 900_000


def remove_reports(folder: Path) -> None:
    for name in ("report.json", "index.html", "summary.md"):
        with contextlib.suppress(OSError):
            (folder / name).unlink()


def write_reports(folder: Path, report: Mapping[str, Any]) -> None:
    write_json(folder / "report.json", report)
    write_text(folder / "index.html", page(report))
    write_text(folder / "summary.md", text := summary(report))
    if step := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(step).open("ab") as file:
            data = text.encode(errors="replace")
            file.write(data if len(data) < _LONGEST_SUMMARY else data[:_LONGEST_SUMMARY] + b"\n\nThe rest is cut.\n")
