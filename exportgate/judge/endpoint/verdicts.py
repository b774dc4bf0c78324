"""Turns a server's measures into evidence, in the same words for a language model and for an embedder."""

from collections.abc import Sequence

from exportgate.judge.endpoint.loss import NO_PRECISION
from exportgate.judge.evidence import Evidence
from exportgate.metrics.intervals import CONFIDENCE
from exportgate.metrics.measure import Measure
from exportgate.plan.setup import EndpointSetup


def of_score(
    setup: EndpointSetup,
    measures: Sequence[Measure],
    compared: int,
    covers: str,
    evidence: str,
    looks_like: str,
    worst: str,
) -> Evidence:
    """Return the evidence of a score with its budgets. The other arguments are what the report says beside it."""
    found = Evidence()
    found.add(compared, {measure.metric: measure.value for measure in measures}, measures)
    found.details = {
        "covers": covers,
        "evidence": evidence,
        "looks_like": looks_like,
        "confidence": CONFIDENCE,
        "intervals": {measure.metric.name: list(measure.interval) for measure in measures if measure.interval},
    }
    over = [measure for measure in measures if measure.settled and not measure.holds]
    unsettled = [measure for measure in measures if not measure.settled]
    if over:
        found.problems.append(f"Weights: {'; '.join(map(str, over))}. {_cause(setup, over, looks_like)}\n{worst}")
    elif unsettled:
        cure = "Move the budget out of the interval, or serve it with more bits."
        found.doubts.append(f"On {covers}, {'; '.join(map(str, unsettled))}. {cure}")
    return found


def of_comparison(measure: Measure, compared: int, opening: str, advice: str) -> Evidence:
    """Return the evidence of a loss that is held against the same server's usual one.

    It is of few prompts, so its interval is wide. Only a value that is over the limit has to be sure of that.
    """
    evidence = Evidence()
    evidence.add(compared, {measure.metric: measure.value}, [measure])
    if not measure.holds and measure.settled:
        evidence.problems.append(f"{opening}, {measure}. {advice}")
    elif not measure.holds:
        evidence.doubts.append(f"{opening}, {measure}. Serving it with more bits would tell.")
    return evidence


def own_inputs_left_out(setup: EndpointSetup, compared: int) -> list[str]:
    """Return a phrase for each reason why some of the user's inputs were not compared."""
    script = setup.script
    phrases = []
    if script.own_left_out:
        phrases.append(f"{script.own_left_out:,} of your inputs, which are too many to send or too long for the source")
    if changed := len(script.own) - compared:
        phrases.append(f"{changed:,} of your inputs, which the server refuses, or may not tokenize as the source does")
    return phrases


def _cause(setup: EndpointSetup, over: Sequence[Measure], looks_like: str) -> str:
    is_own_budget = all(measure.metric.budget in setup.budgets for measure in over)
    if looks_like != NO_PRECISION and is_own_budget:
        return f"Its error looks like {looks_like}. Serve it with more bits, or widen the budget."
    if looks_like != NO_PRECISION and setup.precision not in (None, "int4"):
        return f"Its error looks like {looks_like}, and it is said to be {setup.precision}. See which file it serves."
    return "It serves other weights, or runs them with other settings, or has rounded them too far."
