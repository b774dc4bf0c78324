"""Holds an artifact against itself: fed again, moved elsewhere, or loaded in another way."""

from collections.abc import Sequence

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import Refused
from exportgate.judge.evidence import Evidence
from exportgate.judge.tolerances import FP32_LIMITS
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import compare, relative_errors, scale
from exportgate.metrics.measure import MAX_ERROR, Measure, Metric
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.asks import moved_copy_requests, overflow_requests, repetition_requests
from exportgate.plan.probe_requests import LastLogits
from exportgate.plan.setup import Setup
from exportgate.plan.sides import ARTIFACT, ArtifactSide

_CHANGE = Metric("change")
# Threads may add up the same numbers in another order.
_CHANGE_LIMIT = 1e-5


def moved_copy_answers_alike(setup: Setup, answers: Answers) -> Evidence:
    """A copy of the files, in another place, gives the same answer."""
    elsewhere, here = answers.get_all(moved_copy_requests(setup))
    return _same_answer(setup.probes.smallest, here, elsewhere, "a moved copy")


def repeats_itself(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    """A call neither changes an earlier call's outputs nor leaves anything behind for the next."""
    evidence = Evidence()
    for probe in probes:
        first_call, other_calls, same_call = repetition_requests(probe)
        answers.need([first_call, other_calls, same_call])
        first = answers.get(first_call)
        outputs = answers.get(other_calls)
        problems = [f"The next call overwrites the output {name}." for name, changed in outputs.items() if changed]
        evidence.merge(Evidence.of_problems(len(outputs), problems))
        if not evidence.problems:
            evidence.merge(_same_answer(probe, first, answers.get(same_call), "the same call, repeated"))
        if evidence.problems:
            break
    return evidence


def last_position_alike(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    """A graph that gives only the last position's logits gives those that it has there among all positions."""

    def last_logits(side: ArtifactSide) -> Array:
        by_probe = answers.get_all(LastLogits(side, probe) for probe in probes)
        return np.concatenate([step for steps in by_probe for step in steps])

    among_all = last_logits(ARTIFACT)
    alone = last_logits(ArtifactSide(last_position_only=True))
    error = float(relative_errors(alone, among_all, scale(among_all)).max())
    basis = "the last position alone, against the same among all positions"
    return Evidence.of_measures(Measure(_CHANGE, error, FP32_LIMITS[MAX_ERROR], basis))


def nothing_overflows(setup: Setup, answers: Answers) -> Evidence:
    """An fp16 graph stays in range on a device that really computes in fp16."""
    requests = overflow_requests(setup)
    answers.need(requests)
    for request in requests:
        try:
            answers.get(request)
        except Refused as error:
            if OverflowError.__name__ not in str(error):
                raise
            cure = "The CPU hides that, and a GPU would not. Keep that part in fp32."
            return Evidence(len(requests), [f"On {request.probe.name}, {error}. {cure}"])
    return Evidence(len(requests))


def _same_answer(probe: Probe, first: Answer, second: Answer, what: str) -> Evidence:
    """Return the evidence that two of the artifact's answers to a probe are the same. `what` names the second."""
    if not np.isfinite(first.sketch).all():
        return Evidence(problems=[f"The output for {probe.name} is not finite ({probe.describe()})."])
    error = compare(second, first).metrics()[MAX_ERROR]
    return Evidence.of_measures(Measure(_CHANGE, error, _CHANGE_LIMIT, f"{what}, against the first answer"))
