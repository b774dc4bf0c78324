"""The two ways to write a mix of formats: into ONNX graphs, and into OpenVINO IR."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from exportgate.core.precision import Activations
from exportgate.graphs import module_outputs
from exportgate.make.rewrites.packing import Rounder, WeightSlot
from exportgate.make.target import Job
from exportgate.runtimes.base import Runtime
from exportgate.runtimes.onnxruntime import OnnxRuntime
from exportgate.runtimes.openvino import OpenVino


@dataclass(frozen=True)
class GraphWriter:
    """The graphs of a job's parent, ready to be written with rounded weights."""

    # The weights that it can round.
    slots: Sequence[WeightSlot]
    # Writes the graphs into a folder, with the weights that a function gives. It may be called again with another.
    write: Callable[[Rounder, Path], None]
    runtime: Runtime
    # How its products round what goes into them.
    activations: Activations


def onnx_writer(job: Job, kernels: bool) -> GraphWriter:
    """Return the writer of ONNX graphs, which fuses them too. With `kernels`, convolutions get a format as well."""
    from exportgate.make.rewrites.blockwise import slots, store_weights
    from exportgate.make.rewrites.fusing import fuse
    from exportgate.make.rewrites.saving import load, save

    models = {file.name: load(file) for file in job.parent_graphs(".onnx").values()}
    all_slots: list[WeightSlot] = []
    for model in models.values():
        fuse(model, job.options["opset"])
        all_slots += slots(model, kernels)

    def write(rounder: Rounder, folder: Path) -> None:
        copies = {name: model.clone() for name, model in models.items()}
        for copy in copies.values():
            store_weights(copy, rounder, kernels)
        save(copies, folder)
        module_outputs.write_modules(folder, module_outputs.read_modules(job.made_from))

    return GraphWriter(all_slots, write, OnnxRuntime(), "int8-block")


def openvino_writer(job: Job) -> GraphWriter:
    """Return the writer of OpenVINO IR."""
    import openvino

    from exportgate.make.rewrites.openvino_packing import slots, store_weights

    models = {file.name: openvino.Core().read_model(file) for file in job.parent_graphs(".xml").values()}
    all_slots = [slot for model in models.values() for slot in slots(model)]

    def write(rounder: Rounder, folder: Path) -> None:
        for name, model in models.items():
            copy = model.clone()
            store_weights(copy, rounder)
            openvino.save_model(copy, folder / name, compress_to_fp16=False)
        shutil.copy(job.made_from / module_outputs.FILE, folder)

    return GraphWriter(all_slots, write, OpenVino(), "fp32")
