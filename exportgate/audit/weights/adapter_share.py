"""Measures how much of an adapter's change is in an artifact's weights: 1 where it was merged, and 0 in the bare base.

Rounding has nothing to do with the direction of that change, so over a whole matrix it averages out. That shows an
adapter which is far fainter than one step of a quantised weight.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from exportgate.audit.weights.line_pairing import LinePairing
from exportgate.audit.weights.matrix import WeightMatrix, consecutive_slices
from exportgate.audit.weights.reading import read_artifact, read_checkpoint
from exportgate.audit.weights.rounding_error import ROUNDING_VARIANCE_DIVISOR, MatrixComparison
from exportgate.audit.weights.search import match_matrices
from exportgate.core.arrays import Array
from exportgate.sources.checkpoint import ADAPTER_WEIGHTS, Checkpoint

# A change is missing if less than this share of it is there, and it is this many standard errors short of whole.
_LEAST_SHARE = 0.3
_STANDARD_ERRORS = 5
# A change has the wrong scale if its share is further than this from 1, and at least this far from 0.
_SCALE_TOLERANCE = 0.25
_LEAST_SCALE = 0.05
_ROWS_PER_BLOCK = 4096
# The name that peft saves one of a module's two factors under.
_FACTOR = re.compile(r"(.*)\.lora_(?:embedding_)?[AB](?:\.weight)?")


@dataclass(frozen=True)
class ShareEstimate:
    """An estimate of the share of the adapter's change that some weights hold. It may be too noisy to say either."""

    value: float
    standard_error: float

    @property
    def is_missing(self) -> bool:
        """Whether the change is surely not there."""
        return self.value < min(_LEAST_SHARE, 1 - _STANDARD_ERRORS * self.standard_error)

    @property
    def is_misscaled(self) -> bool:
        """Whether the change is surely there, and surely not at its own size."""
        noise = _STANDARD_ERRORS * self.standard_error
        return abs(self.value) > max(_LEAST_SCALE, noise) and abs(self.value - 1) > max(_SCALE_TOLERANCE, noise)

    @property
    def is_present(self) -> bool:
        """Whether the change is surely there."""
        return self.value > max(_LEAST_SHARE, _STANDARD_ERRORS * self.standard_error)


@dataclass(frozen=True)
class AdapterShares:
    """How much of an adapter an artifact holds."""

    # How many matrices the adapter changes.
    changed: int
    # The estimates for those that were found in the artifact: each by its name, and all together.
    by_matrix: dict[str, ShareEstimate]
    overall: ShareEstimate | None
    # Whether the artifact stores any of them in fewer than 32 bits.
    is_rounded: bool
    # The matrices that are rightly the base's, since the graph holds the adapter's two factors beside each. They have
    # no estimate.
    branches: tuple[str, ...] = ()

    @property
    def fault(self) -> str | None:
        """A clause that says where the adapter is missing or misscaled and what to do, or None if it is neither."""
        if self.overall and self.overall.is_misscaled and self._has_one_scale:
            return (
                f"the adapter is merged at {self.overall.value:.0%} of its scale. Merge it with the lora_alpha, r and "
                "use_rslora of its adapter_config.json, and only once"
            )
        cure = "Merge it before exporting"
        if self.is_rounded:
            cure += ", or use more bits if rounding lost it"
        lacking = [name for name, share in self.by_matrix.items() if share.is_missing]
        if self.overall and self.overall.is_missing:
            not_present = [name for name, share in self.by_matrix.items() if not share.is_present]
            if len(not_present) == len(self.by_matrix):
                return (
                    f"the adapter is missing: in {len(self.by_matrix)} of the {self.changed} matrices that it changes, "
                    f"the weights are the bare base's, with {max(0, self.overall.value):.0%} of its change. {cure}"
                )
            lacking = lacking or not_present
        if not lacking:
            return None
        where = f"{len(lacking)} of the {self.changed} matrices that it changes, such as {lacking[0]}"
        return f"the adapter is missing from {where}. {cure}"

    @property
    def _has_one_scale(self) -> bool:
        """Whether every matrix has about the overall share, as opposed to some having all of it and some none."""
        assert self.overall
        for share in self.by_matrix.values():
            allowed = max(_SCALE_TOLERANCE * abs(self.overall.value), _STANDARD_ERRORS * share.standard_error)
            if abs(share.value - self.overall.value) > allowed:
                return False
        return True

    @property
    def settled(self) -> bool:
        """Whether the weights show, one way or the other, if the adapter is in them, or no matrix is changed."""
        if self.changed == len(self.branches) or self.fault:
            return True
        return self.overall is not None and self.overall.is_present


@dataclass(frozen=True)
class _ChangedMatrix:
    """A matrix that the adapter changes, as the base has it and as the merged checkpoint has it."""

    base: WeightMatrix
    merged: WeightMatrix

    @property
    def label(self) -> str:
        """Its name, with its place if it is one of a stack."""
        if self.merged.layer is None:
            return self.merged.name
        return f"{self.merged.name}[{self.merged.layer}]"

    def module_is_among(self, paths: Collection[str]) -> bool:
        """Return whether its module has one of these paths, which begin with prefixes of peft's own."""
        module = self.merged.name.removesuffix(".weight")
        return any(path.endswith(f".{module}") for path in paths)


@dataclass(frozen=True)
class _Projections:
    """For each of some lines, the sums from which the share of the change is fitted by least squares."""

    # The artifact's change to the base, times the adapter's.
    seen: Array
    # The adapter's change, times itself. `seen` equals this if the adapter was merged.
    expected: Array
    # The variance that rounding gives `seen`.
    rounding_variance: Array

    @classmethod
    def joined(cls, parts: Sequence["_Projections"]) -> "_Projections":
        """Return the lines of several matrices as one set."""
        return cls(
            np.concatenate([part.seen for part in parts]),
            np.concatenate([part.expected for part in parts]),
            np.concatenate([part.rounding_variance for part in parts]),
        )

    def estimate(self) -> ShareEstimate | None:
        """Return the share that these lines show, or None if they have no change or are not all finite."""
        total = self.expected.sum()
        if not np.isfinite([self.seen, self.expected, self.rounding_variance]).all() or total <= 0:
            return None
        share = self.seen.sum() / total
        # The variance is what rounding should leave, or what the lines' own scatter shows if that is more.
        scatter = np.square(self.seen - share * self.expected).sum()
        variance = max(self.rounding_variance.sum(), scatter)
        return ShareEstimate(float(share), float(np.sqrt(variance) / total))


def adapter_shares(merged: Checkpoint, base: Checkpoint, graphs: Sequence[Path]) -> AdapterShares:
    """Return how much of the difference between the merged checkpoint and its base these graphs hold."""
    changed = _changed_matrices(merged, base)
    stored = read_artifact(graphs).matrices
    # A strong adapter takes a matrix so far that only one of its two versions is recognised.
    as_merged = _unfolded_matches([matrix.merged for matrix in changed], stored)
    as_base = _unfolded_matches([matrix.base for matrix in changed], stored)

    with_factors = _modules_with_factors(merged, stored)

    projections = {}
    branches = []
    is_rounded = False
    for matrix in changed:
        versions = [found for found in (as_merged[matrix.merged], as_base[matrix.base]) if found]
        if not versions:
            continue
        nearer = min(versions, key=lambda found: min(comparison.distance for comparison in found))
        if nearer[0].pairing.stored.precision != "fp32":
            is_rounded = True
        lines = _project(matrix, [comparison.pairing for comparison in nearer])
        estimate = lines.estimate()
        is_the_base = bool(as_base[matrix.base]) and not any(found.wrong_share for found in as_base[matrix.base])
        is_merged_too = estimate is not None and estimate.is_present
        if is_the_base and not is_merged_too and matrix.module_is_among(with_factors):
            branches.append(matrix.label)
        else:
            projections[matrix.label] = lines

    estimates = {label: lines.estimate() for label, lines in projections.items()}
    by_matrix = {label: estimate for label, estimate in estimates.items() if estimate}
    overall = _Projections.joined(list(projections.values())).estimate() if projections else None
    return AdapterShares(len(changed), by_matrix, overall, is_rounded, tuple(branches))


def _modules_with_factors(merged: Checkpoint, stored: Sequence[WeightMatrix]) -> set[str]:
    """Return the paths of the modules for which the graphs hold both of the adapter's low-rank factors."""
    if merged.adapter is None:
        return set()
    files = [merged.adapter.folder / name for name in ADAPTER_WEIGHTS if (merged.adapter.folder / name).is_file()]
    factors = [matrix for matrix in read_artifact(files[:1]).matrices if _FACTOR.fullmatch(matrix.name)]
    found = {comparison.pairing.source.name for comparison in match_matrices(factors, stored)}
    counts = Counter(match[1] for match in map(_FACTOR.fullmatch, found) if match)
    return {module for module, count in counts.items() if count == 2}


def _unfolded_matches(
    sources: Sequence[WeightMatrix], stored: Sequence[WeightMatrix]
) -> dict[WeightMatrix, list[MatrixComparison]]:
    """Return for each source the places where it is stored with nothing folded in."""
    found: dict[WeightMatrix, list[MatrixComparison]] = {source: [] for source in sources}
    for comparison in match_matrices(sources, stored):
        if not comparison.pairing.fold:
            found[comparison.pairing.source].append(comparison)
    return found


def _changed_matrices(merged: Checkpoint, base: Checkpoint) -> list[_ChangedMatrix]:
    """Return the matrices that differ. A model with a head has a prefix on its names, and a bare one has none."""
    base_matrices = read_checkpoint(base).matrices
    by_name = {(_without_prefix(matrix.name), matrix.layer): matrix for matrix in base_matrices}
    by_name |= {(matrix.name, matrix.layer): matrix for matrix in base_matrices}
    changed = []
    for after in read_checkpoint(merged).matrices:
        before = by_name.get((after.name, after.layer)) or by_name.get((_without_prefix(after.name), after.layer))
        if before and before.shape == after.shape and _differ(before, after):
            changed.append(_ChangedMatrix(before, after))
    return changed


def _without_prefix(name: str) -> str:
    return name.partition(".")[2]


def _differ(one: WeightMatrix, other: WeightMatrix) -> bool:
    blocks = consecutive_slices(one.shape[0], _ROWS_PER_BLOCK)
    return any((one.read(rows) != other.read(rows)).any() for rows in blocks)


def _project(matrix: _ChangedMatrix, pairings: Sequence[LinePairing]) -> _Projections:
    """Return the sums for each stored line of one matrix.

    The part of the change that only scales the matrix is left out, since a quantiser that clips does that too.
    """
    products = np.concatenate([_line_products(matrix, pairing) for pairing in pairings], axis=1)
    seen_by_change, seen_by_base, change_by_change, change_by_base, base_by_base, rounding_variance = products
    scaling = change_by_base.sum() / (base_by_base.sum() or 1)
    return _Projections(
        seen=seen_by_change - scaling * seen_by_base,
        expected=change_by_change - scaling * change_by_base,
        rounding_variance=rounding_variance,
    )


def _line_products(matrix: _ChangedMatrix, pairing: LinePairing) -> Array:
    """Return an array [6, lines] of dot products, in the order in which `_project` unpacks them.

    `change` is what the adapter adds to the base, and `seen` is what the artifact has added.
    """
    blocks = []
    for source_lines, stored_lines in pairing.blocks():
        values, steps = pairing.stored.lines_with_steps(pairing.stored_axis, stored_lines)
        base = matrix.base.lines(pairing.source_axis, source_lines).astype(np.float64)
        change = matrix.merged.lines(pairing.source_axis, source_lines) - base
        seen = values - base
        noise = change * steps / math.sqrt(ROUNDING_VARIANCE_DIVISOR)
        factors = [(seen, change), (seen, base), (change, change), (change, base), (base, base), (noise, noise)]
        blocks.append([np.einsum("ij,ij->i", left, right) for left, right in factors])
    return np.concatenate(blocks, axis=1)
