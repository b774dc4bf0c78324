"""`--reuse-verdicts`: a cell's last proven pass, which stands while nothing that it rests on has changed."""

import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import pytest

from exportgate.core.digests import value_digest
from exportgate.core.errors import GateError, LeftOut, OnlyBuilt
from exportgate.core.files import write_json
from exportgate.reports.outcome_json import StoredOutcome, finite, outcome_from_json, outcome_to_json
from exportgate.run.run import CellRun
from exportgate.run.verdict_key import verdict_parts
from exportgate.store.records import RecordType
from exportgate.verdict.outcome import Outcome, Status
from exportgate.verdict.reusing import decide_correctness, reusable_outcomes

FORMAT = 1


class _Pass(TypedDict):
    format: int
    parts: dict[str, str]
    # A digest of the baseline's entry that its upgrade checks were against.
    baseline: str
    about: dict[str, Any]
    checks: dict[str, StoredOutcome]


_PASS = RecordType(_Pass, "record of a pass", FORMAT, "Delete it.")


@dataclass(frozen=True)
class StoredPass:
    # What the report said of the cell, and the outcome of each check by its name.
    about: Mapping[str, Any]
    outcomes: Mapping[str, Outcome]


def find_pass(run: CellRun) -> StoredPass | None:
    """Return the pass that still stands, if one does. Whatever is wrong with the cell is left for its checks."""
    if not _file(run).is_file() or run.cell.gone:
        return None
    with suppress(GateError, LeftOut, OnlyBuilt, OSError, sqlite3.Error):
        stored = _PASS.read(_file(run))
        now = verdict_parts(run)
        if changed := [name for name in now if now[name] != stored["parts"].get(name)]:
            run.launcher.tell(f"checking it again, for a change in its {', '.join(changed)}")
            return None
        if run.built and decide_correctness(run.ledger.outcomes().get(run.built.key, [])).blocks:
            return None
        outcomes = {name: outcome_from_json(entry) for name, entry in stored["checks"].items()}
        if stored["baseline"] != value_digest(run.cell.recorded):
            outcomes = {name: outcome for name, outcome in outcomes.items() if outcome.suite != "upgrade"}
        return StoredPass(stored["about"], outcomes)
    return None


def keep_pass(run: CellRun, about: Mapping[str, Any], outcomes: Sequence[Outcome]) -> None:
    """Store the outcomes if they prove the cell, and forget an earlier pass if they speak against it."""
    with suppress(GateError, OSError):
        if decide_correctness(outcomes).blocks:
            _file(run).unlink(missing_ok=True)
        elif reusable := reusable_outcomes(outcomes):
            stored = {
                "format": FORMAT,
                "parts": verdict_parts(run),
                "baseline": value_digest(run.cell.recorded),
                "about": about,
                "checks": {outcome.check: outcome_to_json(outcome) for outcome in reusable},
            }
            write_json(_file(run), finite(stored))


def replay(item: pytest.Item, outcome: Outcome) -> None:
    """Make the item take no fixture, and end as it did before."""

    def runtest() -> None:
        if outcome.status is Status.KNOWN_FAILURE:
            pytest.xfail(outcome.reason)
        if outcome.status is not Status.PASSED:
            raise pytest.skip.Exception(outcome.message, _use_item_location=True)

    vars(item).update(fixturenames=[], runtest=runtest)


def _file(run: CellRun) -> Path:
    return run.run_config.store.root / ".store" / "passes" / f"{run.cell.id}.json"
