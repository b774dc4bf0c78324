"""The loss that is predicted for one matrix in one format: KL divergence, or one minus a cosine."""

from dataclasses import dataclass

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.precision import Activations, Format

# How many activations share a scale. 0 is all of a call's.
BLOCKS = (0, 32, 64, 128)
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Sensitivity:
    """An error e in row r and column c costs e * e * (outputs[r] * inputs[c] + columns[c])."""

    outputs: Array
    inputs: Array
    # For a table that rows are looked up in.
    columns: Array
    # By BLOCKS: the cost of rounding what it is multiplied by.
    activations: Array

    def of_plain(self, rows: Array, format: Format) -> float:
        """Of rounding each weight to the nearest step."""
        starts = range(0, len(rows), _ROWS_AT_ONCE) if format.bits < 32 else ()
        return sum(self._of_piece(rows, slice(start, start + _ROWS_AT_ONCE), format) for start in starts)

    def of_activations(self, format: Format, activations: Activations) -> float:
        if not format.integer or not activations.startswith("int8"):
            return 0.0
        return float(self.activations[BLOCKS.index(max(format.group, 32) if activations == "int8-block" else 0)])

    def _of_piece(self, rows: Array, span: slice, format: Format) -> float:
        piece, inputs, columns = rows[span], self.inputs, self.columns
        if format.integer:
            edges = np.arange(0, piece.shape[1], format.group or piece.shape[1])
            errors = np.square(np.maximum.reduceat(np.abs(piece), edges, 1) / 2 ** (format.bits - 1)) / 12
            inputs, columns = np.add.reduceat(inputs, edges), np.add.reduceat(columns, edges)
        else:
            # fp16 keeps 10 bits of the mantissa. Many checkpoints were trained with fewer, and lose nothing.
            errors = np.square(piece * 2.0**-11) * (piece.view(np.uint32) & 0x1FFF > 0) / 6
            errors[np.abs(piece) > np.finfo(np.float16).max] = np.inf
        with np.errstate(invalid="ignore"):
            return float(np.nan_to_num(self.outputs[span] @ errors @ inputs + (errors @ columns).sum(), nan=np.inf))
