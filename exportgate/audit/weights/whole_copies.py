"""Finds the stored matrices that are whole source matrices, either equal or rounded to the nearest step.

Most are one source or its transpose, or a few end to end, as the joined query, key and value of attention are. These
need no hashes: the line length and one corner pick each source, and then every value is compared. Whatever is not such
a copy beyond doubt is left to the full search, so nothing is ever called wrong here.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from exportgate.audit.weights.line_pairing import LinePairing, is_alike
from exportgate.audit.weights.matrix import SHORTEST_LINE, WeightMatrix, consecutive_slices, matrix_axes_by_line_length
from exportgate.audit.weights.raw_tensor import decode
from exportgate.audit.weights.rounding_error import PLAIN_ROUNDING_ERROR, LineErrors, MatrixComparison, measure_errors
from exportgate.core.arrays import Array
from exportgate.core.threads import map_in_threads

# A corner is the first values of the first lines. It has two lines because an embedding's first may be all zeros.
_CORNER_LINES = 2
_CORNER_POSITIONS = slice(0, SHORTEST_LINE)
# Rounding moves a value by half a step, or by a whole one at the end of the range that has one step fewer. The rest
# allows for a scale that was itself rounded.
_CORNER_TOLERANCE_STEPS = 1.1
# A square tile of this side is transposed within the processor's cache. With a power of two, its rows would compete
# for the same few places there.
_TILE_SIDE = 360


class _CornerTable:
    """The corners of source matrices, each read along an axis whose lines all have one length."""

    def __init__(self, matrix_axes: Sequence[tuple[WeightMatrix, int]]) -> None:
        self._matrix_axes = [(source, axis) for source, axis in matrix_axes if source.shape[axis] >= _CORNER_LINES]
        corners = [source.lines(axis, slice(0, _CORNER_LINES), _CORNER_POSITIONS) for source, axis in self._matrix_axes]
        self._corners = np.reshape(corners, (-1, _CORNER_LINES * SHORTEST_LINE))

    def pairing_at(self, stored: WeightMatrix, axis: int, offset: int) -> LinePairing | None:
        """Return the pairing with the source whose corner is at this stored line, or None if none or several fit."""
        lines_left = stored.shape[axis] - offset
        if lines_left < _CORNER_LINES:
            return None
        corner, steps = stored.lines_with_steps(axis, slice(offset, offset + _CORNER_LINES), _CORNER_POSITIONS)
        if not corner.any():
            # Zeros say nothing of where they came from.
            return None
        fitting = self._rounding_to(corner.ravel(), _CORNER_TOLERANCE_STEPS * steps.ravel())
        if len(fitting) != 1:
            return None
        source, source_axis = self._matrix_axes[fitting[0]]
        if source.shape[source_axis] > lines_left:
            return None
        return LinePairing.in_order(source, source_axis, stored, axis, offset)

    def _rounding_to(self, corner: Array, tolerances: Array) -> Array:
        """Return the indices of the corners that are within the tolerances of this one."""
        # A model may have thousands of experts, and one value alone rules out most of them.
        near = np.flatnonzero(np.abs(self._corners[:, -1] - corner[-1]) <= tolerances[-1])
        fits = (np.abs(self._corners[near] - corner) <= tolerances).all(axis=1)
        return np.asarray(near[fits])


def find_whole_copies(
    sources: Sequence[WeightMatrix], stored_matrices: Sequence[WeightMatrix]
) -> dict[WeightMatrix, list[MatrixComparison]]:
    """Return the comparisons of each stored matrix that consists of whole copies of sources, and of nothing else."""
    tables = {length: _CornerTable(axes) for length, axes in matrix_axes_by_line_length(sources).items()}
    found = map_in_threads(partial(_as_whole_copies, tables), stored_matrices)
    return {stored: comparisons for stored, comparisons in zip(stored_matrices, found, strict=True) if comparisons}


def _as_whole_copies(tables: Mapping[int, _CornerTable], stored: WeightMatrix) -> list[MatrixComparison]:
    """Return the comparison with each source that a stored matrix consists of, or none if it is anything else."""
    layouts = [_sources_end_to_end(stored, axis, tables) for axis in stored.line_axes]
    layouts = [pairings for pairings in layouts if pairings]
    if not layouts:
        return []
    # One source is found both by its rows and by its columns, and the rows are taken.
    pairings = min(layouts, key=lambda pairings: pairings[0].source_axis)
    comparisons = [comparison for comparison in map(_compare_as_copy, pairings) if comparison]
    return comparisons if len(comparisons) == len(pairings) else []


def _sources_end_to_end(stored: WeightMatrix, axis: int, tables: Mapping[int, _CornerTable]) -> list[LinePairing]:
    """Return pairings with the sources that fill a stored matrix along one axis, going by their corners, or none."""
    table = tables.get(stored.line_length(axis))
    if table is None:
        return []
    pairings = []
    offset = 0
    while offset < stored.shape[axis]:
        pairing = table.pairing_at(stored, axis, offset)
        if pairing is None:
            return []
        pairings.append(pairing)
        offset += pairing.line_count
    return pairings


def _compare_as_copy(pairing: LinePairing) -> MatrixComparison | None:
    """Return the comparison of a whole source with its copy, or None unless they differ by plain rounding at most."""
    are_floats = not pairing.stored.scale and not pairing.source.scale
    if are_floats and _are_equal(pairing):
        by_line = LineErrors.none(pairing.line_count)
        by_position = LineErrors.none(pairing.line_length)
        return MatrixComparison(pairing, by_line, by_position, distance=0.0)
    # Very coarse steps would explain any difference.
    if not is_alike(pairing):
        return None
    comparison = measure_errors(pairing)
    if comparison.wrong_share or comparison.error > PLAIN_ROUNDING_ERROR:
        return None
    return comparison


def _are_equal(pairing: LinePairing) -> bool:
    """Return whether every value of a whole source is finite, and equal to its stored copy's. Both hold floats."""
    stored = pairing.stored
    own_lines = slice(pairing.stored_lines[0], pairing.stored_lines[-1] + 1)
    stored_data = stored.data[:, own_lines] if pairing.stored_axis else stored.data[own_lines]
    is_transposed = pairing.source_axis != pairing.stored_axis
    source_data = pairing.source.data.T if is_transposed else pairing.source.data
    for rows in consecutive_slices(stored_data.shape[0], _TILE_SIDE):
        for columns in consecutive_slices(stored_data.shape[1], _TILE_SIDE):
            # The tile is transposed before it is decoded, while its values may still be half as wide.
            source_tile = np.ascontiguousarray(source_data[rows, columns])
            expected = _as_floats(source_tile, pairing.source.dtype)
            found = _as_floats(stored_data[rows, columns], stored.dtype)
            if not np.array_equal(found, expected) or not np.isfinite(expected).all():
                return False
    return True


def _as_floats(data: Array, dtype: str) -> Array:
    """Return the values in fp32, without the copy that `decode` makes of those that are in fp32 already."""
    return data if dtype == "f32" else decode(data, dtype)
