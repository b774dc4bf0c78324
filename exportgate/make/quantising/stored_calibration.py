"""A model's calibration as the store keeps it: each matrix rounded in several formats, and what each would cost.

The folder has an index, and for each matrix a file of its sensitivity and a file for each format. The *stem* of a
matrix's file names is the fingerprint of its values.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import msgspec
import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.precision import Activations, Format
from exportgate.make.quantising.costs import Sensitivity
from exportgate.make.rewrites.packing import Rounded, fingerprint, round_to_nearest, stacked

_INDEX_FILE = "calibration.json"


@dataclass(frozen=True)
class MatrixRecord:
    """What the index holds of one matrix."""

    # The parameter's name.
    name: str
    # The predicted loss, by each format that GPTQ rounded it to.
    costs: dict[str, float]
    # False for a convolution, and for an expert that no input reached.
    calibrated: bool


@dataclass(frozen=True)
class _Index:
    # By each matrix's fingerprint, in the order in which the model uses them.
    entries: Mapping[str, MatrixRecord]
    # How many inputs were run, and whether sensitivities had to be measured without gradients.
    inputs: int
    guessed: bool
    format: int = 1


def write_sensitivity(stem: Path, sensitivity: Sensitivity) -> None:
    """Write one matrix's sensitivity."""
    np.savez(_sensitivity_file(stem), allow_pickle=False, **asdict(sensitivity))


def write_rounded(stem: Path, rounded: Rounded) -> None:
    """Write one matrix in one format."""
    arrays = {"data": rounded.data, "scales": rounded.scales}
    if rounded.zeros is not None:
        arrays["zeros"] = rounded.zeros
    np.savez(_rounded_file(stem, rounded.format), allow_pickle=False, **arrays)


def _sensitivity_file(stem: Path) -> Path:
    return stem.with_suffix(".sensitivity.npz")


def _rounded_file(stem: Path, format: Format) -> Path:
    return stem.with_suffix(f".{format.name}-{format.group}.npz")


def write_index(folder: Path, records: Mapping[str, MatrixRecord], inputs: int, guessed: bool) -> None:
    """Write the index of the matrices that are in the folder."""
    (folder / _INDEX_FILE).write_bytes(msgspec.json.encode(_Index(records, inputs, guessed)))


class StoredCalibration:
    """A calibration that has been written to a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = msgspec.json.decode((folder / _INDEX_FILE).read_bytes(), type=_Index)

    @property
    def guessed(self) -> bool:
        """Whether the model gave no gradients, so that a matrix's cost is only the error in its own result."""
        return self._index.guessed

    @property
    def parameter_names(self) -> list[str]:
        """The parameters' names, in the order in which the model uses them."""
        return list(dict.fromkeys(record.name for record in self._index.entries.values()))

    def find(self, rows: Array) -> "CalibratedWeight":
        """Return what is stored of a graph's weight. That is nothing if the exporter has changed its values."""
        matrices = list(rows) if rows.ndim > 2 else [rows]
        stored = []
        for matrix in matrices:
            key = fingerprint(matrix)
            stored.append(_StoredMatrix(matrix, self._index.entries.get(key), self._folder / key))
        return CalibratedWeight(rows, stored)


@dataclass(frozen=True)
class _StoredMatrix:
    """One matrix, or one expert of a stack, with whatever the calibration has of it."""

    rows: Array
    record: MatrixRecord | None
    stem: Path

    @property
    def is_calibrated(self) -> bool:
        return self.record is not None and self.record.calibrated

    def has(self, format: Format) -> bool:
        """Return whether GPTQ rounded it to this format."""
        return self.record is not None and str(format) in self.record.costs

    def cost(self, format: Format, activations: Activations) -> float:
        """Return the loss that is predicted for it, with that of its rounded activations."""
        assert self.record
        with np.load(_sensitivity_file(self.stem)) as arrays:
            sensitivity = Sensitivity(**{field.name: arrays[field.name] for field in fields(Sensitivity)})
        if self.has(format):
            weight_cost = self.record.costs[str(format)]
        else:
            weight_cost = sensitivity.rounding_cost(self.rows, format)
        return weight_cost + sensitivity.activation_cost(format, activations)

    def rounded(self, format: Format, symmetric: bool) -> Rounded:
        """Return it as GPTQ rounded it, or else rounded to the nearest steps."""
        if self.has(format):
            with np.load(_rounded_file(self.stem, format)) as arrays:
                zeros = arrays.get("zeros")
                if zeros is None or not symmetric:
                    return Rounded(format, arrays["data"], arrays["scales"], zeros)
        return round_to_nearest(self.rows, format, half_scales=True)


@dataclass(frozen=True)
class CalibratedWeight:
    """A graph's weight, which is one matrix or a stack of experts' matrices, with what the calibration has of each."""

    rows: Array
    matrices: Sequence[_StoredMatrix]

    @property
    def name(self) -> str | None:
        """The source's name for the parameter, if the calibration knows it."""
        for matrix in self.matrices:
            if matrix.record:
                return matrix.record.name
        return None

    @property
    def uncalibrated_count(self) -> int:
        """How many of its matrices no calibration input has shaped."""
        return sum(not matrix.is_calibrated for matrix in self.matrices)

    def method(self, format: Format) -> str:
        """Return how it gets to this format: by "gptq", by "plain" rounding, or as a "float"."""
        some_calibrated = any(matrix.is_calibrated for matrix in self.matrices)
        if some_calibrated and any(matrix.has(format) for matrix in self.matrices):
            return "gptq"
        if format.integer:
            return "plain"
        return "float"

    def cost(self, format: Format, activations: Activations) -> float | None:
        """Return the loss that is predicted for it in this format, or None if the calibration does not know it."""
        costs = [matrix.cost(format, activations) for matrix in self.matrices if matrix.record]
        if not costs:
            return None
        # An expert that was not reached is taken to cost what the others do.
        reached = sum(cost != 0 for cost in costs)
        return sum(costs) * len(self.matrices) / max(1, reached)

    def rounded(self, format: Format) -> Rounded:
        """Return it in this format. Experts get no zero points."""
        if not format.integer:
            return round_to_nearest(self.rows, format)
        if self.rows.ndim > 2:
            return stacked([matrix.rounded(format, symmetric=True) for matrix in self.matrices])
        return self.matrices[0].rounded(format, symmetric=False)
