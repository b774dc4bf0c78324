"""Which matrices a fixed recipe loses most in. This runs in a worker."""

from collections import Counter
from pathlib import Path

from exportgate.core.precision import BITS, Format, Rounding
from exportgate.make.quantising.inputs import calibration_inputs
from exportgate.make.quantising.running import Running
from exportgate.make.quantising.sensitivity import measure
from exportgate.models.source import SourceModel

# Enough to put them in order, and a few seconds for a small model.
_INPUTS, _VECTORS = 12, 512


def predicted_costs(source: SourceModel, calibration: Path | None, rounding: Rounding) -> dict[str, float]:
    """By the parameter's name, where each weight is rounded to the nearest step."""
    with calibration_inputs(source, calibration) as inputs:
        # Every other one, since two in a row are of one kind.
        items = inputs.with_replies(inputs.fitted[: 2 * _INPUTS : 2])
        measured = measure(Running(inputs.source), items, _VECTORS, print)
    costs, format = Counter[str](), Format(BITS[rounding.weights], rounding.group or 0)
    for weight in measured.sums:
        found = measured.sensitivity(weight)
        cost = found.of_plain(weight.rows.numpy(), format) + found.of_activations(format, rounding.activations)
        costs[weight.name] += cost  # type: ignore[assignment]
    return dict(costs)
