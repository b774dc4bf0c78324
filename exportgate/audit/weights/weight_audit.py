"""Reads an artifact's weights back, and says which are not the checkpoint's."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from exportgate.audit.weights.expert_stacks import expert_of
from exportgate.audit.weights.line_pairing import LinePairing
from exportgate.audit.weights.matrix import WeightMatrix
from exportgate.audit.weights.reading import read_artifact, read_checkpoint
from exportgate.audit.weights.rounding_error import WHOLLY_WRONG_SHARE, MatrixComparison, misrounded_share
from exportgate.audit.weights.search import match_matrices
from exportgate.core.arrays import Array
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.config_files import model_config

_MOST_LINES_LISTED = 8
# An expert has drifted if the share of its integers that are misrounded is over this, plus this many times its
# siblings' share.
_MISROUNDED_SHARE_ALLOWED = 0.02
_TIMES_SIBLINGS_ALLOWED = 10


@dataclass(frozen=True)
class WeightFault:
    """One of the checkpoint's matrices that the artifact holds wrongly, and where."""

    # The checkpoint's name for the tensor.
    tensor: str
    expert: int | None
    # As the checkpoint numbers them. Both are empty where the whole matrix is wrong.
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    # What is wrong, in words.
    detail: str
    # The artifact's name for the matrix whose values are wrong. Empty if the fault is not of that kind.
    stored: str = ""

    @classmethod
    def of_whole(cls, tensor: str, detail: str) -> "WeightFault":
        """Return the fault of a tensor as a whole, which names no expert, rows or columns."""
        return cls(tensor, expert=None, rows=(), columns=(), detail=detail)

    def __str__(self) -> str:
        if self.expert is None:
            return f"{self.tensor}: {self.detail}"
        return f"{self.tensor}, expert {self.expert}: {self.detail}"


@dataclass(frozen=True)
class WeightAudit:
    """How much of the checkpoint was found in an artifact, and what of that is wrong."""

    # The share of the values in the checkpoint's matrices that were compared, right or wrong.
    share: float
    # How many of the checkpoint's matrices were compared, and how many of their rows.
    matrices: int
    rows: int
    faults: tuple[WeightFault, ...]
    # The checkpoint's tensors that were not found, and the files or tensors that could not be read. Neither is a fault.
    unmatched: tuple[str, ...]
    unread: tuple[str, ...]
    # Only in an audit by name: how many matrices have factors folded in, as AWQ and SmoothQuant leave them.
    smoothed: int = 0
    # What was out of its reach, each in a few words.
    not_checked: tuple[str, ...] = ()


@dataclass(frozen=True)
class Unmatched:
    """A parameter that the task needs, with how many of its values were not found in the artifact."""

    name: str
    values: int
    # Whether the model only makes a constant of it, which an exporter may store in its place.
    foldable: bool
    # Whether none of it was found, and the artifact has too few other values to hold it in any form.
    is_absent: bool = False


@dataclass(frozen=True)
class WeightCoverage:
    """How much of what the task needs was found in the artifact. `coverage.py`, which needs PyTorch, works it out."""

    # How many parameters with matrices the task needs, and how many values those have.
    matrices: int
    values: int
    unmatched: tuple[Unmatched, ...] = ()


@dataclass(frozen=True)
class Cleared:
    """A matrix that looks wrong, and that running the model has shown to do no harm. See `confirming.py`."""

    # The artifact's name for it, and the loaded model's.
    stored: str
    parameter: str


@dataclass(frozen=True)
class _ComparedLines:
    """Masks of the rows and of the columns of a source matrix that were compared, each along its whole length."""

    rows: Array
    columns: Array

    @property
    def value_count(self) -> int:
        """The number of values that lie in a compared row or in a compared column."""
        not_compared = int((~self.rows).sum() * (~self.columns).sum())
        return len(self.rows) * len(self.columns) - not_compared

    @property
    def row_count(self) -> int:
        """The number of rows with a compared value. A column has one in every row."""
        return len(self.rows) if self.columns.any() else int(self.rows.sum())


def audit_weights(checkpoint: Checkpoint, graphs: Sequence[Path]) -> WeightAudit:
    """Compare the matrices in an artifact's files with those in the checkpoint's, without loading either model."""
    source = read_checkpoint(checkpoint)
    artifact = read_artifact(graphs)
    comparisons = match_matrices(source.matrices, artifact.matrices)
    compared = _compared_lines(comparisons)

    pad_id = (model_config(checkpoint.folder) or {}).get("pad_token_id")
    faults = _wrong_matrices(comparisons, pad_id)
    faults += _lost_experts(source.matrices, compared)
    faults += _drifted_experts(comparisons)
    # One tensor may lie in the artifact several times, or in pieces.
    distinct_faults = {(fault.tensor, fault.expert, fault.rows, fault.columns): fault for fault in faults}

    compared_values = sum(lines.value_count for lines in compared.values())
    all_values = sum(matrix.size for matrix in source.matrices)
    return WeightAudit(
        share=compared_values / max(1, all_values),
        matrices=len(compared),
        rows=sum(lines.row_count for lines in compared.values()),
        faults=tuple(distinct_faults.values()),
        unmatched=tuple(dict.fromkeys(matrix.name for matrix in source.matrices if matrix not in compared)),
        unread=tuple(dict.fromkeys(unread.name for unread in (*source.unread, *artifact.unread))),
    )


def stored_name(stored: WeightMatrix) -> str:
    """Return the artifact's name for one of its matrices, with its place if it is one of a stack."""
    return stored.name if stored.layer is None else f"{stored.name}[{stored.layer}]"


def compared_value_counts(comparisons: Sequence[MatrixComparison]) -> dict[WeightMatrix, int]:
    """Return how many values of each source matrix these comparisons cover."""
    return {source: lines.value_count for source, lines in _compared_lines(comparisons).items()}


def _compared_lines(comparisons: Sequence[MatrixComparison]) -> dict[WeightMatrix, _ComparedLines]:
    compared: dict[WeightMatrix, _ComparedLines] = {}
    for comparison in comparisons:
        pairing = comparison.pairing
        source = pairing.source
        if source not in compared:
            compared[source] = _ComparedLines(np.zeros(source.shape[0], bool), np.zeros(source.shape[1], bool))
        mask = compared[source].columns if pairing.source_axis else compared[source].rows
        mask[pairing.source_lines] = True
    return compared


def _wrong_matrices(comparisons: Sequence[MatrixComparison], pad_id: object) -> list[WeightFault]:
    faults = []
    for comparison in comparisons:
        if not comparison.wrong_share:
            continue
        fault = describe_fault(comparison)
        if not _is_zeroed_padding_row(fault, comparison.pairing, pad_id):
            faults.append(fault)
    return faults


def _is_zeroed_padding_row(fault: WeightFault, pairing: LinePairing, pad_id: object) -> bool:
    """Return whether all that differs is an embedding's padding row, which is stored as zeros.

    transformers does that to some embeddings as it loads them. The probes of special tokens reach that row.
    """
    if fault.rows != (pad_id,) or "emb" not in pairing.source.name or pairing.source_axis != 0:
        return False
    padding_line = pairing.stored_lines[pairing.source_lines == pad_id]
    return not pairing.stored.lines(pairing.stored_axis, padding_line).any()


def describe_fault(comparison: MatrixComparison) -> WeightFault:
    """Return the fault that a comparison shows: a whole matrix, some of its rows, or some of its columns."""
    pairing = comparison.pairing
    source = pairing.source
    expert = expert_of(source).number
    precision = pairing.stored.precision
    if comparison.wrong_share > WHOLLY_WRONG_SHARE:
        detail = (
            f"differs by {comparison.distance:.2%}, {comparison.error:.3g} times what {precision} rounding explains"
        )
        return WeightFault(source.name, expert, (), (), detail, stored_name(pairing.stored))

    if comparison.by_line.wrong_share == comparison.wrong_share:
        axis = pairing.source_axis
        errors = comparison.by_line.errors
        indices = tuple(np.sort(pairing.source_lines[comparison.by_line.wrong]).tolist())
    else:
        axis = 1 - pairing.source_axis
        errors = comparison.by_position.errors
        indices = tuple(np.flatnonzero(comparison.by_position.wrong).tolist())
    listed = ", ".join(map(str, indices[:_MOST_LINES_LISTED]))
    if len(indices) > _MOST_LINES_LISTED:
        listed += ", ..."
    noun = "columns" if axis else "rows"
    detail = (
        f"{len(indices):,} of {source.shape[axis]:,} {noun} ({listed}) differ, by up to "
        f"{errors.max():.3g} times what {precision} rounding explains"
    )
    if axis == 0:
        return WeightFault(
            source.name, expert, rows=indices, columns=(), detail=detail, stored=stored_name(pairing.stored)
        )
    return WeightFault(source.name, expert, rows=(), columns=indices, detail=detail, stored=stored_name(pairing.stored))


def _lost_experts(sources: Sequence[WeightMatrix], found: Collection[WeightMatrix]) -> list[WeightFault]:
    """Return a fault for each expert that was not found, though at least half of its siblings were.

    An exporter that folds or rotates experts does it to all of them.
    """
    experts = {source: expert_of(source) for source in sources}
    family_sizes = Counter(expert.family for expert in experts.values())
    found_in_family = Counter(expert.family for source, expert in experts.items() if source in found)
    faults = []
    for source, expert in experts.items():
        if expert.number is None or source in found:
            continue
        found_count = found_in_family[expert.family]
        family_size = family_sizes[expert.family]
        # A matrix of zeros cannot be recognised.
        if found_count >= family_size / 2 and source.data.any():
            detail = f"is not in the artifact, though {found_count} of the {family_size} experts are"
            faults.append(WeightFault(source.name, expert.number, (), (), detail))
    return faults


def _drifted_experts(comparisons: Sequence[MatrixComparison]) -> list[WeightFault]:
    """Return a fault for each quantised expert whose integers are not the nearest, though its siblings' are.

    A drift of far less than a step hides in a matrix's error, but shows in that way.
    """
    families: dict[str, list[LinePairing]] = {}
    for comparison in comparisons:
        pairing = comparison.pairing
        expert = expert_of(pairing.source)
        is_quantised_expert = expert.number is not None and pairing.stored.scale
        if is_quantised_expert and not pairing.fold and not comparison.wrong_share:
            families.setdefault(expert.family, []).append(pairing)

    faults = []
    for siblings in families.values():
        shares = [misrounded_share(pairing) for pairing in siblings]
        usual = float(np.quantile(shares, 0.75, method="lower"))
        for pairing, share in zip(siblings, shares, strict=True):
            if share > _MISROUNDED_SHARE_ALLOWED + _TIMES_SIBLINGS_ALLOWED * usual:
                detail = (
                    f"differs by more than {pairing.stored.precision} rounding explains in {share:.1%} of its values, "
                    f"and the other experts in {usual:.1%}"
                )
                faults.append(WeightFault(pairing.source.name, expert_of(pairing.source).number, (), (), detail))
    return faults
