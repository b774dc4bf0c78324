"""A router whose scores are all but tied may rightly choose either expert. See docs/method/tolerances.md.

Both functions return the request for the answer that the reference could rightly give and that is nearest to another.
"""

import math
from collections.abc import Sequence

from exportgate.core.arrays import digest_arrays
from exportgate.core.precision import Rounding
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import compare
from exportgate.metrics.measure import MAX_ERROR, MEAN_ERROR, Measure
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.pairing import Pairing
from exportgate.plan.probe_requests import Reroute
from exportgate.plan.request import Request

# The limit on any position's error, over the usual error.
_PEAK = 4
# The usual error of a twin in each format of floats, with room to spare.
_USUAL_ERRORS = {"fp32": 2.5e-4, "fp16": 1e-2, "bf16": 8e-2}


def routed_like_artifact(
    pairing: Pairing,
    answers: Answers,
    probe: Probe,
    actual: Answer,
    expected: Request[Answer],
    measures: Sequence[Measure],
) -> Request[Answer]:
    """Return what to use in place of `expected`, for an `actual` answer that is over the limits of these measures."""
    limits = {measure.metric: measure.limit for measure in measures}
    usual = min(limits[MAX_ERROR] / _PEAK, limits.get(MEAN_ERROR, math.inf))
    if not usual < _largest_error(actual, answers.get(expected)) < math.inf:
        return expected
    return _reroute(pairing, probe, actual, usual, limits[MAX_ERROR])


def routed_like_twin(
    pairing: Pairing, answers: Answers, probe: Probe, twin: Answer, exact: Request[Answer], rounding: Rounding
) -> Request[Answer]:
    """Return what to hold a twin against in place of `exact`.

    One changed choice of a twin in floats would widen its limits a hundred times. Rounding to integers changes many
    choices, and those are part of the error that the twin predicts.
    """
    if rounding.weights not in _USUAL_ERRORS or rounding.activations not in _USUAL_ERRORS:
        return exact
    usual = max(_USUAL_ERRORS[rounding.weights], _USUAL_ERRORS[rounding.activations])
    if not _PEAK * usual < _largest_error(twin, answers.get(exact)) < math.inf:
        return exact
    return _reroute(pairing, probe, twin, usual, _PEAK * usual)


def _largest_error(actual: Answer, expected: Answer) -> float:
    return float(compare(actual.sketch_only(), expected.sketch_only()).errors.max())


def _reroute(pairing: Pairing, probe: Probe, wanted: Answer, usual: float, limit: float) -> Reroute:
    return Reroute(pairing.reference, probe, wanted, digest_arrays(wanted.sketch), usual, limit)
