"""How much of an adapter's change is in an artifact's weights: 1 where it was merged, and 0 in the bare base.

Rounding has nothing to do with the direction of that change, so over a whole matrix it averages out. That shows an
adapter which is far fainter than one step of a quantised weight.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from exportgate.audit.weights.comparing import Comparison, Pairing
from exportgate.audit.weights.matrix import ALL, Matrix
from exportgate.audit.weights.reading import read_artifact, read_checkpoint
from exportgate.audit.weights.search import match
from exportgate.core.arrays import Array
from exportgate.sources.checkpoint import Checkpoint

# A change is missing if less than this share of it is there, and it is this many standard errors short of whole.
_LEAST, _ERRORS = 0.3, 5
_ROWS = 4096


@dataclass(frozen=True)
class Share:
    value: float
    error: float

    @property
    def missing(self) -> bool:
        return self.value < min(_LEAST, 1 - _ERRORS * self.error)

    @property
    def present(self) -> bool:
        return self.value > max(_LEAST, _ERRORS * self.error)


@dataclass(frozen=True)
class AdapterShares:
    # How many matrices the adapter changes; and for those that were found in the artifact, by name and together.
    changed: int
    found: dict[str, Share]
    whole: Share | None
    rounded: bool

    @property
    def fault(self) -> str | None:
        lacking = [name for name, share in self.found.items() if share.missing]
        cure = "Merge it before exporting" + ", or use more bits if rounding lost it" * self.rounded
        if self.whole and self.whole.missing and not any(share.present for share in self.found.values()):
            return (
                f"the adapter is missing: in {len(self.found)} of the {self.changed} matrices that it changes, the "
                f"weights are the bare base's, with {max(0, self.whole.value):.0%} of its change. {cure}"
            )
        if lacking or (self.whole and self.whole.missing):
            lacking = lacking or [name for name, share in self.found.items() if not share.present]
            where = f"{len(lacking)} of the {self.changed} matrices that it changes, such as {lacking[0]}"
            return f"the adapter is missing from {where}. {cure}"
        return None

    @property
    def settled(self) -> bool:
        return not self.changed or bool(self.fault or (self.whole and self.whole.present))


def adapter_shares(merged: Checkpoint, base: Checkpoint, graphs: Sequence[Path]) -> AdapterShares:
    pairs, stored = dict(_changed(merged, base)), read_artifact(graphs).matrices
    # A strong adapter takes a matrix so far that only one of its two versions is recognised.
    sides = [_unfolded(match(list(side), stored)) if pairs else [] for side in (pairs, pairs.values())]
    sums, rounded = dict[str, Array](), False
    for after, before in pairs.items():
        options = ([each for each in side if each.pairing.source in (after, before)] for side in sides)
        if nearest := min(filter(None, options), key=lambda found: min(each.distance for each in found), default=None):
            lines = np.concatenate([_sums(each.pairing, before, after) for each in nearest], 1)
            rounded |= nearest[0].pairing.stored.precision != "fp32"
            sums[after.name + ("" if after.layer is None else f"[{after.layer}]")] = _across_scale(lines)
    found = {name: share for name, lines in sums.items() if (share := _share(lines))}
    whole = _share(np.concatenate(list(sums.values()), 1)) if sums else None
    return AdapterShares(len(pairs), found, whole, rounded)


def _unfolded(comparisons: Sequence[Comparison]) -> list[Comparison]:
    return [each for each in comparisons if not each.pairing.fold]


def _changed(merged: Checkpoint, base: Checkpoint) -> Iterator[tuple[Matrix, Matrix]]:
    """Each matrix after and before. A model with a head has a prefix on its names, and a bare one has none."""
    before = {(matrix.name, matrix.layer): matrix for matrix in read_checkpoint(base).matrices}
    before = {(name.partition(".")[2], layer): each for (name, layer), each in before.items()} | before
    for new in read_checkpoint(merged).matrices:
        old = before.get((new.name, new.layer)) or before.get((new.name.partition(".")[2], new.layer))
        blocks = (slice(start, start + _ROWS) for start in range(0, new.shape[0], _ROWS))
        if old and old.shape == new.shape and any((old.read(rows) != new.read(rows)).any() for rows in blocks):
            yield new, old


def _sums(pairing: Pairing, before: Matrix, after: Matrix) -> Array:
    """For each line: products of the base, the adapter's change to it, and the artifact's; and rounding's variance."""
    found = []
    for theirs, ours in pairing.blocks():
        values, steps = pairing.stored.read_with_steps(*((ALL, ours) if pairing.axis else (ours, ALL)))
        values, steps = (values.T, steps.T) if pairing.axis else (values, steps)
        base = before.lines(pairing.source_axis, theirs).astype(np.float64)
        change, seen = after.lines(pairing.source_axis, theirs) - base, values - base
        noise = change * steps / 12**0.5
        products = (seen, change), (seen, base), (change, change), (change, base), (base, base), (noise, noise)
        found.append([np.einsum("ij,ij->i", *pair) for pair in products])
    return np.concatenate(found, 1)


def _across_scale(sums: Array) -> Array:
    """Without the part of the change that only scales the matrix, since a quantiser that clips does that too."""
    seen, seen_along, size, along, base, noise = sums
    part = along.sum() / (base.sum() or 1)
    return np.stack([seen - part * seen_along, size - part * along, noise])


def _share(sums: Array) -> Share | None:
    seen, size, noise = sums
    if not size.sum() > 0 or not np.isfinite(sums).all():
        return None
    value = seen.sum() / size.sum()
    # What rounding should leave, or else what the lines' own scatter shows.
    return Share(float(value), float(np.sqrt(max(noise.sum(), np.square(seen - value * size).sum())) / size.sum()))
