"""Finds the matrices in which a fixed recipe loses most. This runs in a worker."""

from pathlib import Path

from exportgate.core.precision import BITS, Format, Rounding
from exportgate.make.quantising.calibration_inputs import calibration_inputs
from exportgate.make.quantising.differentiable import DifferentiableModel
from exportgate.make.quantising.sensitivity import measure_sensitivity
from exportgate.models.source import SourceModel

# This many inputs and vectors are enough to rank the matrices, and take a few seconds for a small model.
_INPUTS = 12
_VECTORS = 512


def predicted_costs(source: SourceModel, calibration: Path | None, rounding: Rounding) -> dict[str, float]:
    """Return, by each parameter's name, the loss that is predicted if its weights are rounded to the nearest step."""
    with calibration_inputs(source, calibration) as inputs:
        # Built-in inputs come in twos of one kind, so taking every other one covers more kinds.
        items = inputs.with_replies(inputs.fitted[: 2 * _INPUTS : 2])
        measurement = measure_sensitivity(DifferentiableModel(inputs.source), items, _VECTORS, print)

    format = Format(BITS[rounding.weights], rounding.group or 0)
    costs: dict[str, float] = {}
    for matrix in measurement.sums:
        sensitivity = measurement.sensitivity(matrix)
        cost = sensitivity.rounding_cost(matrix.rows.numpy(), format)
        cost += sensitivity.activation_cost(format, rounding.activations)
        # A layer's experts are parts of one parameter.
        costs[matrix.name] = costs.get(matrix.name, 0.0) + cost
    return costs
