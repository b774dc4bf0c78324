"""A build's outcomes over several runs, and which of a cell's builds gets the link artifacts/MODEL/TARGET."""

from collections.abc import Mapping, Sequence

from exportgate.verdict.decision import Verdict, decide
from exportgate.verdict.outcome import USER_SUITE, Outcome, Status, is_timing

_DID_NOT_RUN = (Status.NO_DEVICE, Status.NOT_RUN, Status.NOT_SELECTED)


def accumulate(earlier: Sequence[Outcome], new: Sequence[Outcome]) -> list[Outcome]:
    """Return a build's outcomes after one more run. A check that did not run keeps its last, so no failure is lost."""
    known = {}
    for outcome in earlier:
        # Why a check did not run in the past no longer matters.
        known[outcome.check] = _not_selected(outcome) if outcome.status in _DID_NOT_RUN else outcome
    was_proven = decide(list(known.values())).proven
    for outcome in new:
        last = known.get(outcome.check, _not_selected(outcome))
        # A build is never complete without its own checks. It can be without a baseline's, or the user's tests.
        if outcome.suite not in ("upgrade", USER_SUITE):
            known[outcome.check] = last
        # A further check that cannot run, as in a client that is missing, does not make a proven build fail.
        if was_proven and outcome.status in (*_DID_NOT_RUN, Status.ERROR):
            continue
        if _replaces(outcome.status, last.status):
            known[outcome.check] = outcome
    return list(known.values())


def _not_selected(outcome: Outcome) -> Outcome:
    return Outcome(outcome.check, outcome.suite, Status.NOT_SELECTED)


def _replaces(new: Status, earlier: Status) -> bool:
    """Return whether a check's new status takes the place of the one that it had on the same files."""
    if new in _DID_NOT_RUN:
        return earlier is Status.NOT_SELECTED
    if new is Status.ERROR:
        # A full disk or a missing library says nothing new about the files.
        return earlier in (Status.NOT_SELECTED, Status.ERROR)
    if new in (Status.INCONCLUSIVE, Status.NOT_CHECKED):
        return earlier is not Status.FAILED
    return True


def timing_aside(outcomes: Sequence[Outcome]) -> Verdict:
    """Return the verdict that a build would have with no check of its speed."""
    return decide([outcome for outcome in outcomes if not is_timing(outcome)])


def choose_link(builds: Mapping[str, Sequence[Outcome]], linked: str | None) -> str | None:
    """Return the key of the build that gets the link, or None if no build may have it.

    `builds` has each build's outcomes by its key, and the last has just been checked. `linked` has the link so far.
    """
    verdicts = {key: decide(outcomes) for key, outcomes in builds.items()}
    just_checked = list(builds)[-1:]
    if not linked or linked not in builds or verdicts[linked].failed:
        # The link is free, and every build may compete for it.
        holder, challengers = None, list(builds)
    elif timing_aside(builds[linked]).passed:
        # An older build never comes back while this one stands, not even after a noisy timing.
        holder, challengers = linked, just_checked
    else:
        # The linked build is in doubt, so one that has passed may come back.
        holder, challengers = linked, [key for key in builds if verdicts[key].passed or key in just_checked]
    for key in challengers:
        if _takes_link(verdicts[key], timing_aside(builds[holder]) if holder else None):
            holder = key
    return holder


def _takes_link(challenger: Verdict, holder: Verdict | None) -> bool:
    """Return whether a build takes the link from the one that holds it, if one does."""
    if challenger.failed:
        return False
    if holder is None or challenger.proven:
        return True
    if holder.proven:
        return False
    if holder.passed and not challenger.passed:
        return False
    return challenger.passes >= holder.passes
