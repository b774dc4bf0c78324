"""Rounds each of the source's matrices in several formats, layer by layer, into a folder. This runs in a worker."""

from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from exportgate.core.precision import Format
from exportgate.make.quantising.costs import Sensitivity
from exportgate.make.quantising.differentiable import DifferentiableModel
from exportgate.make.quantising.gptq import gptq
from exportgate.make.quantising.hessians import hessians
from exportgate.make.quantising.matrix_uses import ParameterMatrix
from exportgate.make.quantising.sensitivity import SensitivityMeasurement, measure_sensitivity
from exportgate.make.quantising.stored_calibration import MatrixRecord, write_index, write_rounded, write_sensitivity
from exportgate.make.rewrites.packing import GROUP, fingerprint, grouped_formats
from exportgate.models.source import SourceModel
from exportgate.pipelines.items import Item

# A Hessian that is measured on few vectors is noisy, so it is shrunk towards its diagonal. The share that is kept of
# the rest of it is vectors / (vectors + _SHRINKAGE * width).
_SHRINKAGE = 0.5
# GPTQ's damping: this share of the mean of a Hessian's diagonal is added to that diagonal.
_DAMPING = 0.01


def calibrate(
    source: SourceModel, items: Iterable[Item], vectors: int, symmetric: bool, tell: Callable[[str], None], folder: Path
) -> None:
    """Write the model's calibration on these inputs, which are run until each matrix has met about that many `vectors`.

    A `symmetric` calibration has no zero points. Experts never have any.
    """
    model = DifferentiableModel(source)
    measurement = measure_sensitivity(model, items, vectors, tell)
    keys = {matrix: fingerprint(matrix.rows.numpy()) for matrix in measurement.sums}
    records = {}
    with torch.inference_mode():
        for number, (matrix, hessian) in enumerate(hessians(model, measurement), 1):
            tell(f"rounding {matrix.name}, {number} of {len(measurement.sums)}")
            key = keys[matrix]
            records[key] = _round_and_write(matrix, hessian, measurement, symmetric, folder / key)
    in_order_of_use = {key: records[key] for key in keys.values()}
    write_index(folder, in_order_of_use, len(measurement.items), measurement.guessed)


def _round_and_write(
    matrix: ParameterMatrix, hessian: Tensor | None, measurement: SensitivityMeasurement, symmetric: bool, stem: Path
) -> MatrixRecord:
    """Round one matrix in each format that gains by GPTQ, write the results, and return what each would cost."""
    sums = measurement.sums[matrix]
    sensitivity = measurement.sensitivity(matrix)
    write_sensitivity(stem, sensitivity)
    width = matrix.rows.shape[1]
    as_product, as_table = _total_sensitivities(sensitivity)
    # A convolution's kernel is not rounded by GPTQ, and neither is a table that got no gradient.
    if not sums.multiplied and not as_table:
        return MatrixRecord(matrix.name, costs={}, calibrated=False)

    regularised = regularised_hessian(hessian, sensitivity, sums.vectors)
    costs = {}
    for result in gptq(matrix.rows, regularised, _formats_to_calibrate(width), symmetric or matrix.is_part):
        write_rounded(stem, result.rounded)
        costs[str(result.rounded.format)] = float(row_weights(sensitivity) @ result.row_errors)
        # Otherwise it would stay in memory while the next format is rounded.
        del result
    return MatrixRecord(matrix.name, costs, calibrated=bool(as_product or as_table))


def row_weights(sensitivity: Sensitivity) -> Tensor:
    """Return what each row's squared error under the regularised Hessian costs."""
    height, width = len(sensitivity.outputs), len(sensitivity.inputs)
    as_product, as_table = _total_sensitivities(sensitivity)
    # A table's rows all count alike, and a product's by how much depends on their outputs.
    return (torch.from_numpy(sensitivity.outputs) * as_product + as_table / height) / width


def _total_sensitivities(sensitivity: Sensitivity) -> tuple[float, float]:
    """Return what an error of 1 in every weight would cost, in the matrix's products and in its use as a table."""
    height = len(sensitivity.outputs)
    return float(sensitivity.inputs.sum()), float(sensitivity.columns.sum()) * height


def regularised_hessian(hessian: Tensor | None, sensitivity: Sensitivity, vectors: int) -> Tensor:
    """Return the Hessian that GPTQ is to use, with a diagonal whose mean is about 1.

    It is only that diagonal, as a vector, if no product of the matrix had any importance.
    """
    height = len(sensitivity.outputs)
    width = len(sensitivity.inputs)
    diagonal = torch.from_numpy(sensitivity.inputs + sensitivity.columns * height)
    diagonal = diagonal / diagonal.mean() + _DAMPING if diagonal.any() else torch.ones(width)
    as_product, as_table = _total_sensitivities(sensitivity)
    if hessian is None or not as_product or not hessian.any():
        return diagonal

    trusted_share = vectors / (vectors + _SHRINKAGE * width)
    wanted_trace = trusted_share * width * as_product / (as_product + as_table)
    scaled = hessian * (wanted_trace / hessian.trace())
    scaled.diagonal().add_((diagonal - scaled.diagonal()).clamp_min(_DAMPING))
    return scaled


def _formats_to_calibrate(width: int) -> list[Format]:
    """Return the formats that gain by GPTQ: all those of 4 bits, and the smallest of 8."""
    formats = []
    half_group = GROUP // 2
    if width % GROUP == half_group:
        formats.append(Format(4, half_group))
    grouped = grouped_formats(width)
    formats += [format for format in grouped if format.bits == 4]
    formats.append(next(format for format in grouped if format.bits == 8))
    return formats
