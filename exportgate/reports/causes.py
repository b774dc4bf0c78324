"""Why a run did not pass, and what to do: each cause of failure once, and whatever was left undecided."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from exportgate.reports.cell import CellReport
from exportgate.verdict.decision import Result
from exportgate.verdict.outcome import Outcome, Status

# The lines of a diagnosis that say what is at fault. See diagnosis/steps.py.
_CAUSE = re.compile(r"^  cause: +(.+)$", re.MULTILINE)
_PATTERN = re.compile(r"^  pattern: +(.+)$", re.MULTILINE)
# The lines of a message that differ between checks which have one cause.
_OF_ONE_CHECK = re.compile(r"\n(?:  replay: |The libraries' output is in ).*")
_MOST_CHECKS_NAMED = 3


@dataclass
class Cause:
    """The first check that went wrong in some way, with the others that went wrong in the same way."""

    cell: CellReport
    outcome: Outcome
    # The names of those other checks, by their cell's id.
    others: dict[str, list[str]] = field(default_factory=dict)

    @property
    def others_line(self) -> str:
        """A sentence that names the other checks, or "" if there are none."""
        places = [f"{_first_few(checks)} in {cell_id}" for cell_id, checks in self.others.items()]
        return f"Failing in the same way: {'; '.join(places)}." if places else ""


def causes(cells: Sequence[CellReport]) -> list[Cause]:
    """Return the causes of a run's failures and errors, in the order in which they were met."""
    found: dict[str, Cause] = {}
    for cell in cells:
        cause_of_check: dict[str | None, Cause] = {}
        for outcome in cell.having(Status.FAILED, Status.ERROR):
            cause = cause_of_check.get(outcome.repeats) or found.setdefault(_key(cell, outcome), Cause(cell, outcome))
            cause_of_check[outcome.check] = cause
            if cause.outcome is not outcome:
                cause.others.setdefault(cell.id, []).append(outcome.check)
    return list(found.values())


def _key(cell: CellReport, outcome: Outcome) -> str:
    """Return a text that failures with one cause have in common: their diagnosis, or else their whole message."""
    if cause := _CAUSE.search(outcome.message):
        return f"{cell.id}: {cause[1]}"
    if pattern := _PATTERN.search(outcome.message):
        # A pattern may be as broad as "even for a single token", so what is wrong must be the same too, figures aside.
        what_is_wrong = re.split(r": |\n", outcome.message)[0]
        return f"{cell.id}: {what_is_wrong}, {pattern[1]}"
    return _OF_ONE_CHECK.sub("", outcome.message) or outcome.test_id


def undecided_lines(cells: Sequence[CellReport]) -> Iterator[str]:
    """Yield a line for each reason why a selected check has no result, with what would settle it."""
    inconclusive = list(_lines_by_message(cells, Status.INCONCLUSIVE, "Inconclusive"))
    yield from inconclusive
    if inconclusive:
        yield "An inconclusive check is no pass. To accept one, name it under accept_inconclusive in models.toml."
    yield from _lines_by_message(cells, Status.NO_DEVICE, "Built, not run")
    for cell in cells:
        not_run = [outcome.check for outcome in cell.outcomes if outcome.status is Status.NOT_RUN]
        if not_run and not cell.verdict.failed:
            yield f"Selected, and not run: {_first_few(not_run)} in {cell.id}."
        elif cell.verdict.result is Result.NOT_PROVEN and not cell.having(Status.INCONCLUSIVE):
            yield f"All that was selected of {cell.id} is out of reach, as the notes say. Select more checks."


def _lines_by_message(cells: Sequence[CellReport], status: Status, opening: str) -> Iterator[str]:
    """Yield one line, which starts with `opening`, for each message that the checks with a status have."""
    places_by_message: dict[str, list[tuple[str, str]]] = {}
    for cell in cells:
        for outcome in cell.having(status):
            places_by_message.setdefault(outcome.message, []).append((outcome.check, cell.id))
    for message, places in places_by_message.items():
        why = message.removeprefix(f"{opening.lower()}: ")
        checks = list(dict.fromkeys(check for check, _ in places))
        cell_ids = dict.fromkeys(cell_id for _, cell_id in places)
        yield f"{opening}: {_first_few(checks)} in {', '.join(cell_ids)}. {why[:1].upper()}{why[1:]}"


def _first_few(checks: Sequence[str]) -> str:
    named = ", ".join(checks[:_MOST_CHECKS_NAMED])
    rest = len(checks) - _MOST_CHECKS_NAMED
    return f"{named} and {rest} more" if rest > 0 else named
