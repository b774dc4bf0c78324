"""Which outcomes `--reuse-verdicts` may take over in a later run."""

from collections.abc import Sequence

from exportgate.verdict.decision import Verdict, decide
from exportgate.verdict.outcome import Outcome, is_correctness, is_timing


def decide_correctness(outcomes: Sequence[Outcome]) -> Verdict:
    """Return the verdict on the build alone. Timing, a baseline and the user's own tests can change while it stands."""
    return decide([outcome for outcome in outcomes if is_correctness(outcome)])


def reusable_outcomes(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return the outcomes that a later run may take over: none, unless the checks of correctness prove the cell."""
    if not decide_correctness(outcomes).proven:
        return []
    reusable = [outcome for outcome in outcomes if is_correctness(outcome)]
    # A comparison with the baseline is kept too, if it ran, is not of speed, and does not block the run.
    for outcome in outcomes:
        is_upgrade = outcome.suite == "upgrade" and not is_timing(outcome)
        if is_upgrade and outcome.test_id and not decide([outcome]).blocks:
            reusable.append(outcome)
    return reusable
