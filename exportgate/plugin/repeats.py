"""One cause is reported once. Later checks that fail through it stay failed, and point at the first."""

from collections.abc import Mapping

from exportgate.plugin.suites import SUITES, all_checks
from exportgate.verdict.outcome import Outcome, Status
from exportgate.verdict.roles import Role


def follows_from(suite: str, name: str, earlier: Mapping[str, Outcome]) -> str | None:
    """Return the check among a cell's `earlier` ones that explains why this one would fail."""
    if not SUITES[suite].compares_answers or all_checks()[name].has_own_cause:
        return None
    plain_input = earlier.get(Role.PLAIN_INPUT)
    if plain_input and plain_input.status is Status.FAILED:
        return plain_input.check
    return None


def with_same_cause(cause: str | None, earlier: Mapping[str, Outcome]) -> str | None:
    """Return the first of a cell's `earlier` checks whose diagnosis has found this very cause."""
    if cause is None:
        return None
    return next((outcome.check for outcome in earlier.values() if cause in outcome.message), None)


def said_before(outcome: Outcome, earlier: Mapping[str, Outcome]) -> str | None:
    """Return the first check that went wrong in the very same words, such as on a client that is missing."""
    for other in earlier.values():
        if other.status is outcome.status and _first_line(other) == _first_line(outcome):
            return other.check
    return None


def _first_line(outcome: Outcome) -> str:
    return outcome.message.partition("\n")[0]
