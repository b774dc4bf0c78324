"""Outcomes and cells for the tests that need no model."""

from exportgate.reports.cell import CellReport
from exportgate.verdict.outcome import Outcome, Status

_SUITES = {"test_latency": "latency", "test_drift": "upgrade", "test_no_slowdown": "upgrade", "test_mine": "user"}


def outcome(check, status, **fields):
    """One that pytest started, unless it was not selected."""
    status = Status(status)
    test_id = "" if status is Status.NOT_SELECTED else f"suites/test_it.py::{check}[m/t]"
    if status in (Status.ACCEPTED, Status.KNOWN_FAILURE):
        fields.setdefault("reason", "it is known")
    return Outcome(check, _SUITES.get(check, "logits"), status, test_id, **fields)


def outcomes(**statuses):
    return [outcome(check, status) for check, status in statuses.items()]


def scored_cell(target, precision, size, ms=None, status="passed", others=()):
    metrics = {"cosine": 0.9993 if precision == "int8" else 1, "mean_error": 0.99, "size_mb": size}
    about = {"precision": precision, "measures": ["cosine"], "artifact": {"path": "p", "bytes": size}}
    if ms:
        times = {"ms": ms, "pytorch_ms": [2 * each for each in ms]}
        about["in_turns"] = {**times, "request": "x", "workload": {"prompt_tokens": 9}}
    return CellReport("m", target, [outcome("test_within_budget", status, metrics=metrics), *others], about=about)
