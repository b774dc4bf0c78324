"""The one rule for whether a cell passed.

The exit code, the grid, the link, the manifest, the model card, `--reuse-verdicts`, the baseline, `merge` and the
recommendation all read a `Verdict`, and none of them has a rule of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from exportgate.verdict.outcome import Outcome, Status, is_correctness

EXIT_OK = 0
EXIT_FAILED = 1
EXIT_NOT_PROVEN = 5


class Result(StrEnum):
    """A cell's verdict in one word."""

    PASSED = "passed"
    FAILED = "failed"
    ERROR = "error"
    # A selected check that applies was not decided.
    NOT_PROVEN = "not proven"
    # The artifact was exported, and this machine cannot run it.
    BUILT = "built"
    # In the last three, no selected check passed and none went wrong. Here, some measured what has no budget.
    MEASURED = "measured"
    # models.toml waives some, as a known failure or an accepted doubt.
    WAIVED = "waived"
    # None of them applies.
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Verdict:
    """A cell's result, and the answers that its readers need.

    A pass has two grades. `passed` covers only the selected checks, so `-k test_valid` can give it. `proven` also
    needs every check of correctness to have been selected.
    """

    result: Result
    # Whether some check passed, and every selected check that applies was decided in the artifact's favour.
    passed: bool
    # Whether the artifact is wrong, or a check could not run.
    failed: bool
    # Whether it keeps a run from exiting 0.
    blocks: bool
    # Whether it passed, with every check of correctness selected. Timing may have been left out.
    proven: bool
    # How many of the checks of correctness passed.
    passes: int
    # By name: the checks that failed, could not run or could not tell; and those with no result, whatever the cause.
    unresolved: tuple[str, ...]
    not_run: tuple[str, ...]
    # What is out of reach by design, in words.
    not_checked: tuple[str, ...]


_UNRESOLVED = (Status.FAILED, Status.ERROR, Status.INCONCLUSIVE)
_NO_RESULT = (Status.ERROR, Status.NO_DEVICE, Status.NOT_RUN, Status.NOT_SELECTED)


def decide(outcomes: Sequence[Outcome]) -> Verdict:
    """Return the verdict on a cell. `outcomes` has one for each of its checks, even those that were not selected."""
    result = _result({outcome.status for outcome in outcomes})
    passed = result is Result.PASSED
    failed = result in (Result.FAILED, Result.ERROR)
    correctness = [outcome for outcome in outcomes if is_correctness(outcome)]
    not_checked = [part for outcome in outcomes for part in outcome.not_checked]
    return Verdict(
        result=result,
        passed=passed,
        failed=failed,
        blocks=failed or result in (Result.NOT_PROVEN, Result.BUILT),
        proven=passed and not _names(correctness, _NO_RESULT),
        passes=len(_names(correctness, [Status.PASSED])),
        unresolved=_names(outcomes, _UNRESOLVED),
        not_run=_names(outcomes, _NO_RESULT),
        not_checked=tuple(dict.fromkeys(not_checked)),
    )


def _result(statuses: set[Status]) -> Result:
    """Return the result that the gravest of a cell's statuses calls for."""
    if Status.FAILED in statuses:
        return Result.FAILED
    if Status.ERROR in statuses:
        return Result.ERROR
    if Status.NO_DEVICE in statuses:
        return Result.BUILT
    if Status.INCONCLUSIVE in statuses or Status.NOT_RUN in statuses:
        return Result.NOT_PROVEN
    if Status.PASSED in statuses:
        return Result.PASSED
    if Status.NOT_CHECKED in statuses:
        # All that was asked of this cell is out of reach.
        return Result.NOT_PROVEN
    if Status.MEASURED in statuses:
        return Result.MEASURED
    if Status.KNOWN_FAILURE in statuses or Status.ACCEPTED in statuses:
        return Result.WAIVED
    return Result.SKIPPED


def _names(outcomes: Sequence[Outcome], statuses: Sequence[Status]) -> tuple[str, ...]:
    """Return the checks that ended with one of these statuses, each once."""
    return tuple(dict.fromkeys(outcome.check for outcome in outcomes if outcome.status in statuses))


def exit_code(verdicts: Sequence[Verdict]) -> int:
    """Return the exit code that a run's cells call for."""
    if any(verdict.failed for verdict in verdicts):
        return EXIT_FAILED
    if any(verdict.blocks for verdict in verdicts):
        return EXIT_NOT_PROVEN
    if all(verdict.result is Result.SKIPPED for verdict in verdicts):
        return EXIT_NOT_PROVEN
    return EXIT_OK
