"""Holds an artifact's greedy replies, and the places where it ends them, against the reference's."""

from collections.abc import Sequence

import numpy as np

from exportgate.core.errors import NotApplicable, Refused
from exportgate.judge.evidence import Evidence, Mismatch
from exportgate.judge.matching import of_mismatch
from exportgate.judge.near_ties import near_tie
from exportgate.judge.tolerances import MORE_BITS, Tolerances, largest_error
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import common_steps, compare
from exportgate.metrics.measure import Measure, Metric
from exportgate.metrics.token_choice import TokenChoice
from exportgate.models.capabilities import Returns
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.asks import stop_probes
from exportgate.plan.setup import Setup

_DISTINCT_TOKENS = Metric("distinct_tokens")


def generates_alike(setup: Setup, answers: Answers, prompts: Sequence[Probe]) -> Evidence:
    """A first differing token is a fault, unless the reference all but tied it with its own."""
    evidence = Evidence()
    for prompt in prompts:
        evidence.merge(_judge_reply(setup, answers, prompt))
        if evidence.problems:
            break
    return evidence


def stops_alike(setup: Setup, answers: Answers, prompts: Sequence[Probe]) -> Evidence:
    """Made to say any end token of either side, both stop. Each uses the end tokens in its own folder."""
    decoder = setup.source.facts.decoder
    probes = stop_probes(setup, prompts[0])
    if setup.capabilities.stop_ids is None and decoder and decoder.stop_ids:
        raise NotApplicable("it comes with no generation settings")
    if not probes:
        raise NotApplicable("it has no end token")
    problems = []
    for token, probe in probes.items():
        theirs, ours = answers.get_all([setup.original.expected(probe), setup.original.actual(probe)])
        if ours.labels[0] != token:
            problems.append(f"The artifact cannot be made to say id {token}: its logits are not finite, or lack it.")
        elif _stopped(ours) and not _stopped(theirs):
            problems.append(_only_one_stops(token, stops="artifact", goes_on="reference"))
        elif _stopped(theirs) and not _stopped(ours):
            problems.append(_only_one_stops(token, stops="reference", goes_on="artifact"))
    evidence = Evidence.of_problems(len(probes), problems)
    evidence.record(stops_reached=len(probes))
    return evidence


def _judge_reply(setup: Setup, answers: Answers, prompt: Probe) -> Evidence:
    """Return the evidence of the two sides' replies to one prompt, up to the first token in which they differ."""
    pairing = setup.closest[0]
    theirs = answers.get(pairing.expected_reply(prompt))
    try:
        ours = answers.get(pairing.actual(prompt))
    except Refused as error:
        return of_mismatch(Mismatch(prompt.continued(theirs.labels[:-1].tolist()), pairing), str(error))
    agreed = common_steps(ours, theirs)
    # NaN would pick token 0, by chance the right one or a near-tie.
    if not np.isfinite(ours.logits[: agreed + 1]).all():
        return Evidence(problems=[f"The logits are not finite while generating from {prompt.name}."])
    evidence = Evidence()
    evidence.add(agreed, {_DISTINCT_TOKENS: len(set(theirs.labels.tolist()))})
    if agreed == min(len(ours.labels), len(theirs.labels)):
        return evidence

    token = int(ours.labels[agreed])
    tie = _tie(setup, answers, prompt, agreed, token)
    evidence.add(1, {tie.metric: tie.value}, [tie])
    summary = f"Generated token {agreed + 1} is id {token}, and the reference's is {theirs.labels[agreed]}"
    if not tie.holds:
        up_to_there = prompt.continued(theirs.labels[:agreed].tolist())
        evidence.merge(of_mismatch(Mismatch(up_to_there, pairing), f"{summary}: {tie}"))
    elif tie.in_doubt:
        evidence.doubts.append(f"{summary}. That is no near-tie, but rounding could explain it. {MORE_BITS}")
    return evidence


def _tie(setup: Setup, answers: Answers, prompt: Probe, step: int, token: int) -> Measure:
    """Return how near the reference came to picking `token` at a step of its reply."""
    pairing = setup.closest[0]
    tolerances = Tolerances(pairing, answers)
    theirs = answers.get(pairing.expected_reply(prompt))
    choice = TokenChoice.among(theirs.logits[step], token)
    no_difference = compare(theirs, theirs)
    if pairing.defers_twin:
        tie = near_tie(choice, largest_error(tolerances.without_twin_on_probe.against_reference(prompt, no_difference)))
        if tie.holds:
            return tie
    error_limit = largest_error(tolerances.against_reference(prompt, no_difference))
    tie = near_tie(choice, error_limit)
    if tie.holds or not pairing.is_moe or setup.capabilities.returns is not Returns.VALUES:
        return tie
    # After a near-tie in a router, the scores are those of the reference when it chooses as the artifact did.
    up_to_there = prompt.continued(theirs.labels[:step].tolist())
    routed = answers.get(tolerances.judge(up_to_there, pairing.actual(up_to_there)).expected)
    return near_tie(TokenChoice.among(routed.logits[-1], token), error_limit)


def _stopped(answer: Answer) -> bool:
    """Return whether a reply ended by itself, which a mark after its last token shows."""
    return len(answer.tokens) > len(answer.labels)


def _only_one_stops(token: int, stops: str, goes_on: str) -> str:
    return f"At id {token} the {stops} stops and the {goes_on} does not. Compare eos_token_id in the two folders."
