"""Takes a cell's outcomes to the ledger, the model card and `--reuse-verdicts`."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from exportgate.core.errors import GateError
from exportgate.plugin.description import describe
from exportgate.plugin.open_cell import OpenCell
from exportgate.plugin.reuse import keep_pass
from exportgate.plugin.suites import SUITES, all_checks, checks_of
from exportgate.reports.card import write_card
from exportgate.reports.cell import CellReport
from exportgate.reports.link import why_unlinked
from exportgate.store.ledger import RunSummary
from exportgate.verdict.decision import decide
from exportgate.verdict.outcome import USER_SUITE, Outcome, Status

# What the model card says each suite proves. Its readers know nothing of a baseline or of a server.
_CARD_CLAIMS = {name: suite.claim for name, suite in SUITES.items() if name not in ("upgrade", "endpoint")}


def add_outcome(cell: OpenCell, outcome: Outcome) -> None:
    """Add a check's outcome to its cell."""
    cell.outcomes.append(outcome)
    if outcome.status is Status.FAILED:
        # A failure is written at once, so that it outlives this process.
        with suppress(GateError, OSError):
            _record(cell, finished=False)


def close_cell(cell: OpenCell, finished: bool) -> None:
    """Unload the cell and record its outcomes. It is not `finished` if the run was interrupted in it."""
    if cell.executor:
        cell.executor.unload()
        cell.executor.forget(keep=())
    if cell.connection:
        cell.connection.server.transport.close()
    _record(cell, finished)
    if not finished:
        return
    ledger, run_config = cell.context.ledger, cell.context.run_config
    if cell.stored:
        cell.unlinked = why_unlinked(ledger, cell.stored.key, run_config.shown(ledger.link), cell.verdict)
    ran_a_check = any(not outcome.reused for outcome in cell.built_in_outcomes.values())
    if cell.export and ran_a_check:
        keep_pass(cell.export, describe(cell), cell.with_unselected(cell.latest_outcomes))


def _record(cell: OpenCell, finished: bool) -> None:
    """Write the cell's outcomes to its ledger and model card. If we built nothing, note only what it used."""
    context = cell.context
    if cell.built and cell.stored:
        summary = RunSummary(_for_the_ledger(cell), cell.needs, finished, partial(_is_outdated, cell))
        context.ledger.record(cell.stored.key, summary)
        model, target = context.cell.model.name, context.cell.target.name
        report = CellReport(model, target, cell.latest_outcomes, about=describe(cell))
        write_card(cell.export or cell.built, report, _CARD_CLAIMS)
    elif cell.export and not cell.reused:
        context.ledger.record_foreign(cell.needs, {cell.export.files_digest: cell.export.artifact.path})
    elif cell.connection:
        context.ledger.record_foreign(cell.needs, {})


def _for_the_ledger(cell: OpenCell) -> list[Outcome]:
    """Return the cell's outcomes, each under the name by which the ledger keeps it."""
    outcomes = []
    for outcome in cell.with_unselected(cell.outcomes):
        # Two tests of the user's own may have one name.
        outcomes.append(replace(outcome, check=outcome.test_id) if outcome.suite == USER_SUITE else outcome)
    # A pass with one seed must not erase a failure with another.
    for name, outcome in _seeded_outcomes(cell).items():
        if outcome.status in (Status.FAILED, Status.INCONCLUSIVE):
            outcomes.append(replace(outcome, check=name))
    return outcomes


def _seeded_outcomes(cell: OpenCell) -> dict[str, Outcome]:
    """Return the outcomes that depend on --hypothesis-seed, each under a name that has this run's seed."""
    seed = cell.context.run_config.seed
    outcomes = cell.built_in_outcomes.items()
    return {f"{name} with seed {seed}": outcome for name, outcome in outcomes if all_checks()[name].is_seeded}


def _is_outdated(cell: OpenCell, earlier: Outcome) -> bool:
    """Return whether an outcome in the ledger no longer counts."""
    run_config = cell.context.run_config
    if with_same_seed := _seeded_outcomes(cell).get(earlier.check):
        return not decide([with_same_seed]).blocks
    if earlier.suite == USER_SUITE:
        # The project no longer has that test.
        return bool(run_config.collected) and earlier.check not in run_config.collected
    is_gone = earlier.check in all_checks() and earlier.check not in checks_of(cell.context.cell)
    if earlier.suite == "upgrade":
        # It was against a baseline that is being replaced. A run with no baseline says nothing of it.
        return run_config.saves_baseline or (is_gone and bool(cell.context.cell.recorded))
    return is_gone
