"""Writes one of llama.cpp's own types of file with its own quantiser, and an importance matrix from our calibration.

llama-imatrix takes the mean square of each input of a matrix. Ours also weighs each token by how much the model's
answer depends on that product, which it knows from the gradient.
"""

import math
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.files import write_json
from exportgate.core.quantisation_plan import Planned, QuantisationPlan
from exportgate.llamacpp.header import GgufFile, read_gguf
from exportgate.llamacpp.quantiser import file_type_named, quantise
from exportgate.make.gguf import FILE
from exportgate.make.gguf.converting import calibration_key, in_f32, quantising_threads
from exportgate.make.gguf.source_matrices import find_sources
from exportgate.make.quantising.calibrating import regularised_hessian
from exportgate.make.quantising.calibration_inputs import CalibrationInputs, calibration_inputs
from exportgate.make.quantising.differentiable import DifferentiableModel
from exportgate.make.quantising.sensitivity import measure_sensitivity
from exportgate.make.target import Job
from exportgate.sources.config_files import read_json

_IMATRIX = "imatrix.npz"
# The source's name for each tensor that has one.
_SOURCE_NAMES = "names.json"


def write_standard_type(job: Job, type_name: str) -> None:
    """Write the job's artifact in a type such as "Q4_K_M", and add its plan to the job."""
    file_type = file_type_named(type_name)
    original = in_f32(job)
    if type_name == "Q8_0":
        # ggml makes no use of importances at 8 bits.
        quantise(original.parts[0], job.folder / FILE, file_type, quantising_threads(), imatrix={})
        return

    with calibration_inputs(job.source, job.calibration) as inputs:
        key = calibration_key(job, inputs, __file__)
        stored = job.of_this_model(key, lambda folder: _write_imatrix(job, inputs, original, folder))
    job.tell(f"quantising to {type_name}")
    with np.load(stored / _IMATRIX) as imatrix:
        quantise(original.parts[0], job.folder / FILE, file_type, quantising_threads(), imatrix)
    source_names = (read_json(stored / _SOURCE_NAMES) or {})["names"]
    job.plans.append(_plan(read_gguf(job.folder / FILE), source_names, inputs.notes))


def _write_imatrix(job: Job, inputs: CalibrationInputs, original: GgufFile, folder: Path) -> None:
    """Write how much an error in each column of each tensor costs. A stack has its experts' one after another."""
    model = DifferentiableModel(inputs.source)
    items = inputs.with_replies(inputs.fitted)
    measurement = measure_sensitivity(model, items, job.options["calibration_tokens"], job.tell)

    by_tensor: dict[str, list[Array]] = {}
    source_names = {}
    for matrix in find_sources(original, measurement.sums):
        importances = np.ones(matrix.tensor.shape[-1], np.float32)
        if matrix.source:
            importances = regularised_hessian(None, measurement.sensitivity(matrix.source), vectors=0).numpy()
            source_names[matrix.tensor.name] = matrix.source.name
        by_tensor.setdefault(matrix.tensor.name, []).append(importances)
    imatrix = {name: np.concatenate(parts) for name, parts in by_tensor.items()}
    np.savez(folder / _IMATRIX, allow_pickle=False, **imatrix)
    write_json(folder / _SOURCE_NAMES, {"format": 1, "names": source_names})


def _plan(written: GgufFile, source_names: dict[str, str], notes: tuple[str, ...]) -> QuantisationPlan:
    """Return the types that llama.cpp has chosen, as a plan."""
    modules = []
    for tensor in written.tensors.values():
        if not tensor.is_matrix:
            continue
        method = "imatrix" if tensor.name in source_names else "plain"
        planned = Planned(
            name=source_names.get(tensor.name, tensor.name),
            bits=tensor.type.bits,
            group=0 if tensor.type.is_float else tensor.type.block_values,
            values=math.prod(tensor.shape),
            method="float" if tensor.type.is_float else method,
            cost=None,
            sensitivity=None,
            type=tensor.type.name,
        )
        modules.append(planned)
    return QuantisationPlan(tuple(modules), "int8-block", notes)
