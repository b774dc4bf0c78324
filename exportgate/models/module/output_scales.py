"""Measures how a module's float outputs vary over its samples, which is what their errors are relative to."""

from collections.abc import Sequence

import numpy as np

from exportgate.core.arrays import Array
from exportgate.pipelines.module_facts import OutputScale

# An output may hold unlike things, such as a price and a probability. One of so few columns has a scale for each, if
# there are enough rows to measure one.
_MOST_COLUMNS = 16
_FEWEST_ROWS = 8
# Any other has one spread, unless that is larger than this. Its small columns would then hide behind its large ones.
_LARGEST_SHARED_SPREAD = 10
# fp32's noise grows with a value's size. So no spread is under this share of that, nor is a column's under the other
# share of the output's largest value, or of 1.
_LEAST_SHARE_OF_SIZE = 0.02
_LEAST_SHARE_OF_LARGEST = 1e-3
# A repeated value that is this many times lower than any other is a mask's, such as -1e4 or -1e9.
_MASK_RATIO = 100


def output_scale(rows: Array, row_axes: Sequence[int | str]) -> OutputScale:
    """Return the scale of an output [row, value]. `row_axes` are the axes of one row: a size, or a free axis's name."""
    rows = rows.astype(np.float64)
    masked_below = _masked_below(rows)
    values = np.ma.masked_less(rows, -np.inf if masked_below is None else masked_below)

    size = float(np.sqrt(np.square(values).mean()))
    spread = max(float(values.std()), _LEAST_SHARE_OF_SIZE * size) or 1.0
    is_fixed = all(isinstance(axis, int) for axis in row_axes)
    if is_fixed and rows.shape[1] <= _MOST_COLUMNS and len(rows) >= _FEWEST_ROWS:
        least = _LEAST_SHARE_OF_LARGEST * min(1, np.abs(values).max())
        # A column that is always 0 has no scale of its own.
        least_by_column = np.where(np.abs(values).max(0).filled(0) > 0, least, min(1, spread))
        return OutputScale(*_by_column(values, least_by_column), masked_below)

    candidates = [OutputScale((float(values.mean()),), (spread,), masked_below)]
    if spread > _LARGEST_SHARED_SPREAD and row_axes:
        first, last = row_axes[0], row_axes[-1]
        if isinstance(last, int):
            candidates.append(OutputScale(*_by_column(values.reshape(-1, last), 1), masked_below))
        if isinstance(first, int):
            by_first_axis = values.reshape(len(rows), first, -1).swapaxes(1, 2).reshape(-1, first)
            candidates.append(OutputScale(*_by_column(by_first_axis, 1), masked_below, columns_lead=True))
    # The axis that parts the small values from the large ones gives the smallest spreads.
    return min(candidates, key=lambda scale: np.log(scale.spread).mean())


def _by_column(values: np.ma.MaskedArray, least_spread: float | Array) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the centre and the spread of each column."""
    sizes = np.sqrt(np.square(values).mean(0).filled(0))
    spreads = np.maximum(values.std(0).filled(0), np.maximum(_LEAST_SHARE_OF_SIZE * sizes, least_spread))
    return tuple(values.mean(0).filled(0).tolist()), tuple(spreads.tolist())


def _masked_below(rows: Array) -> float | None:
    """Return a value between a mask's and the real ones, if some places are masked. They would swamp the spread."""
    lowest = rows.min()
    others = rows[rows != lowest]
    largest_other = np.abs(others).max(initial=1)
    is_repeated = np.count_nonzero(rows == lowest) > 1
    if others.size and (lowest == -np.inf or (is_repeated and lowest < -_MASK_RATIO * largest_other)):
        return float(-_MASK_RATIO / 2 * largest_other)
    return None
