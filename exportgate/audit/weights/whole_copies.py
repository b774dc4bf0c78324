"""Finds the stored matrices that are one source matrix or its transpose, either equal or rounded to the nearest step.

Most are, and they need no hashes: the shape and one corner pick the source, and then every value is compared. Whatever
is not such a copy beyond doubt is left to the full search, so nothing is ever called wrong here.
"""

from collections.abc import Sequence

import numpy as np

from exportgate.audit.weights.line_pairing import LinePairing, is_alike
from exportgate.audit.weights.matrix import WeightMatrix, consecutive_slices
from exportgate.audit.weights.raw_tensor import decode
from exportgate.audit.weights.rounding_error import PLAIN_ROUNDING_ERROR, LineErrors, MatrixComparison, measure_errors
from exportgate.core.arrays import Array

# The first rows and columns. Even at 4 bits, this many values tell unrelated matrices apart.
_CORNER = slice(0, 8)
# Rounding moves a value by half a step at most. The rest allows for a scale that was itself rounded.
_CORNER_TOLERANCE_STEPS = 0.6
# A square tile of this side is transposed within the processor's cache. With a power of two, its rows would compete
# for the same few places there.
_TILE_SIDE = 360


class _SourcesOfOneShape:
    """Source matrices that have the same shape, with their corners side by side."""

    def __init__(self, sources: Sequence[WeightMatrix]) -> None:
        self._sources = sources
        self._corners = np.stack([source.read(_CORNER, _CORNER) for source in sources])

    def with_corner(self, corner: Array, steps: Array) -> list[WeightMatrix]:
        """Return the sources whose corner rounds to this one."""
        tolerances = _CORNER_TOLERANCE_STEPS * steps
        # A model may have thousands of experts, and the first row alone rules out nearly all of them.
        first_row_fits = (np.abs(self._corners[:, 0] - corner[0]) <= tolerances[0]).all(axis=1)
        found = []
        for index in np.flatnonzero(first_row_fits).tolist():
            if (np.abs(self._corners[index] - corner) <= tolerances).all():
                found.append(self._sources[index])
        return found


def find_whole_copies(
    sources: Sequence[WeightMatrix], stored_matrices: Sequence[WeightMatrix]
) -> dict[WeightMatrix, MatrixComparison]:
    """Return the comparison of each stored matrix that is a whole copy of exactly one source."""
    by_shape: dict[tuple[int, int], list[WeightMatrix]] = {}
    for source in sources:
        by_shape.setdefault(source.shape, []).append(source)
    groups = {shape: _SourcesOfOneShape(members) for shape, members in by_shape.items()}

    copies = {}
    for stored in stored_matrices:
        pairings = _pairings_by_corner(stored, groups)
        if len(pairings) != 1:
            continue
        comparison = _compare_as_copy(pairings[0])
        if comparison:
            copies[stored] = comparison
    return copies


def _pairings_by_corner(stored: WeightMatrix, groups: dict[tuple[int, int], _SourcesOfOneShape]) -> list[LinePairing]:
    """Return a pairing with each source that has the stored matrix's shape and corner, as it is or transposed."""
    corner, steps = stored.read_with_steps(_CORNER, _CORNER)
    if not corner.any():
        # Zeros say nothing of where they came from.
        return []
    rows, columns = stored.shape
    pairings = []
    if (rows, columns) in groups:
        for source in groups[rows, columns].with_corner(corner, steps):
            pairings += [LinePairing.in_order(source, axis, stored, axis) for axis in source.line_axes[:1]]
    if (columns, rows) in groups:
        for source in groups[columns, rows].with_corner(corner.T, steps.T):
            pairings += [LinePairing.in_order(source, axis, stored, 1 - axis) for axis in source.line_axes[:1]]
    return pairings


def _compare_as_copy(pairing: LinePairing) -> MatrixComparison | None:
    """Return the comparison of two whole matrices, or None unless they are equal or differ only by plain rounding."""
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
    """Return whether every value of a stored matrix of floats is finite, and equal to the source's."""
    stored = pairing.stored
    is_transposed = pairing.source_axis != pairing.stored_axis
    source_data = pairing.source.data.T if is_transposed else pairing.source.data
    for rows in consecutive_slices(stored.shape[0], _TILE_SIDE):
        for columns in consecutive_slices(stored.shape[1], _TILE_SIDE):
            # The tile is transposed before it is decoded, while its values may still be half as wide.
            source_tile = np.ascontiguousarray(source_data[rows, columns])
            expected = _as_floats(source_tile, pairing.source.dtype)
            found = _as_floats(stored.data[rows, columns], stored.dtype)
            if not np.array_equal(found, expected) or not np.isfinite(expected).all():
                return False
    return True


def _as_floats(data: Array, dtype: str) -> Array:
    """Return the values in fp32, without the copy that `decode` makes of those that are in fp32 already."""
    return data if dtype == "f32" else decode(data, dtype)
