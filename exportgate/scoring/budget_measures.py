"""Whether a loss, explained or not, is more than the user accepts."""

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
    """The user's `own` budgets, and the defaults for a `precision`. The values are over `count` positions."""
    measured, measures = [metric for metric in metrics if metric in values], []
    for key in sorted({metric.budget or "" for metric in metrics} & {*own} - {metric.budget for metric in measured}):
        raise GateError(f"There are too few inputs to measure {key}. Add some, or remove that budget.")
    for metric in measured:
        if metric.budget and metric.budget in own:
            measures.append(Measure(metric, values[metric], own[metric.budget], f"your budget {metric.budget}"))
        elif precision and metric.defaults:
            limit = metric.defaults[PRECISIONS.index(precision)]
            if metric.counted and count < MANY_POSITIONS:
                # Among few positions each near-tie is several per cent, so the default allows for sampling error.
                limit = max(0, limit - 3 * math.sqrt(limit * (1 - limit) / count) - 1 / count)
            basis = f"the default budget {metric.budget} for {precision}"
            measures.append(Measure(metric, values[metric], limit, basis))
    return measures
