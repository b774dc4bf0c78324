"""Measures how a module's float outputs vary over its samples, which is what their errors are relative to."""

import numpy as np

from exportgate.core.arrays import Array
from exportgate.pipelines.module_facts import OutputScale

# An output of so few columns may hold unlike things, such as a price and a probability. Each then has a scale of its
# own, if there are enough rows to measure one.
_MOST_COLUMNS = 16
_FEWEST_ROWS = 8
# fp32's noise grows with a value's size. So no spread is under this share of that, nor is a column's under the other
# share of the output's largest value, or of 1.
_LEAST_SHARE_OF_SIZE = 0.02
_LEAST_SHARE_OF_LARGEST = 1e-3
# A repeated value that is this many times lower than any other is a mask's, such as -1e9.
_MASK_RATIO = 1000


def output_scale(rows: Array, has_columns: bool) -> OutputScale:
    """Return the scale of an output [row, value]. `has_columns` says that each value is one column, at any size."""
    rows = rows.astype(np.float64)
    masked_below = _masked_below(rows)
    values = np.ma.masked_less(rows, -np.inf if masked_below is None else masked_below)

    size = float(np.sqrt(np.square(values).mean()))
    spread = max(float(values.std()), _LEAST_SHARE_OF_SIZE * size) or 1.0
    if not has_columns or rows.shape[1] > _MOST_COLUMNS or len(rows) < _FEWEST_ROWS:
        return OutputScale((float(values.mean()),), (spread,), masked_below)

    column_spreads = values.std(0).filled(0)
    column_sizes = np.sqrt(np.square(values).mean(0).filled(0))
    floors = np.maximum(_LEAST_SHARE_OF_SIZE * column_sizes, _LEAST_SHARE_OF_LARGEST * min(1, np.abs(values).max()))
    # A column that is always 0 has no scale of its own.
    spreads = np.where(column_sizes > 0, np.maximum(column_spreads, floors), spread)
    return OutputScale(tuple(values.mean(0).filled(0).tolist()), tuple(spreads.tolist()), masked_below)


def _masked_below(rows: Array) -> float | None:
    """Return a value between a mask's and the real ones, if some places are masked. They would swamp the spread."""
    lowest = rows.min()
    others = np.abs(rows[rows != lowest]).max(initial=0)
    is_repeated = np.count_nonzero(rows == lowest) > 1
    if others and (lowest == -np.inf or (is_repeated and lowest < -_MASK_RATIO * others)):
        return float(-_MASK_RATIO / 10 * others)
    return None
