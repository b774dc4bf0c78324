"""Finds where each of a checkpoint's matrices lies in an artifact, by value."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from exportgate.audit.weights.comparing import Comparison, Pairing, compare
from exportgate.audit.weights.matrix import SHORTEST_LINE, Matrix
from exportgate.core.arrays import Array

# A line's fingerprint is its length, and the signs of random projections of its first values.
_HEAD = slice(0, 64)
_SIGNS = 24
_MOST_COLLISIONS = 8
# The least cosine at which lines are taken for the same. Rounding to 2 bits leaves about 0.9.
_ALIKE = 0.8
# One scale for a whole tensor with an outlier leaves less. That is enough to recognise it, but not to accuse it.
_FAINT = 0.45
# Beyond this share of its size, a matrix has not moved but is another.
_FARTHEST = 0.35
# Fewer lines out of place than this are a mistake and not a layout.
_FEWEST_PERMUTED, _LEAST_PERMUTED_SHARE = 8, 0.05
_EXPERT = re.compile(r"(?<=experts[._])(?:expert_)?(\d+)(?=\.)")


def expert_of(matrix: Matrix) -> tuple[str, int | None]:
    """What it shares with its siblings, and its number, whether they are one tensor or one each."""
    if matrix.layer is None and (found := _EXPERT.search(matrix.name)):
        return _EXPERT.sub("*", matrix.name), int(found[1])
    return matrix.name, matrix.layer


def match(sources: Sequence[Matrix], stored: Sequence[Matrix]) -> list[Comparison]:
    # Masks hold infinities, and a broken matrix may hold anything.
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        index = _Fingerprints(sources)
        found = {matrix: _best(index.candidates(matrix)) for matrix in stored}
        # Few lines, or coarse ones, may share no fingerprint.
        taken = {comparison.pairing.source for comparisons in found.values() for comparison in comparisons}
        left = [source for source in sources if source not in taken]
        for matrix in [matrix for matrix in stored if not found[matrix]]:
            pairings = [pairing for source in left for pairing in _same_shape(source, matrix)]
            found[matrix] = _best(pairings) or [each for each in _best(pairings, _FAINT) if not each.wrong_share]
        _align_experts(sources, found)
    return [comparison for comparisons in found.values() for comparison in comparisons]


class _Fingerprints:
    def __init__(self, sources: Sequence[Matrix]) -> None:
        self._directions = np.random.default_rng(0).standard_normal((_HEAD.stop, _SIGNS), np.float32)
        self._sides = [(source, axis) for source in sources for axis in _axes(source)]
        keys = [self._keys(*side) for side in self._sides]
        self._starts = np.cumsum([0, *map(len, keys)])
        every = np.concatenate([np.zeros(0, np.int64), *keys])
        self._order = every.argsort()
        self._sorted = every[self._order]

    def _keys(self, matrix: Matrix, axis: int) -> Array:
        heads = (matrix.lines(axis, slice(n, n + 4096), _HEAD) for n in range(0, matrix.shape[axis], 4096))
        signs = np.concatenate([head @ self._directions[: head.shape[1]] > 0 for head in heads])
        keys = (signs @ 2 ** np.arange(_SIGNS, dtype=np.float32)).astype(np.int64)
        return np.asarray(keys + (matrix.shape[1 - axis] << _SIGNS))

    def candidates(self, matrix: Matrix) -> Iterator[Pairing]:
        for axis in _axes(matrix):
            keys = self._keys(matrix, axis)
            # Keys in order are found several times faster.
            order = keys.argsort()
            first, last = (self._sorted.searchsorted(keys[order], side) for side in ("left", "right"))
            lines, nth = np.nonzero(np.arange(_MOST_COLLISIONS) < (last - first)[:, None])
            # Each line starts elsewhere in a crowded bucket, so that all its members get votes.
            hits = self._order[first[lines] + (lines + nth) % (last - first)[lines]]
            sides = self._starts.searchsorted(hits, "right") - 1
            for side, votes in zip(*np.unique(sides, return_counts=True), strict=True):
                source, source_axis = self._sides[side]
                counts = source.shape[source_axis], matrix.shape[axis]
                if votes > min(counts) / 50 and (min(counts) >= 4 or counts[0] == counts[1] or counts[0] < 4):
                    theirs, ours = hits[sides == side] - self._starts[side], order[lines[sides == side]]
                    offsets, tally = np.unique(ours - theirs, return_counts=True)
                    # Neighbours in a table of positions are alike, so the commonest offset may be one out.
                    tried = {0, *offsets[np.argsort(-tally)[:2]].tolist()}
                    shifted = [_shifted(source, source_axis, matrix, axis, offset) for offset in sorted(tried, key=abs)]
                    whole = [pairing for pairing in shifted if len(pairing.lines) * 2 > min(counts)]
                    best = min(whole, key=_unlikeness) if len(whole) > 1 else whole[0]
                    if tally.max() < votes / 2:
                        hinted = Pairing(source, source_axis, theirs, matrix, axis, ours)
                        if min(counts) >= _FEWEST_PERMUTED and _unlikeness(hinted) < 0.1:
                            best = _permuted(best)
                    yield best


def _axes(matrix: Matrix) -> list[int]:
    return [axis for axis in (0, 1) if matrix.shape[1 - axis] >= SHORTEST_LINE]


def _shifted(source: Matrix, source_axis: int, stored: Matrix, axis: int, offset: int) -> Pairing:
    lines = np.arange(max(0, -offset), min(source.shape[source_axis], stored.shape[axis] - offset))
    return Pairing(source, source_axis, lines, stored, axis, lines + offset)


def _same_shape(source: Matrix, stored: Matrix) -> Iterator[Pairing]:
    for source_axis in _axes(source):
        for axis in (0, 1):
            if source.shape == (stored.shape if axis == source_axis else stored.shape[::-1]):
                yield _shifted(source, source_axis, stored, axis, 0)


def _heads(matrix: Matrix, axis: int, lines: Array) -> Array:
    heads = matrix.lines(axis, lines, _HEAD)
    heads[~np.isfinite(heads)] = 0
    return np.asarray(heads / (np.linalg.norm(heads, axis=1, keepdims=True) + 1e-30))


def _cosines(pairing: Pairing) -> Array:
    """Of the lines whose source is not all zeros. The sign is dropped, since a folded factor may be negative."""
    source = _heads(pairing.source, pairing.source_axis, pairing.source_lines)
    return np.asarray(np.abs((source * _heads(pairing.stored, pairing.axis, pairing.lines)).sum(1))[source.any(1)])


def _unlikeness(pairing: Pairing) -> float:
    """By its best third, so that a matrix is still known when much of it is wrong."""
    cosines = np.sort(_cosines(pairing.sample(61)))
    return float(1 - cosines[len(cosines) * 2 // 3 :].mean()) if len(cosines) else 1.0


def _permuted(pairing: Pairing) -> Pairing:
    """Each line of the smaller matrix with its nearest in the other, if enough of them are out of place."""
    sides = [(pairing.source, pairing.source_axis), (pairing.stored, pairing.axis)]
    counts = [matrix.shape[axis] for matrix, axis in sides]
    if counts[0] * counts[1] > 2**30:
        return pairing
    flip = -1 if counts[0] > counts[1] else 1
    few, many = (_heads(matrix, axis, np.arange(matrix.shape[axis])) for matrix, axis in sides[::flip])
    nearest = np.concatenate([(few[n : n + 256] @ many.T).argmax(1) for n in range(0, len(few), 256)])
    # Lines that are as near where they are stay there, as duplicates and zeros must.
    mine, theirs = (pairing.source_lines, pairing.lines)[::flip]
    here, there = ((few[mine] * many[lines]).sum(1) for lines in (theirs, nearest[mine]))
    stays = (1 - here <= 2 * (1 - there) + 1e-6) | (there < _ALIKE)
    nearest[mine[stays]] = theirs[stays]
    if len(few) - stays.sum() < max(_FEWEST_PERMUTED, _LEAST_PERMUTED_SHARE * len(few)):
        return pairing
    # A layout moves lines. One that repeats some in place of others has lost those.
    if len(np.unique(nearest)) < 0.9 * few.any(1).sum():
        return pairing
    source_lines, lines = (np.arange(len(few)), nearest)[::flip]
    return replace(pairing, source_lines=source_lines, lines=lines)


def _best(candidates: Iterable[Pairing], alike: float = _ALIKE) -> list[Comparison]:
    """Each line of the artifact's matrix goes to the likest source, and to that source's exact copies."""
    by_source: dict[Matrix, list[Pairing]] = {}
    scores: dict[Matrix, float] = {}
    for pairing in candidates:
        if (score := _unlikeness(pairing)) < 1 - alike:
            by_source.setdefault(pairing.source, []).append(pairing)
            scores[pairing.source] = min(score, scores.get(pairing.source, 1))
    kept: list[Comparison] = []
    for source in sorted(scores, key=scores.__getitem__):
        pairings = sorted(by_source[source], key=lambda pairing: pairing.source_axis)
        rivals = [other for other in kept if all(_overlap(pairing, other.pairing) for pairing in pairings)]
        tied = all(scores[source] <= scores[rival.pairing.source] + 1e-6 for rival in rivals)
        if rivals and not tied and not any(rival.wrong_share for rival in rivals):
            continue
        found = _judge(pairings)
        if found.wrong_share > 0.75 and not found.distance < _FARTHEST:
            continue
        # A few lines cut from a table and folded into a constant may lie beside any others.
        sizes = {source.shape[found.pairing.source_axis], found.pairing.stored.shape[found.pairing.axis]}
        if found.wrong_share and (count := len(found.pairing.lines)) < _FEWEST_PERMUTED and sizes != {count}:
            continue
        # A source that fits displaces one that only came near.
        beaten = [rival for rival in rivals if rival.wrong_share > found.wrong_share]
        if not any(
            rival.wrong_share < found.wrong_share or rival.distance < found.distance
            for rival in set(rivals) - set(beaten)
        ):
            kept = [other for other in kept if other not in beaten] + [found]
    return kept


def _overlap(one: Pairing, other: Pairing) -> bool:
    return one.axis != other.axis or bool(np.isin(one.lines, other.lines).mean() > 0.5)


def _judge(pairings: Sequence[Pairing]) -> Comparison:
    """The first layout under which nothing is wrong, or else that with the least."""
    tried = []
    for pairing in pairings:
        tried.append(compare(pairing))
        if tried[-1].wrong[0].mean() > _LEAST_PERMUTED_SHARE and (moved := _permuted(pairing)) is not pairing:
            tried.append(compare(moved))
        if not tried[-1].wrong_share:
            break
    return min(tried, key=lambda comparison: comparison.wrong_share)


def _align_experts(sources: Sequence[Matrix], found: dict[Matrix, list[Comparison]]) -> None:
    """In a stack of experts the place matters too: each is compared with the source of its own number."""
    experts = {expert_of(source): source for source in sources}
    sizes = Counter(family for family, number in experts if number is not None)
    stacks: list[list[Matrix]] = []
    for matrix in found:
        if matrix.layer == 0:
            stacks.append([])
        if matrix.layer is not None:
            stacks[-1].append(matrix)
    for stack in stacks:
        seen = [(expert_of(c.pairing.source), c.pairing) for matrix in stack for c in found[matrix]]
        votes = Counter(family for (family, _), _ in seen)
        # A stray expert from another layer names a family too, but few do.
        families = [f for f, count in votes.items() if sizes[f] == len(stack) and count * 2 >= max(votes.values())]
        layouts = {f: p for (f, number), p in seen if f in families and (number == p.stored.layer or len(stack) == 2)}
        for number, matrix in enumerate(stack if layouts else ()):
            known = {c.pairing.source: c for c in found[matrix]}
            own = {experts[family, number]: layout for family, layout in layouts.items() if (family, number) in experts}
            found[matrix] = [
                known.get(source) or compare(replace(layout, source=source, stored=matrix, fold=None))
                for source, layout in own.items()
                if source.shape == layout.source.shape
            ]
