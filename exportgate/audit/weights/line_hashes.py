"""Proposes where source matrices may lie in a stored one, whatever its layout, by a hash of each line.

A line's hash is the signs of some random projections of its first values. A positive scale does not change it, and
rounding seldom does. Each stored line votes for the source lines with its hash, and enough votes make a candidate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from exportgate.audit.weights.line_pairing import (
    FEWEST_PERMUTED_LINES,
    LINE_PREFIX,
    LinePairing,
    cosine_distance,
    find_permutation,
)
from exportgate.audit.weights.matrix import WeightMatrix, consecutive_slices, matrix_axes_by_line_length
from exportgate.core.arrays import Array

# fp32 holds every integer of 24 bits, so one product turns this many signs into a hash.
_HASH_BITS = 24
_PROJECTIONS = np.random.default_rng(0).standard_normal((LINE_PREFIX.stop, _HASH_BITS), np.float32)
_BIT_VALUES = 2 ** np.arange(_HASH_BITS, dtype=np.float32)
_LINES_PER_BLOCK = 4096
# A stored line votes for at most this many source lines, however many share its hash.
_MOST_VOTES_PER_LINE = 8
# A candidate needs more than one vote for every this many lines of the smaller matrix.
_LINES_PER_NEEDED_VOTE = 50
# A stored matrix with fewer lines than this is not taken for a piece of a larger source.
_FEWEST_LINES_IN_PIECE = 4
# Neighbours in a table of positions are alike, so the commonest offset may be one out, and the next is tried too.
_OFFSETS_TRIED = 2
# Votes that agree on no offset show a permutation if the lines that they pair are within this cosine distance.
_PERMUTED_VOTE_DISTANCE = 0.1


@dataclass(frozen=True)
class _Votes:
    """The lines of a stored matrix whose hashes are those of lines in one source matrix, pair by pair."""

    source: WeightMatrix
    source_axis: int
    source_lines: Array
    stored_lines: Array


class LineIndex:
    """The hashes of the lines of some source matrices. Those of each line length are made when first needed."""

    def __init__(self, sources: Sequence[WeightMatrix]) -> None:
        self._sources_by_length = matrix_axes_by_line_length(sources)
        self._tables_by_length: dict[int, _HashTable] = {}

    def candidates(self, stored: WeightMatrix) -> Iterator[LinePairing]:
        """Yield the likeliest pairing with each source that shares enough hashes with a stored matrix."""
        for axis in stored.line_axes:
            length = stored.line_length(axis)
            if length not in self._sources_by_length:
                continue
            if length not in self._tables_by_length:
                self._tables_by_length[length] = _HashTable(self._sources_by_length[length])
            for votes in self._tables_by_length[length].votes(_hash_lines(stored, axis)):
                yield _likeliest_pairing(votes, stored, axis)


class _HashTable:
    """The sorted hashes of source lines that all have one length."""

    def __init__(self, sources: Sequence[tuple[WeightMatrix, int]]) -> None:
        # Each is a matrix and an axis. Their lines are numbered in one sequence, in which each has its start.
        self._sources = sources
        hashes = [_hash_lines(source, axis) for source, axis in sources]
        self._starts = np.cumsum([0, *map(len, hashes)])
        all_hashes = np.concatenate(hashes)
        self._line_numbers = all_hashes.argsort()
        self._sorted_hashes = all_hashes[self._line_numbers]

    def votes(self, stored_hashes: Array) -> Iterator[_Votes]:
        """Yield the votes of a stored matrix's lines for each source that gets enough of them."""
        stored_lines, line_numbers = self._look_up(stored_hashes)
        source_of_vote = self._starts.searchsorted(line_numbers, "right") - 1
        for index, count in zip(*np.unique(source_of_vote, return_counts=True), strict=True):
            source, axis = self._sources[index]
            if _are_enough_votes(count, source.shape[axis], len(stored_hashes)):
                is_for_source = source_of_vote == index
                source_lines = line_numbers[is_for_source] - self._starts[index]
                yield _Votes(source, axis, source_lines, stored_lines[is_for_source])

    def _look_up(self, stored_hashes: Array) -> tuple[Array, Array]:
        """Return pairs with equal hashes, as an array of stored lines and one of the table's line numbers."""
        # Hashes that are in order are found several times faster.
        order = stored_hashes.argsort()
        bucket_starts = self._sorted_hashes.searchsorted(stored_hashes[order], "left")
        bucket_ends = self._sorted_hashes.searchsorted(stored_hashes[order], "right")
        bucket_sizes = bucket_ends - bucket_starts
        voters, vote_numbers = np.nonzero(np.arange(_MOST_VOTES_PER_LINE) < bucket_sizes[:, None])
        # Each line starts elsewhere in a crowded bucket, so that all of its members get votes.
        places_in_bucket = (voters + vote_numbers) % bucket_sizes[voters]
        return order[voters], self._line_numbers[bucket_starts[voters] + places_in_bucket]


def _hash_lines(matrix: WeightMatrix, axis: int) -> Array:
    hashes = []
    for block in consecutive_slices(matrix.shape[axis], _LINES_PER_BLOCK):
        prefixes = matrix.lines(axis, block, LINE_PREFIX)
        signs = prefixes @ _PROJECTIONS[: prefixes.shape[1]] > 0
        hashes.append(signs @ _BIT_VALUES)
    return np.concatenate(hashes).astype(np.int32)


def _are_enough_votes(vote_count: int, source_line_count: int, stored_line_count: int) -> bool:
    if stored_line_count < _FEWEST_LINES_IN_PIECE <= source_line_count:
        return False
    return vote_count > min(source_line_count, stored_line_count) / _LINES_PER_NEEDED_VOTE


def _likeliest_pairing(votes: _Votes, stored: WeightMatrix, stored_axis: int) -> LinePairing:
    """Return the source's lines in order, at the offset that fits best, or else in the order that the votes show."""
    source = votes.source
    fewer_lines = min(source.shape[votes.source_axis], stored.shape[stored_axis])
    offsets, offset_counts = np.unique(votes.stored_lines - votes.source_lines, return_counts=True)
    commonest_offsets = offsets[np.argsort(-offset_counts)[:_OFFSETS_TRIED]].tolist()
    pairings = []
    for offset in sorted({0, *commonest_offsets}, key=abs):
        pairing = LinePairing.in_order(source, votes.source_axis, stored, stored_axis, offset)
        if pairing.line_count > fewer_lines / 2:
            pairings.append(pairing)
    in_order = min(pairings, key=cosine_distance) if len(pairings) > 1 else pairings[0]

    has_one_offset = offset_counts.max() >= len(votes.stored_lines) / 2
    if has_one_offset or fewer_lines < FEWEST_PERMUTED_LINES:
        return in_order
    as_voted = LinePairing(source, votes.source_axis, votes.source_lines, stored, stored_axis, votes.stored_lines)
    if cosine_distance(as_voted) < _PERMUTED_VOTE_DISTANCE:
        return find_permutation(in_order) or in_order
    return in_order
