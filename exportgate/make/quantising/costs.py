"""Predicts the loss of storing one matrix in one format: a KL divergence, or one minus a cosine."""

from dataclasses import dataclass

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.precision import Activations, Format

# The sizes of the blocks of activations that may share one scale. 0 is one scale for the whole call.
ACTIVATION_BLOCKS = (0, 32, 64, 128)
NARROWEST_BLOCK = 32
# Rounding to the nearest step leaves an error whose variance is the square of the step over this.
STEP_VARIANCE_DIVISOR = 12
# The bits of an fp32 mantissa that fp16 drops. It keeps 10, so it is off by at most 2 ** -11 of a value.
_DROPPED_BY_FP16 = 0x1FFF
_FP16_RELATIVE_ERROR = 2.0**-11
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Sensitivity:
    """What errors in one matrix cost: e in row r and column c costs e * e * (outputs[r] * inputs[c] + columns[c])."""

    # For its use in products: each row's share of the cost, and each column's cost.
    outputs: Array
    inputs: Array
    # For its use as a table that rows are looked up in: each column's cost.
    columns: Array
    # For each of ACTIVATION_BLOCKS, the cost of rounding to 8 bits what the matrix is multiplied by.
    activations: Array

    def rounding_cost(self, rows: Array, format: Format) -> float:
        """Return the cost of rounding each weight to the nearest value of the format."""
        cost = 0.0
        if format.bits < 32:
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                span = slice(start, start + _ROWS_AT_ONCE)
                cost += self._cost_of_rows(rows[span], self.outputs[span], format)
        return cost

    def activation_cost(self, format: Format, activations: Activations) -> float:
        """Return the cost of the rounding that a runtime applies to the inputs of a matrix in this format."""
        if not format.integer or not activations.startswith("int8"):
            return 0.0
        block = max(format.group, NARROWEST_BLOCK) if activations == "int8-block" else 0
        return float(self.activations[ACTIVATION_BLOCKS.index(block)])

    def _cost_of_rows(self, rows: Array, outputs: Array, format: Format) -> float:
        inputs = self.inputs
        columns = self.columns
        if format.integer:
            # The weights of one group have the same step, so each group is taken as one column.
            group_starts = np.arange(0, rows.shape[1], format.group or rows.shape[1])
            steps = np.maximum.reduceat(np.abs(rows), group_starts, 1) / 2 ** (format.bits - 1)
            variances = np.square(steps) / STEP_VARIANCE_DIVISOR
            inputs = np.add.reduceat(inputs, group_starts)
            columns = np.add.reduceat(columns, group_starts)
        else:
            variances = _fp16_variances(rows)
        # An infinite error times a sensitivity of 0 counts as infinite.
        with np.errstate(invalid="ignore"):
            cost = outputs @ variances @ inputs + (variances @ columns).sum()
            return float(np.nan_to_num(cost, nan=np.inf))


def _fp16_variances(rows: Array) -> Array:
    """Return the variance of each weight's error in fp16, which is infinite for one that overflows."""
    # Many checkpoints were trained with no more bits than fp16 has, and lose nothing.
    loses_bits = (rows.view(np.uint32) & _DROPPED_BY_FP16) > 0
    # An even spread up to the bound gives a third of its square. Most values' bound is lower, which halves that.
    variances: Array = np.square(rows * _FP16_RELATIVE_ERROR) * loses_bits / 6
    variances[np.abs(rows) > np.finfo(np.float16).max] = np.inf
    return variances
