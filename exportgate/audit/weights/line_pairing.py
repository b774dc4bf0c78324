"""Says which lines of a stored matrix hold which lines of a source matrix, and roughly how alike those are."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from exportgate.audit.weights.matrix import WeightMatrix, consecutive_slices
from exportgate.audit.weights.scale_grid import Selection
from exportgate.core.arrays import Array

# Lines are recognised by their first values, and only then compared whole.
LINE_PREFIX = slice(0, 64)
# The least cosine at which two lines are taken for the same. Rounding to 2 bits leaves about 0.9.
ALIKE_COSINE = 0.8
# Fewer lines out of place than this, or than this share of them, are a mistake and not a layout.
FEWEST_PERMUTED_LINES = 8
LEAST_PERMUTED_SHARE = 0.05
# Cosines that are this close differ only by fp32's arithmetic.
COSINE_NOISE = 1e-6

# A block of this many values fits in the processor's cache.
_VALUES_PER_BLOCK = 2**17
_FEWEST_LINES_PER_BLOCK = 32
# How many lines are enough to tell whether two matrices are alike.
_LIKENESS_SAMPLE_LINES = 61
# The search for a permutation holds every line against every other, in blocks, so it gives up on two large tables.
_MOST_LINE_PAIRS = 2**30
_LINES_PER_SEARCH_BLOCK = 256
# In a permutation, the different partners must number at least this share of the lines that are not all zeros.
_LEAST_DISTINCT_SHARE = 0.9


@dataclass(frozen=True)
class Fold:
    """What an exporter multiplied or added into a matrix, such as a scale, a norm's weights or a constant row."""

    # Each is one number, or one for each position.
    factor: float | Array = 1.0
    shift: float | Array = 0.0
    # Whether each line has a factor of its own as well, and whether that factor may be 0.
    per_line: bool = False
    line_factor_may_be_zero: bool = False


@dataclass(frozen=True, eq=False)
class LinePairing:
    """The hypothesis that the source's `source_lines` lie, one for one, at the stored matrix's `stored_lines`."""

    source: WeightMatrix
    source_axis: int
    source_lines: Array
    stored: WeightMatrix
    stored_axis: int
    stored_lines: Array
    fold: Fold | None = None

    @classmethod
    def in_order(
        cls, source: WeightMatrix, source_axis: int, stored: WeightMatrix, stored_axis: int, offset: int = 0
    ) -> "LinePairing":
        """Return the pairing of each source line with the stored line `offset` further on, where there is one."""
        first = max(0, -offset)
        end = min(source.shape[source_axis], stored.shape[stored_axis] - offset)
        source_lines = np.arange(first, end)
        return cls(source, source_axis, source_lines, stored, stored_axis, source_lines + offset)

    @property
    def line_count(self) -> int:
        """The number of lines that are paired."""
        return len(self.stored_lines)

    @property
    def line_length(self) -> int:
        """The number of values in each line."""
        return self.stored.line_length(self.stored_axis)

    def blocks(self) -> Iterator[tuple[Selection, Selection]]:
        """Yield all the paired lines a block at a time, as a selection of the source's and one of the stored."""
        lines_per_block = max(_FEWEST_LINES_PER_BLOCK, _VALUES_PER_BLOCK // self.line_length)
        for block in consecutive_slices(self.line_count, lines_per_block):
            yield _as_selection(self.source_lines[block]), _as_selection(self.stored_lines[block])

    def sample(self, count: int) -> "LinePairing":
        """Return the pairing of at most `count` of its lines, evenly spread."""
        stride = math.ceil(self.line_count / count)
        return replace(self, source_lines=self.source_lines[::stride], stored_lines=self.stored_lines[::stride])


def _as_selection(indices: Array) -> Selection:
    """Return consecutive indices as a slice, which reads much faster, and any others as they are."""
    if (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return indices


def cosine_distance(pairing: LinePairing) -> float:
    """Return 1 less the mean cosine of a sample of the paired lines: 0 if they are alike, and near 1 if unrelated.

    Only the likest third of the sample counts, so that a matrix is still recognised when much of it is wrong.
    """
    sample = pairing.sample(_LIKENESS_SAMPLE_LINES)
    source = _unit_prefixes(sample.source, sample.source_axis, sample.source_lines)
    stored = _unit_prefixes(sample.stored, sample.stored_axis, sample.stored_lines)
    # The sign is dropped, since a folded factor may be negative. A line of zeros has no direction.
    cosines = np.abs((source * stored).sum(axis=1))[source.any(axis=1)]
    if not len(cosines):
        return 1.0
    likest_third = np.sort(cosines)[len(cosines) * 2 // 3 :]
    return float(1 - likest_third.mean())


def is_alike(pairing: LinePairing) -> bool:
    """Return whether the two sides of a pairing are near enough to be taken for the same lines."""
    return cosine_distance(pairing) < 1 - ALIKE_COSINE


def find_permutation(pairing: LinePairing) -> LinePairing | None:
    """Return the pairing of each line of the smaller matrix with its nearest in the other.

    The result is None unless enough lines are out of place to be a layout, such as the one that RoPE may have.
    """
    source_count = pairing.source.shape[pairing.source_axis]
    stored_count = pairing.stored.shape[pairing.stored_axis]
    if source_count * stored_count > _MOST_LINE_PAIRS:
        return None
    source = _unit_prefixes(pairing.source, pairing.source_axis, np.arange(source_count))
    stored = _unit_prefixes(pairing.stored, pairing.stored_axis, np.arange(stored_count))
    if source_count <= stored_count:
        partners = _permuted_partners(source, stored, pairing.source_lines, pairing.stored_lines)
        if partners is None:
            return None
        return replace(pairing, source_lines=np.arange(source_count), stored_lines=partners)
    partners = _permuted_partners(stored, source, pairing.stored_lines, pairing.source_lines)
    if partners is None:
        return None
    return replace(pairing, source_lines=partners, stored_lines=np.arange(stored_count))


def _permuted_partners(lines: Array, others: Array, paired: Array, partners_so_far: Array) -> Array | None:
    """Return for each of `lines` the index of its partner among `others`, or None if that is no permutation.

    So far, `lines[paired]` go with `others[partners_so_far]`.
    """
    blocks = consecutive_slices(len(lines), _LINES_PER_SEARCH_BLOCK)
    partners = np.concatenate([(lines[block] @ others.T).argmax(axis=1) for block in blocks])
    cosine_so_far = (lines[paired] * others[partners_so_far]).sum(axis=1)
    best_cosine = (lines[paired] * others[partners[paired]]).sum(axis=1)
    # A line that is about as near where it is stays there, as duplicates and zeros must. So does one with no match.
    is_as_near = 1 - cosine_so_far <= 2 * (1 - best_cosine) + COSINE_NOISE
    stays = is_as_near | (best_cosine < ALIKE_COSINE)
    partners[paired[stays]] = partners_so_far[stays]

    moved_count = len(lines) - stays.sum()
    if moved_count < max(FEWEST_PERMUTED_LINES, LEAST_PERMUTED_SHARE * len(lines)):
        return None
    # A layout moves lines. One that repeats some in place of others has lost those.
    nonzero_count = lines.any(axis=1).sum()
    if len(np.unique(partners)) < _LEAST_DISTINCT_SHARE * nonzero_count:
        return None
    return partners


def _unit_prefixes(matrix: WeightMatrix, axis: int, lines: Array) -> Array:
    """Return the first values of these lines, scaled to length 1. A value that is not finite counts as 0."""
    prefixes = matrix.lines(axis, lines, LINE_PREFIX)
    prefixes[~np.isfinite(prefixes)] = 0
    lengths = np.linalg.norm(prefixes, axis=1, keepdims=True)
    # The tiny term keeps a line of zeros at zero.
    return np.asarray(prefixes / (lengths + 1e-30))
