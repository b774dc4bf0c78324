"""An outcome as it stands in report.json, and as it travels from an xdist worker."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

from exportgate.verdict.outcome import Outcome, Status


class StoredOutcome(TypedDict):
    """The keys of a check's entry whose types we rely on."""

    id: str
    suite: str
    # As pytest counts it. `outcome` tells the kinds of skipped check apart.
    status: Literal["passed", "failed", "error", "skipped"]
    outcome: NotRequired[Status]
    message: str
    public_message: NotRequired[str]
    metrics: dict[str, float | None]
    compared: NotRequired[int]
    not_checked: NotRequired[list[str]]


_COUNTED_BY_PYTEST = (Status.PASSED, Status.FAILED, Status.ERROR)
# The key that holds the reason from models.toml, by status.
_REASON_KEYS = {Status.KNOWN_FAILURE: "known_failure", Status.ACCEPTED: "accepted"}
# The keys of an entry that stand for an outcome's fields. Any other key is one of its `details`.
_OWN_KEYS = {*StoredOutcome.__annotations__, *_REASON_KEYS.values(), "inconclusive", "measured", "repeats", "reused"}


def pytest_status(outcome: Outcome) -> str:
    """Return how pytest counts an outcome: passed, failed, error or skipped."""
    return outcome.status.value if outcome.status in _COUNTED_BY_PYTEST else "skipped"


def outcome_to_json(outcome: Outcome) -> dict[str, Any]:
    """Return an outcome as a check's entry, with its details among the other keys."""
    entry: dict[str, Any] = {
        "id": outcome.test_id,
        "suite": outcome.suite,
        "status": pytest_status(outcome),
        "outcome": outcome.status.value,
        "inconclusive": outcome.status in (Status.INCONCLUSIVE, Status.ACCEPTED),
        "compared": outcome.compared,
        "metrics": dict(outcome.metrics),
        "message": outcome.message,
    }
    if outcome.public_message != outcome.message:
        entry["public_message"] = outcome.public_message
    if outcome.status is Status.MEASURED:
        entry["measured"] = True
    if outcome.status in _REASON_KEYS:
        entry[_REASON_KEYS[outcome.status]] = outcome.reason
    if outcome.not_checked:
        entry["not_checked"] = list(outcome.not_checked)
    if outcome.repeats:
        entry["repeats"] = outcome.repeats
    if outcome.reused:
        entry["reused"] = True
    return dict(finite({**entry, **outcome.details}))


def outcome_from_json(entry: Mapping[str, Any]) -> Outcome:
    """Return the outcome in a check's entry, as this release or an earlier one wrote it."""
    if "outcome" not in entry:
        entry = _from_flags(entry)
    status = Status(entry["outcome"] if entry["status"] == "skipped" else entry["status"])
    return Outcome(
        check=_check_name(entry["id"]),
        suite=entry["suite"],
        status=status,
        test_id=entry["id"],
        message=entry["message"],
        public_message=entry.get("public_message", entry["message"]),
        reason=entry[_REASON_KEYS[status]] if status in _REASON_KEYS else "",
        not_checked=tuple(entry.get("not_checked", ())),
        compared=entry.get("compared", 0),
        metrics=entry["metrics"],
        repeats=entry.get("repeats"),
        reused=entry.get("reused", False),
        details={key: value for key, value in entry.items() if key not in _OWN_KEYS},
    )


def _check_name(test_id: str) -> str:
    """Return "test_prompt" for "suites/test_logits.py::test_prompt[model/target]"."""
    without_cell = test_id.partition("[")[0]
    return without_cell.rpartition("::")[2]


def finite(value: Any) -> Any:
    """Return a copy with null for each number that is not finite, since JSON has no infinity."""
    if isinstance(value, Mapping):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _from_flags(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Migrate an entry from before `outcome`, whose flags and first words said why a check was skipped."""
    if "known_failure" in entry:
        status = Status.KNOWN_FAILURE
    elif entry.get("inconclusive"):
        status = Status.INCONCLUSIVE
    elif entry.get("measured"):
        status = Status.MEASURED
    elif entry["message"].startswith("does not apply") or entry["suite"] == "user":
        status = Status.NOT_APPLICABLE
    elif entry["message"].startswith("built, not run"):
        status = Status.NO_DEVICE
    else:
        status = Status.NOT_RUN
    migrated = {**entry, "outcome": status.value}
    if entry["status"] in ("failed", "error") or status is Status.INCONCLUSIVE:
        # Nothing marks where such a message quotes an input.
        migrated["public_message"] = "The message is in index.html."
    return migrated
