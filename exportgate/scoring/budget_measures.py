"""Pairs each of a score's metrics with its budget, which is the most loss that the user accepts."""

import math
from collections.abc import Mapping, Sequence

from exportgate.core.errors import GateError
from exportgate.core.precision import PRECISIONS
from exportgate.metrics.measure import Measure, Metric

# From this many positions on, a mean or a share is steady.
MANY_POSITIONS = 128


def budget_measures(
    metrics: Sequence[Metric],
    values: Mapping[Metric, float],
    count: int,
    own: Mapping[str, float],
    precision: str | None,
) -> list[Measure]:
    """Return each value with its limit: the user's `own` budget, or else the default one for a `precision`.

    The values are over `count` positions. With no precision, only the user's budgets hold. It raises if one of those
    has no value to limit.
    """
    measured = [metric for metric in metrics if metric in values]
    wanted = {metric.budget for metric in metrics if metric.budget and metric.budget in own}
    unmeasured = sorted(wanted - {metric.budget for metric in measured})
    if unmeasured:
        raise GateError(f"There are too few inputs to measure {unmeasured[0]}. Add some, or remove that budget.")

    measures = []
    for metric in measured:
        if metric.budget and metric.budget in own:
            measures.append(Measure(metric, values[metric], own[metric.budget], f"your budget {metric.budget}"))
        elif precision and metric.defaults:
            limit = metric.defaults[PRECISIONS.index(precision)]
            if metric.counted and count < MANY_POSITIONS:
                # Among few positions each near-tie is several per cent, so the default allows for sampling error.
                standard_error = math.sqrt(limit * (1 - limit) / count)
                limit = max(0, limit - 3 * standard_error - 1 / count)
            basis = f"the default budget {metric.budget} for {precision}"
            measures.append(Measure(metric, values[metric], limit, basis))
    return measures
