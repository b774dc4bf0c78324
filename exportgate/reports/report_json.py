"""report.json: a report for programs, and for `exportgate merge` to read back."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec

from exportgate.core.errors import MatrixError
from exportgate.reports.cell import CellReport, Report, Shard
from exportgate.reports.markdown import summary
from exportgate.reports.outcome_json import StoredOutcome, finite, outcome_from_json, outcome_to_json
from exportgate.reports.page import page
from exportgate.store.records import RecordType
from exportgate.verdict.outcome import Outcome, Status

FORMAT = 1


class _NotStarted(TypedDict):
    check: str
    suite: str
    outcome: Status


class _StoredCell(TypedDict):
    model: str
    target: str
    status: Literal["passed", "failed", "error", "skipped", "built"]
    complete: bool
    artifact: dict[str, Any] | None
    checks: list[StoredOutcome]
    not_started: NotRequired[list[_NotStarted]]
    unlinked: NotRequired[str]


class _StoredShard(TypedDict):
    index: Annotated[int, msgspec.Meta(ge=1, le=100_000)]
    count: Annotated[int, msgspec.Meta(ge=1, le=100_000)]
    cells: list[str]


class _ReportFile(TypedDict):
    format: int
    exit_code: int
    libraries: dict[str, str | None]
    cells: list[_StoredCell]
    left_out: dict[str, str]
    problems: NotRequired[list[str]]
    shard: NotRequired[_StoredShard]


_REPORT = RecordType(_ReportFile, name="report", newest=FORMAT, cure="Run that shard again.", error=MatrixError)
# The keys of a cell that are not part of its `about`.
_OWN_KEYS = {*_StoredCell.__annotations__, "verdict", "verdict_reused", "not_checked"} - {"artifact"}
# By a cell's `status`: the outcome that one of its checks must have had.
_IMPLIED_STATUS = {"failed": Status.FAILED, "error": Status.ERROR, "built": Status.NO_DEVICE}


def report_to_json(report: Report) -> dict[str, Any]:
    """Return the contents of report.json."""
    stored: dict[str, Any] = {
        "format": FORMAT,
        "created": report.created,
        "exit_code": report.exit_code,
        "libraries": report.libraries,
        "cells": [_cell_to_json(cell) for cell in report.cells],
        "left_out": report.left_out,
        "problems": report.problems,
    }
    if report.shard:
        stored["shard"] = asdict(report.shard)
    if report.merged:
        stored["merged"] = report.merged
    return dict(finite(stored))


def _cell_to_json(cell: CellReport) -> dict[str, Any]:
    not_started = [outcome for outcome in cell.outcomes if not outcome.test_id]
    return {
        "model": cell.model,
        "target": cell.target,
        "status": cell.status,
        "verdict": cell.verdict.result.value,
        "complete": cell.complete,
        "verdict_reused": bool(cell.checks) and all(outcome.reused for outcome in cell.checks),
        "not_checked": cell.verdict.not_checked,
        "unlinked": cell.unlinked,
        **cell.about,
        "checks": [outcome_to_json(outcome) for outcome in cell.checks],
        "not_started": [{"check": each.check, "suite": each.suite, "outcome": each.status} for each in not_started],
    }


def read_report(file: Path) -> Report:
    """Return the report in a file. It counts as whole only if every view of it can be made."""
    stored: Mapping[str, Any] = _REPORT.read(file)
    with _REPORT.using(file):
        report = Report(
            created=stored.get("created", ""),
            exit_code=stored["exit_code"],
            libraries=stored["libraries"],
            cells=[cell_from_json(cell) for cell in stored["cells"]],
            left_out=stored["left_out"],
            problems=stored.get("problems", []),
            shard=msgspec.convert(stored.get("shard"), Shard | None),
            merged=stored.get("merged"),
        )
        _try_every_view(report, stored)
    return report


def _try_every_view(report: Report, stored: Mapping[str, Any]) -> None:
    """Raise what writing the report again would. The views read far more of it than its types state."""
    page(report)
    summary(report)
    json.dumps(stored, allow_nan=False)


def cell_from_json(stored: Mapping[str, Any]) -> CellReport:
    """Return the cell in one of report.json's entries, as this release or an earlier one wrote it."""
    if "not_started" not in stored:
        stored = _from_before_verdicts(stored)
    outcomes = [outcome_from_json(check) for check in stored["checks"]]
    outcomes += [Outcome(each["check"], each["suite"], Status(each["outcome"])) for each in stored["not_started"]]
    # A cell is never read as better than its file says it is. The outcome that is added stands for no real check.
    implied = _IMPLIED_STATUS.get(stored["status"])
    if implied and not any(outcome.status is implied for outcome in outcomes):
        outcomes.append(Outcome("the cell", "artifact", implied))
    about = {key: value for key, value in stored.items() if key not in _OWN_KEYS}
    return CellReport(stored["model"], stored["target"], outcomes, stored.get("unlinked", ""), about)


def _from_before_verdicts(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Migrate a cell that does not name the checks that it left out, and may not name its task's metrics."""
    not_started = []
    if not stored["complete"]:
        not_started.append({"check": "other checks", "suite": "artifact", "outcome": Status.NOT_SELECTED})
    unlinked = [note for note in stored.get("notes", ()) if note.startswith("not linked")]
    defaults = {"measures": ["wer", "cer", "cosine", "rank_agreement", "mean_kl"], "unlinked": ", ".join(unlinked)}
    return {**defaults, **stored, "not_started": not_started}
