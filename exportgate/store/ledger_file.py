"""The file that holds a cell's ledger, and the migration of its earlier format."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from exportgate.core.errors import GateError
from exportgate.core.files import write_json
from exportgate.store.objects import Store
from exportgate.store.records import RecordType
from exportgate.verdict.outcome import USER_SUITE, Outcome, Status

FORMAT = 2


@dataclass(frozen=True)
class Build:
    """What a ledger knows of one of a cell's builds."""

    # The last outcome of each check. The file keeps only what a verdict and a model card need of it.
    outcomes: list[Outcome]
    # The entries of the store that checking it again would take.
    needs: list[str]


@dataclass
class CellRecord:
    """The contents of a ledger's file."""

    # By key, with the build that was checked last at the end.
    builds: dict[str, Build] = field(default_factory=dict)
    # For an export made elsewhere: what checking it takes, and where its files were, by their digest.
    foreign_needs: list[str] = field(default_factory=list)
    foreign_paths: dict[str, str] = field(default_factory=dict)


class _LedgerOutcome(TypedDict):
    suite: str
    status: Status
    reason: NotRequired[str]
    not_checked: NotRequired[list[str]]


class _StoredBuild(TypedDict):
    checks: dict[str, _LedgerOutcome]
    needs: list[str]


class _StoredLedger(TypedDict):
    format: int
    builds: dict[str, _StoredBuild]
    foreign_needs: list[str]
    foreign_paths: dict[str, str]


def read_ledger(file: Path, store: Store) -> CellRecord:
    """Return the contents of a ledger's file. Migrating one of format 1 takes the manifests in `store`."""
    cell_id = f"{file.parent.name}/{file.stem}"
    cure = "Delete it, and run all of this cell's checks again."
    migrations = {1: lambda old: _from_format_1(old, cell_id, store)}
    record_type = RecordType(_StoredLedger, name="ledger", newest=FORMAT, cure=cure, migrations=migrations)
    stored = record_type.read(file)
    builds = {}
    for key, build in stored["builds"].items():
        outcomes = [_read_outcome(check, entry) for check, entry in build["checks"].items()]
        builds[key] = Build(outcomes, build["needs"])
    return CellRecord(builds, stored["foreign_needs"], stored["foreign_paths"])


def write_ledger(file: Path, record: CellRecord) -> None:
    """Write a ledger's file, in the newest format."""
    builds: dict[str, _StoredBuild] = {}
    for key, build in record.builds.items():
        checks = {outcome.check: _store_outcome(outcome) for outcome in build.outcomes}
        builds[key] = {"checks": checks, "needs": build.needs}
    stored: _StoredLedger = {
        "format": FORMAT,
        "builds": builds,
        "foreign_needs": record.foreign_needs,
        "foreign_paths": record.foreign_paths,
    }
    write_json(file, stored)


def _read_outcome(check: str, entry: _LedgerOutcome) -> Outcome:
    not_checked = tuple(entry.get("not_checked", ()))
    return Outcome(
        check, entry["suite"], Status(entry["status"]), reason=entry.get("reason", ""), not_checked=not_checked
    )


def _store_outcome(outcome: Outcome) -> _LedgerOutcome:
    entry: _LedgerOutcome = {"suite": outcome.suite, "status": outcome.status}
    if outcome.reason:
        entry["reason"] = outcome.reason
    if outcome.not_checked:
        entry["not_checked"] = list(outcome.not_checked)
    return entry


# Format 1 had a status for each check that had run, and no suite. Only these two suites matter to a verdict.
_FORMAT_1_SUITES = {
    "latency": ("test_latency", "test_memory", "test_other_sizes", "test_cache_saves_time", "test_speedup"),
    "upgrade": ("test_nothing_gone", "test_same_signature", "test_no_worse", "test_drift", "test_no_slowdown"),
}


def _from_format_1(old: dict[str, Any], cell_id: str, store: Store) -> dict[str, Any]:
    needs = old.get("needs", {})
    builds = {}
    for key, statuses in old.get("builds", {}).items():
        latest = dict.fromkeys(_not_run_in_manifest(store, key, cell_id), Status.NOT_SELECTED.value)
        for check, status in statuses.items():
            # Format 1 named the seed of every run of the drawn shapes, and not only of one that went wrong.
            latest[check.partition(" with seed ")[0]] = status
            if status != "passed":
                latest[check] = status
        checks = {check: {"suite": _format_1_suite(check), "status": status} for check, status in latest.items()}
        builds[key] = {"checks": checks, "needs": needs.get(key, [])}
    return {"builds": builds, "foreign_needs": needs.get("elsewhere", []), "foreign_paths": {}}


def _not_run_in_manifest(store: Store, key: str, cell_id: str) -> Sequence[str]:
    """Return the checks that had not run on a build. In format 1, only its manifest listed them."""
    with suppress(GateError, KeyError):
        return list(store.manifest(key)["verdicts"][cell_id]["not_run"])
    return ()


def _format_1_suite(check: str) -> str:
    if "::" in check:
        return USER_SUITE
    for suite, checks in _FORMAT_1_SUITES.items():
        if check in checks:
            return suite
    return "artifact"
