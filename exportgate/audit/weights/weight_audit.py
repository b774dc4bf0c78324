"""Reads an artifact's weights back, and says which are not the checkpoint's."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from exportgate.audit.weights.comparing import Comparison, strayed
from exportgate.audit.weights.matrix import Matrix
from exportgate.audit.weights.reading import read_artifact, read_checkpoint
from exportgate.audit.weights.search import expert_of, match
from exportgate.core.arrays import Array
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.config_files import model_config

_LISTED = 8
# An expert is stale if this share of its integers, and this many times its siblings' share, are not the nearest.
_STRAYED, _TIMES_SIBLINGS = 0.02, 10


@dataclass(frozen=True)
class WeightFault:
    # The checkpoint's name for the tensor.
    tensor: str
    expert: int | None
    # As the checkpoint numbers them. Both are empty where the whole matrix is wrong.
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    # What is wrong, in words.
    detail: str

    def __str__(self) -> str:
        return f"{self.tensor}{'' if self.expert is None else f', expert {self.expert}'}: {self.detail}"


@dataclass(frozen=True)
class WeightAudit:
    # Of the values in the checkpoint's matrices, those that were compared, right or wrong.
    share: float
    matrices: int
    rows: int
    faults: tuple[WeightFault, ...]
    # The checkpoint's tensors that were not found, and the files or tensors that could not be read. Neither is a fault.
    unmatched: tuple[str, ...]
    unread: tuple[str, ...]


@dataclass(frozen=True)
class Unmatched:
    """A parameter that the task needs, with how many of its values were not found in the artifact."""

    name: str
    values: int
    # Whether the model only makes a constant of it, which an exporter may store in its place.
    foldable: bool


@dataclass(frozen=True)
class WeightCoverage:
    """How much of what the task needs was found in the artifact."""

    # How many parameters with matrices the task needs, and how many values those have.
    matrices: int
    values: int
    unmatched: tuple[Unmatched, ...] = ()


def audit_weights(checkpoint: Checkpoint, graphs: Sequence[Path]) -> WeightAudit:
    source, artifact = read_checkpoint(checkpoint), read_artifact(graphs)
    comparisons = match(source.matrices, artifact.matrices)
    covered, values = _matched_lines(comparisons), sum(matched_values(comparisons).values())
    pad_id = (model_config(checkpoint.folder) or {}).get("pad_token_id")
    wrong = [each for each in comparisons if each.wrong_share and not _only_padding_zeroed(each, pad_id)]
    faults = [*map(_fault, wrong), *_lost_experts(source.matrices, covered)]
    faults += _stale_experts(comparisons)
    return WeightAudit(
        share=values / max(1, sum(matrix.size for matrix in source.matrices)),
        matrices=len(covered),
        rows=sum(len(rows) if columns.any() else int(rows.sum()) for rows, columns in covered.values()),
        # One tensor may lie in the artifact several times, or in pieces.
        faults=tuple({(fault.tensor, fault.expert, fault.rows, fault.columns): fault for fault in faults}.values()),
        unmatched=tuple(dict.fromkeys(matrix.name for matrix in source.matrices if matrix not in covered)),
        unread=tuple(dict.fromkeys(name for name, _ in (*source.unread, *artifact.unread))),
    )


def matched_values(comparisons: Sequence[Comparison]) -> dict[Matrix, int]:
    """Return how many values of each source matrix were compared."""
    return {
        matrix: matrix.size - int((~rows).sum() * (~columns).sum())
        for matrix, (rows, columns) in _matched_lines(comparisons).items()
    }


def _matched_lines(comparisons: Sequence[Comparison]) -> dict[Matrix, list[Array]]:
    """Return for each source matrix a mask of the rows that were compared, and one of the columns."""
    covered: dict[Matrix, list[Array]] = {}
    for pairing in (comparison.pairing for comparison in comparisons):
        masks = covered.setdefault(pairing.source, [np.zeros(size, bool) for size in pairing.source.shape])
        masks[pairing.source_axis][pairing.source_lines] = True
    return covered


def _only_padding_zeroed(comparison: Comparison, pad_id: object) -> bool:
    """transformers does that to some embeddings as it loads them. The probes of special tokens reach that row."""
    pairing = comparison.pairing
    if _fault(comparison).rows != (pad_id,) or "emb" not in pairing.source.name or pairing.source_axis:
        return False
    return not pairing.stored.lines(pairing.axis, pairing.lines[pairing.source_lines == pad_id], slice(None)).any()


def _fault(comparison: Comparison) -> WeightFault:
    pairing = comparison.pairing
    name, expert, precision = pairing.source.name, expert_of(pairing.source)[1], pairing.stored.precision
    if comparison.wrong_share > 0.75:
        detail = (
            f"differs by {comparison.distance:.2%}, {comparison.error:.3g} times what {precision} rounding explains"
        )
        return WeightFault(name, expert, (), (), detail)
    across = int(comparison.wrong[0].mean() != comparison.wrong_share)
    numbers = np.flatnonzero(comparison.wrong[1]) if across else np.sort(pairing.source_lines[comparison.wrong[0]])
    axis, found = pairing.source_axis ^ across, tuple(numbers.tolist())
    listed = ", ".join(map(str, found[:_LISTED])) + (", ..." if len(found) > _LISTED else "")
    detail = (
        f"{len(found):,} of {pairing.source.shape[axis]:,} {('rows', 'columns')[axis]} ({listed}) differ, by up to "
        f"{comparison.errors[across].max():.3g} times what {precision} rounding explains"
    )
    return WeightFault(name, expert, () if axis else found, found if axis else (), detail)


def _lost_experts(sources: Sequence[Matrix], covered: Mapping[Matrix, object]) -> Iterator[WeightFault]:
    """An exporter that folds or rotates experts does it to all of them."""
    experts = [(source, *expert_of(source)) for source in sources]
    sizes = Counter(family for _, family, _ in experts)
    matched = Counter(family for source, family, _ in experts if source in covered)
    for source, family, number in experts:
        if number is not None and source not in covered and matched[family] * 2 >= sizes[family] and source.data.any():
            detail = f"is not in the artifact, though {matched[family]} of the {sizes[family]} experts are"
            yield WeightFault(source.name, number, (), (), detail)


def _stale_experts(comparisons: Sequence[Comparison]) -> Iterator[WeightFault]:
    """A drift of far less than a step hides in the error. It shows where the others were rounded to the nearest."""
    families: dict[str, list[tuple[Comparison, float]]] = {}
    for each in comparisons:
        family, number = expert_of(each.pairing.source)
        if number is not None and each.pairing.stored.scale and not (each.pairing.fold or each.wrong_share):
            families.setdefault(family, []).append((each, strayed(each.pairing)))
    for members in families.values():
        usual = float(np.quantile([share for _, share in members], 0.75, method="lower"))
        for pairing, share in ((each.pairing, share) for each, share in members):
            if share > _STRAYED + _TIMES_SIBLINGS * usual:
                detail = (
                    f"differs by more than {pairing.stored.precision} rounding explains in {share:.1%} of its values, "
                    f"and the other experts in {usual:.1%}"
                )
                yield WeightFault(pairing.source.name, expert_of(pairing.source)[1], (), (), detail)
