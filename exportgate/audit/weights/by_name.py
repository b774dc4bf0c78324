"""Holds each tensor of a folder of quantised safetensors against the source's tensor of the same name.

Names make this tighter than matching by value: norms and biases are compared too, and no matrix can pass for another.
AWQ and SmoothQuant *smooth* a model: they multiply the columns of some matrices, and divide the norm before them alike.
Such factors are excused only in a folder whose norms have changed too.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from exportgate.audit.weights.folds import apply_fold, find_fold, fit_position_factors
from exportgate.audit.weights.line_pairing import LinePairing
from exportgate.audit.weights.matrix import SHORTEST_LINE, WeightMatrix
from exportgate.audit.weights.raw_tensor import RawTensor, decode
from exportgate.audit.weights.reading import checkpoint_tensors
from exportgate.audit.weights.rounding_error import (
    CALIBRATED_ERROR,
    PLAIN_ROUNDING_ERROR,
    MatrixComparison,
    measure_errors,
)
from exportgate.audit.weights.unpacked_matrix import UnpackedMatrix
from exportgate.audit.weights.weight_audit import WeightAudit, WeightFault, describe_fault
from exportgate.core.arrays import Array
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.quantised.reading import StoredTensor, read_folder

# A tensor that is not quantised may have been through bf16 or fp16, whatever it is stored in.
_FLOAT_RELATIVE_ERROR = 2.0**-7
_FLOAT_ABSOLUTE_ERROR = 2.0**-14
# Rounding and calibration move a row's values both ways. A mean shift of this many steps is a wrong zero point.
_LARGEST_SHIFT = 0.6
# A mean of fewer values than this is too unsteady to show that.
_FEWEST_FOR_A_SHIFT = 32
# Clipping shrinks a matrix of 4 bits or more by less than this share. A larger change of size is a wrong scale.
_LARGEST_GAIN_ERROR = 0.08
# Factors are really there if allowing for them leaves less than this share of a matrix's difference.
_EXPLAINED_BY_FACTORS = 0.6
# Even 2 bits leave a matrix nearer to its source than this share of its size.
_LARGEST_ERROR_OF_SMALL_MATRIX = 0.7
_VALUES_AT_ONCE = 2**24


@dataclass(frozen=True)
class _Finding:
    """What one matrix or vector shows. Whether the folder is smoothed is known only once all have been seen."""

    # What is wrong with it as it is, and what is still wrong if the folder is smoothed.
    faults: Sequence[WeightFault] = ()
    faults_if_smoothed: Sequence[WeightFault] = ()
    # Whether it is the source's but for factors that differ from row to row or from column to column.
    has_factors: bool = False
    has_column_factors: bool = False
    is_changed_vector: bool = False
    # Whether it is further from its source than plain rounding leaves it, as GPTQ leaves most matrices.
    is_calibrated: bool = False


def audit_by_name(checkpoint: Checkpoint, folder: Path) -> WeightAudit:
    """Compare the folder's tensors with the checkpoint's, one at a time."""
    audit, is_calibrated = _audit(checkpoint, folder, may_be_strained=False)
    if audit.faults and is_calibrated:
        # GPTQ strains one row of some matrices whose other rows it has hardly moved. So in such a folder, every matrix
        # gets the wider limits on rows that are otherwise only for a matrix that is itself seen to be calibrated.
        audit, _ = _audit(checkpoint, folder, may_be_strained=True)
    return audit


def _audit(checkpoint: Checkpoint, folder: Path, may_be_strained: bool) -> tuple[WeightAudit, bool]:
    """Return the audit, and whether the folder turns out to be calibrated."""
    sources = checkpoint_tensors(checkpoint)
    layout, tensors = read_folder(folder)
    findings: list[_Finding] = []
    compared = set()
    for stored in tensors:
        source = _source_of(stored, sources)
        if source is not None and stored.values.is_floating_point():
            findings += _compare(source, stored, layout.bits, may_be_strained)
            compared.add(source.name)

    is_smoothed = any(each.has_column_factors for each in findings) and any(each.is_changed_vector for each in findings)
    faults: list[WeightFault] = []
    for finding in sorted(findings, key=lambda each: each.is_changed_vector):
        faults += finding.faults_if_smoothed if is_smoothed else finding.faults
    matrices = {name: tensor for name, tensor in sources.items() if len(tensor.shape) > 1 and not name.endswith("bias")}
    found = [tensor for name, tensor in matrices.items() if name in compared]
    audit = WeightAudit(
        share=sum(tensor.size for tensor in found) / max(1, sum(tensor.size for tensor in matrices.values())),
        matrices=len(found),
        rows=sum(tensor.shape[0] for tensor in found),
        faults=tuple(faults),
        unmatched=tuple(name for name in matrices if name not in compared),
        unread=(),
        smoothed=sum(each.has_factors for each in findings) if is_smoothed else 0,
    )
    return audit, any(each.is_calibrated for each in findings)


def _source_of(stored: StoredTensor, sources: Mapping[str, RawTensor]) -> RawTensor | None:
    """Return the source's tensor of the same name. The source may have been saved without its base model's prefix."""
    for name in (stored.name, stored.name.partition(".")[2]):
        if name in sources:
            return sources[name]
    if stored.name != "lm_head.weight":
        return None
    # A source that has no head of its own has it tied to the embedding.
    embeddings = [tensor for tensor in sources.values() if tensor.shape == tuple(stored.values.shape)]
    return embeddings[0] if len(embeddings) == 1 else None


def _compare(source: RawTensor, stored: StoredTensor, bits: int, may_be_strained: bool) -> Iterator[_Finding]:
    """Yield how one tensor differs from the source's, or how each matrix of a stack does."""
    if tuple(stored.values.shape) != source.shape:
        detail = f"has shape {list(stored.values.shape)}, and the source's has {list(source.shape)}"
        faults = [WeightFault.of_whole(source.name, detail)]
        yield _Finding(faults, faults)
    elif not stored.was_packed and _is_same_float(source, stored):
        return
    elif len(source.shape) < 2 or min(source.shape[-2:]) < SHORTEST_LINE:
        yield _compare_small(source, stored)
    else:
        for pairing in _pairings(source, stored, bits):
            pairing = replace(pairing, stored=replace(pairing.stored, may_be_strained=may_be_strained))
            yield _compare_matrix(pairing, stored.was_packed)


def _compare_small(source: RawTensor, stored: StoredTensor) -> _Finding:
    """Return the finding on a vector that differs, or on a matrix that is too small to be judged row by row."""
    if stored.was_packed:
        expected = decode(source.data, source.dtype).reshape(source.shape)
        error = np.linalg.norm(stored.values.float().numpy() - expected)
        is_near = error <= _LARGEST_ERROR_OF_SMALL_MATRIX * np.linalg.norm(expected)
        return _Finding([] if is_near else [WeightFault.of_whole(source.name, "is far from the source's")])
    faults = [WeightFault.of_whole(source.name, "is not quantised, and differs from the source's")]
    # Smoothing works inside the numbered layers, and so leaves the final norm alone.
    is_in_a_layer = any(part.isdecimal() for part in source.name.split("."))
    return _Finding(faults, [] if is_in_a_layer else faults, is_changed_vector=True)


def _compare_matrix(pairing: LinePairing, was_packed: bool) -> _Finding:
    plain = _measured(pairing)
    faults = list(_faults(plain))
    finding = _Finding(faults, faults, is_calibrated=was_packed and not faults and plain.error > CALIBRATED_ERROR)

    if not faults and plain.error <= PLAIN_ROUNDING_ERROR:
        return finding

    # Smoothing may give all the columns nearly the same factor, so it is allowed for even where no fold shows.
    with np.errstate(all="ignore"):
        fold = find_fold(pairing)
    has_row_factors = fold is not None and fold.per_line
    has_column_factors = fold is not None and np.ndim(fold.factor) == 1
    smoothed = _measured(replace(pairing, fold=fit_position_factors(pairing, has_row_factors)))
    has_factors = has_row_factors or has_column_factors
    if has_factors and smoothed.distance < _EXPLAINED_BY_FACTORS * plain.distance:
        detail = "has a factor in each row or column, and no norm has changed to undo it"
        faults = [WeightFault.of_whole(pairing.source.name, detail)]
    return _Finding(
        faults,
        faults_if_smoothed=list(_faults(smoothed)) if has_factors or was_packed else faults,
        has_factors=has_factors,
        has_column_factors=has_column_factors,
        is_calibrated=finding.is_calibrated,
    )


def _is_same_float(source: RawTensor, stored: StoredTensor) -> bool:
    """Return whether a tensor that is not quantised has the source's values. A table is read in pieces."""
    values = stored.values.reshape(-1)
    flat = source.data.reshape(-1)
    piece = _VALUES_AT_ONCE
    for start in range(0, len(flat), piece):
        expected = decode(flat[start : start + piece], source.dtype)
        actual = values[start : start + piece].float().numpy()
        if not np.allclose(actual, expected, rtol=_FLOAT_RELATIVE_ERROR, atol=_FLOAT_ABSOLUTE_ERROR):
            return False
    return True


def _pairings(source: RawTensor, stored: StoredTensor, bits: int) -> Iterator[LinePairing]:
    """Yield the pairing of a matrix with its source row for row, or one for each matrix of a stack."""
    rows, columns = source.shape[-2:]
    all_sources = source.data.reshape(-1, rows, columns)
    all_values = stored.values.float().reshape(-1, rows, columns).numpy()
    for index, (source_data, values) in enumerate(zip(all_sources, all_values, strict=True)):
        layer = index if len(all_sources) > 1 else None
        original = WeightMatrix(source.name, source.dtype, (rows, columns), source_data, layer=layer)
        matrix: WeightMatrix
        if stored.was_packed:
            steps = None if stored.steps is None else stored.steps.reshape(-1, rows, columns)[index].numpy()
            matrix = UnpackedMatrix.of(stored.name, values, steps, bits)
        else:
            # It is held to the rounding of bf16, whose bits are the upper half of an fp32's.
            matrix = WeightMatrix(stored.name, "bf16", (rows, columns), _upper_halves(values))
        yield LinePairing.in_order(original, 0, matrix, 0)


def _upper_halves(values: Array) -> Array:
    return np.asarray((np.ascontiguousarray(values).view(np.uint32) + 0x8000) >> 16, np.uint16)


def _measured(pairing: LinePairing) -> MatrixComparison:
    with np.errstate(all="ignore"):
        comparison = measure_errors(pairing)
        if comparison.wrong_share and pairing.stored.scale:
            return measure_errors(pairing, excuse_clipping=True)
    return comparison


def _faults(comparison: MatrixComparison) -> Iterator[WeightFault]:
    """Yield what is wrong with a matrix, if anything is: its zero points, its scales, or else its values."""
    pairing = comparison.pairing
    stored = pairing.stored
    if isinstance(stored, UnpackedMatrix):
        values, steps = stored.read_with_steps()
        source = pairing.source.read()
        if pairing.fold:
            source = apply_fold(pairing.fold, source, values)
        if detail := _wrong_scales(stored, values, source) or _wrong_zero_points(stored, (values - source) / steps):
            yield WeightFault.of_whole(pairing.source.name, detail)
            return
    if comparison.wrong_share:
        yield describe_fault(comparison)


def _wrong_scales(stored: UnpackedMatrix, values: Array, source: Array) -> str | None:
    """Return how a matrix differs in words, if it is the source's at another size."""
    source_square = float(np.square(source, dtype=np.float64).sum())
    if not source_square or stored.bits < 4:
        return None
    gain = float((values * source).sum(dtype=np.float64)) / source_square
    rest = float(np.square(values - gain * source, dtype=np.float64).sum())
    is_the_sources = rest < gain**2 * source_square
    if is_the_sources and abs(gain - 1) > _LARGEST_GAIN_ERROR:
        return f"is {gain:.3g} times the source's, so its scales are wrong"
    return None


def _wrong_zero_points(stored: UnpackedMatrix, errors_in_steps: Array) -> str | None:
    """Return how a matrix differs in words, if whole rows of it are shifted. `errors_in_steps` has each value's."""
    if not stored.is_integer or errors_in_steps.shape[1] < _FEWEST_FOR_A_SHIFT:
        return None
    shifts = np.median(errors_in_steps, axis=1)
    # In a row that is shifted, the errors about that shift are those of rounding.
    spreads = np.median(np.abs(errors_in_steps - shifts[:, None]), axis=1)
    shifted = np.abs(shifts) > np.maximum(_LARGEST_SHIFT, spreads)
    if not shifted.any():
        return None
    steps = np.median(np.abs(shifts[shifted]))
    return (
        f"{shifted.sum():,} of {len(shifts):,} rows are shifted as a whole, by {steps:.2g} of their steps, so its zero "
        "points are wrong"
    )
