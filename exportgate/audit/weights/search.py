"""Finds where each of a checkpoint's matrices lies in an artifact, by value and without regard to names."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from exportgate.audit.weights.expert_stacks import Matches, align_experts
from exportgate.audit.weights.line_hashes import LineIndex
from exportgate.audit.weights.line_pairing import (
    ALIKE_COSINE,
    COSINE_NOISE,
    FEWEST_PERMUTED_LINES,
    LEAST_PERMUTED_SHARE,
    LinePairing,
    cosine_distance,
    find_permutation,
    is_alike,
)
from exportgate.audit.weights.matrix import WeightMatrix
from exportgate.audit.weights.rounding_error import WHOLLY_WRONG_SHARE, MatrixComparison, compare_lines
from exportgate.audit.weights.whole_copies import find_whole_copies

# One scale for a whole tensor with an outlier leaves lines with as low a cosine as this. So faint a match is kept only
# if nothing in it is wrong, since it may be another matrix.
_FAINT_COSINE = 0.45
# A wholly wrong matrix that differs by more than this share of its norm is another matrix, and not a faulty copy.
_LARGEST_DISTANCE = 0.35


def match_matrices(sources: Sequence[WeightMatrix], stored_matrices: Sequence[WeightMatrix]) -> list[MatrixComparison]:
    """Return a comparison for each place in the stored matrices where a source lies, whether right or wrong."""
    # Masks hold infinities, and a broken matrix may hold anything.
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        matches = _match_copies_and_hashes(sources, stored_matrices)
        matches = _match_remainder_by_shape(sources, matches)
        matches = align_experts(sources, matches)
    return [comparison for comparisons in matches.values() for comparison in comparisons]


def _match_copies_and_hashes(sources: Sequence[WeightMatrix], stored_matrices: Sequence[WeightMatrix]) -> Matches:
    """Return what each stored matrix holds: the sources that it is whole copies of, or else what its hashes lead to."""
    copies = find_whole_copies(sources, stored_matrices)
    copied_sources = {comparison.pairing.source for comparisons in copies.values() for comparison in comparisons}
    index = LineIndex(sources)
    # A source with no copy of its own may lie within a copy of another, as the first rows of a table do.
    index_of_uncopied = LineIndex([source for source in sources if source not in copied_sources])
    matches = {}
    for stored in stored_matrices:
        if stored in copies and not any(map(is_alike, index_of_uncopied.candidates(stored))):
            matches[stored] = copies[stored]
        else:
            matches[stored] = _choose_sources(index.candidates(stored), ALIKE_COSINE)
    return matches


def _match_remainder_by_shape(sources: Sequence[WeightMatrix], matches: Matches) -> Matches:
    """Return the matches, with each stored matrix that has none tried against the unmatched sources of its shape.

    A matrix with few lines, or with coarsely rounded ones, may share no hash with its source.
    """
    matched_sources = {comparison.pairing.source for comparisons in matches.values() for comparison in comparisons}
    unmatched_sources = [source for source in sources if source not in matched_sources]
    completed = dict(matches)
    for stored, comparisons in matches.items():
        if comparisons:
            continue
        pairings = [pairing for source in unmatched_sources for pairing in _pairings_by_shape(source, stored)]
        found = _choose_sources(pairings, ALIKE_COSINE)
        if not found:
            faint = _choose_sources(pairings, _FAINT_COSINE)
            found = [comparison for comparison in faint if not comparison.wrong_share]
        completed[stored] = found
    return completed


def _pairings_by_shape(source: WeightMatrix, stored: WeightMatrix) -> list[LinePairing]:
    """Return each way to pair two whole matrices line for line, as they are or transposed."""
    pairings = []
    for source_axis in source.line_axes:
        for stored_axis in (0, 1):
            stored_shape = stored.shape if stored_axis == source_axis else stored.shape[::-1]
            if source.shape == stored_shape:
                pairings.append(LinePairing.in_order(source, source_axis, stored, stored_axis))
    return pairings


def _choose_sources(candidates: Iterable[LinePairing], least_cosine: float) -> list[MatrixComparison]:
    """Return the comparisons of one stored matrix. Each line goes to the likest source, and to that source's copies."""
    pairings_of: dict[WeightMatrix, list[LinePairing]] = {}
    distance_of: dict[WeightMatrix, float] = {}
    for pairing in candidates:
        distance = cosine_distance(pairing)
        if distance < 1 - least_cosine:
            pairings_of.setdefault(pairing.source, []).append(pairing)
            distance_of[pairing.source] = min(distance, distance_of.get(pairing.source, 1))

    chosen: list[MatrixComparison] = []
    for source in sorted(distance_of, key=lambda source: distance_of[source]):
        pairings = sorted(pairings_of[source], key=lambda pairing: pairing.source_axis)
        # Its rivals are the sources already chosen for the same stored lines.
        rivals = [other for other in chosen if all(_overlaps(pairing, other.pairing) for pairing in pairings)]
        is_as_alike = all(distance_of[source] <= distance_of[rival.pairing.source] + COSINE_NOISE for rival in rivals)
        if not is_as_alike and not any(rival.wrong_share for rival in rivals):
            continue
        comparison = _compare_best_layout(pairings)
        if _is_coincidence(comparison):
            continue
        # A source that fits displaces one that only came near.
        displaced = [rival for rival in rivals if rival.wrong_share > comparison.wrong_share]
        if any(_fits_better(rival, comparison) for rival in rivals if rival not in displaced):
            continue
        chosen = [other for other in chosen if other not in displaced]
        chosen.append(comparison)
    return chosen


def _overlaps(pairing: LinePairing, other: LinePairing) -> bool:
    """Return whether `other` claims most of the pairing's stored lines. Rows always cross columns."""
    if pairing.stored_axis != other.stored_axis:
        return True
    return bool(np.isin(pairing.stored_lines, other.stored_lines).mean() > 0.5)


def _fits_better(one: MatrixComparison, other: MatrixComparison) -> bool:
    return one.wrong_share < other.wrong_share or one.distance < other.distance


def _is_coincidence(comparison: MatrixComparison) -> bool:
    """Return whether lines that differ are other weights that only look alike, and so are no fault."""
    if not comparison.wrong_share:
        return False
    # A distance of NaN is not near either.
    is_near = comparison.distance < _LARGEST_DISTANCE
    if comparison.wrong_share > WHOLLY_WRONG_SHARE and not is_near:
        return True
    # A few lines that were cut from a table and folded into a constant may lie beside any others.
    pairing = comparison.pairing
    is_all_of_source = pairing.line_count == pairing.source.shape[pairing.source_axis]
    is_all_of_stored = pairing.line_count == pairing.stored.shape[pairing.stored_axis]
    return pairing.line_count < FEWEST_PERMUTED_LINES and not (is_all_of_source and is_all_of_stored)


def _compare_best_layout(pairings: Sequence[LinePairing]) -> MatrixComparison:
    """Return the comparison under the first layout in which nothing is wrong, or else under that with the least."""
    tried = []
    for pairing in pairings:
        tried.append(compare_lines(pairing))
        if tried[-1].by_line.wrong_share > LEAST_PERMUTED_SHARE:
            permuted = find_permutation(pairing)
            if permuted:
                tried.append(compare_lines(permuted))
        if not tried[-1].wrong_share:
            break
    return min(tried, key=lambda comparison: comparison.wrong_share)
