"""Rounds each tensor of an F32 GGUF file in several of ggml's types, into a folder. This runs in a worker."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import torch

from exportgate.core.arrays import Array
from exportgate.core.precision import Format
from exportgate.llamacpp.header import GgufFile, GgufTensor, read_gguf
from exportgate.llamacpp.quantiser import file_type_named, quantise
from exportgate.make.gguf.block_layouts import LAYOUTS, BlockLayout
from exportgate.make.gguf.converting import quantising_threads
from exportgate.make.gguf.rounding import round_into
from exportgate.make.gguf.source_matrices import FileMatrix, find_sources
from exportgate.make.quantising.calibrating import regularised_hessian, row_weights
from exportgate.make.quantising.calibration_inputs import CalibrationInputs
from exportgate.make.quantising.costs import ACTIVATION_BLOCKS, Sensitivity
from exportgate.make.quantising.differentiable import DifferentiableModel
from exportgate.make.quantising.gptq import schedule_of
from exportgate.make.quantising.hessians import hessians
from exportgate.make.quantising.sensitivity import measure_sensitivity
from exportgate.make.target import Job

_INDEX_FILE = "calibration.json"
# The types that are tried, the smallest first. The K-quants need rows of whole blocks of 256.
_TYPES_FOR_WIDE_ROWS = ("Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
# Q4_1 and Q5_1 would lose a little less, and make a file slower than llama.cpp's own of the same size.
_TYPES_FOR_OTHER_ROWS = ("Q4_0", "IQ4_NL", "Q5_0", "Q8_0")


@dataclass(frozen=True)
class TensorRecord:
    """What calibration has found of one tensor."""

    # The source's name for it. None if it is no matrix that the calibration inputs met.
    source_name: str | None
    # The predicted loss, by the name of each type that it has been rounded into.
    costs: dict[str, float]
    # How many of its matrices were rounded with no calibration: itself, or some of its experts.
    uncalibrated: int


@dataclass(frozen=True)
class _Index:
    # By the name of each tensor that llama.cpp allows to be quantised.
    tensors: dict[str, TensorRecord]
    format: int = 1


class GgufCalibration:
    """A calibration that has been written to a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.tensors = msgspec.json.decode((folder / _INDEX_FILE).read_bytes(), type=_Index).tensors

    def blocks(self, tensor: GgufTensor, type_name: str) -> Array:
        """Return a tensor's bytes in one of the types that it has been rounded into."""
        parts = []
        for index in range(int(np.prod(tensor.shape[:-2]))):
            with np.load(_file_of(self._folder, tensor, index)) as by_type:
                parts.append(by_type[type_name])
        return np.concatenate(parts)


def calibrate(job: Job, inputs: CalibrationInputs, original: GgufFile, folder: Path) -> None:
    """Write the calibration of the F32 file of the job's model."""
    quantisable = _quantisable_tensors(original, folder)
    model = DifferentiableModel(inputs.source)
    items = inputs.with_replies(inputs.fitted)
    measurement = measure_sensitivity(model, items, job.options["calibration_tokens"], job.tell)
    matrices = [each for each in find_sources(original, measurement.sums) if each.tensor.name in quantisable]

    costs: dict[FileMatrix, dict[str, float]] = {}
    with torch.inference_mode():
        for source, hessian in hessians(model, measurement):
            sensitivity = measurement.sensitivity(source)
            regularised = regularised_hessian(hessian, sensitivity, measurement.sums[source].vectors)
            for matrix in matrices:
                if matrix.source is source:
                    job.tell(f"rounding {matrix.tensor.name}, {len(costs) + 1} of {len(matrices)}")
                    costs[matrix] = _round_and_write(matrix, regularised, sensitivity, folder)
    for matrix in matrices:
        if matrix not in costs:
            _write_plainly_rounded(matrix, folder)

    records = {name: _record([each for each in matrices if each.tensor.name == name], costs) for name in quantisable}
    (folder / _INDEX_FILE).write_bytes(msgspec.json.encode(_Index(records)))


def _quantisable_tensors(original: GgufFile, scratch: Path) -> list[str]:
    """Return the tensors that the engine can take quantised. Only its quantiser knows which, so that is tried."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        trial = Path(folder, "trial.gguf")
        quantise(original.parts[0], trial, file_type_named("Q8_0"), quantising_threads(), imatrix={})
        types = {name: tensor.type.name for name, tensor in read_gguf(trial).tensors.items()}
    return [name for name, tensor in original.tensors.items() if tensor.type.name == "F32" and types[name] == "Q8_0"]


def _layouts_for(matrix: FileMatrix) -> list[BlockLayout]:
    has_whole_blocks = matrix.tensor.shape[-1] % LAYOUTS["Q4_K"].type.block_values == 0
    return [LAYOUTS[name] for name in (_TYPES_FOR_WIDE_ROWS if has_whole_blocks else _TYPES_FOR_OTHER_ROWS)]


def _round_and_write(
    matrix: FileMatrix, hessian: torch.Tensor, sensitivity: Sensitivity, folder: Path
) -> dict[str, float]:
    """Round one matrix in each type, write the results, and return what each would cost."""
    schedule = schedule_of(hessian)
    weights = row_weights(sensitivity)[matrix.source_rows]
    blocks = {}
    costs = {}
    for layout in _layouts_for(matrix):
        rounded = round_into(layout, matrix.rows, schedule)
        # The engine rounds the other factor of a product to 8 bits, in blocks of the type's own length.
        as_format = Format(layout.type.bits, min(layout.type.block_values, max(ACTIVATION_BLOCKS)))
        blocks[layout.name] = rounded.blocks
        costs[layout.name] = float(weights @ rounded.row_errors) + sensitivity.activation_cost(as_format, "int8-block")
    np.savez(_file_of(folder, matrix.tensor, matrix.index), allow_pickle=False, **blocks)
    return costs


def _write_plainly_rounded(matrix: FileMatrix, folder: Path) -> None:
    importances = np.ones(matrix.tensor.shape[-1])
    blocks = {layout.name: layout.type.quantise(matrix.rows, importances) for layout in _layouts_for(matrix)}
    np.savez(_file_of(folder, matrix.tensor, matrix.index), allow_pickle=False, **blocks)


def _record(matrices: Sequence[FileMatrix], costs: dict[FileMatrix, dict[str, float]]) -> TensorRecord:
    """Return the record of a tensor, given its one matrix or its experts."""
    known = [matrix for matrix in matrices if matrix in costs and any(costs[matrix].values())]
    if not known:
        # Nothing says what fewer bits would cost, so it keeps 8.
        return TensorRecord(None, {"Q8_0": 0.0}, len(matrices))
    # An expert that was not reached is taken to cost what the others do.
    totals = {name: sum(costs[each][name] for each in known) * len(matrices) / len(known) for name in costs[known[0]]}
    source = known[0].source
    return TensorRecord(source.name if source else None, totals, len(matrices) - len(known))


def _file_of(folder: Path, tensor: GgufTensor, index: int) -> Path:
    return folder / f"{tensor.name}.{index}.npz"
