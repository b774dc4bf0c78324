"""`--reuse-verdicts`: a cell's last proven pass, which stands while nothing that it rests on has changed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import pytest

from exportgate.core.digests import value_digest
from exportgate.core.errors import GateError
from exportgate.core.files import write_json
from exportgate.reports.outcome_json import StoredOutcome, finite, outcome_from_json, outcome_to_json
from exportgate.run.steps import BuiltCell, CellContext, Export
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
    """The outcomes of an earlier run that proved a cell."""

    # What the report said of the cell.
    about: Mapping[str, Any]
    # By the check's name.
    outcomes: Mapping[str, Outcome]


def has_pass(context: CellContext) -> bool:
    """Return whether the store holds a pass of the cell, which may or may not still stand."""
    # Nothing shows whether a server has changed.
    return _file(context).is_file() and not context.cell.gone and not context.cell.is_endpoint


def find_pass(built: BuiltCell) -> StoredPass | None:
    """Return the cell's stored pass, if nothing that it rests on has changed."""
    context = built.context
    stored = _PASS.read(_file(context))
    now = verdict_parts(built)
    if changed := [name for name in now if now[name] != stored["parts"].get(name)]:
        context.launcher.tell(f"checking it again, for a change in its {', '.join(changed)}")
        return None
    if built.stored and decide_correctness(context.ledger.outcomes().get(built.stored.key, [])).blocks:
        return None
    outcomes = {name: outcome_from_json(entry) for name, entry in stored["checks"].items()}
    if stored["baseline"] != value_digest(context.cell.recorded):
        outcomes = {name: outcome for name, outcome in outcomes.items() if outcome.suite != "upgrade"}
    return StoredPass(stored["about"], outcomes)


def keep_pass(export: Export, about: Mapping[str, Any], outcomes: Sequence[Outcome]) -> None:
    """Store the outcomes if they prove the cell, and forget an earlier pass if they speak against it."""
    file = _file(export.context)
    with suppress(GateError, OSError):
        if decide_correctness(outcomes).blocks:
            file.unlink(missing_ok=True)
        elif reusable := reusable_outcomes(outcomes):
            stored = {
                "format": FORMAT,
                "parts": verdict_parts(export),
                "baseline": value_digest(export.context.cell.recorded),
                "about": about,
                "checks": {outcome.check: outcome_to_json(outcome) for outcome in reusable},
            }
            write_json(file, finite(stored))


def replay(item: pytest.Item, outcome: Outcome) -> None:
    """Make the item take no fixture, and end as it did before."""

    def runtest() -> None:
        if outcome.status is Status.KNOWN_FAILURE:
            pytest.xfail(outcome.reason)
        if outcome.status is not Status.PASSED:
            raise pytest.skip.Exception(outcome.message, _use_item_location=True)

    vars(item).update(fixturenames=[], runtest=runtest)


def _file(context: CellContext) -> Path:
    return context.store.root / ".store" / "passes" / f"{context.cell.id}.json"
