"""The two ways to write a plan: as ONNX, and as OpenVINO IR."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from exportgate.core.precision import Activations
from exportgate.graphs import module_outputs
from exportgate.make.rewrites.packing import Slot, Store
from exportgate.make.target import Job
from exportgate.runtimes.base import Runtime
from exportgate.runtimes.onnxruntime import OnnxRuntime
from exportgate.runtimes.openvino import OpenVino


@dataclass(frozen=True)
class Writer:
    slots: Sequence[Slot]
    # Writes the parent's graphs into a folder. It may be called again, with another store.
    write: Callable[[Store, Path], None]
    runtime: Runtime
    # How its products round what goes into them.
    activations: Activations


def onnx_writer(job: Job, kernels: bool) -> Writer:
    """With `kernels`, convolutions get a format too."""
    from exportgate.make.rewrites.blockwise import slots, store_weights
    from exportgate.make.rewrites.fusing import fuse
    from exportgate.make.rewrites.saving import load, save

    models = {file.name: load(file) for file in job.parent_graphs(".onnx").values()}
    for model in models.values():
        fuse(model, job.options["opset"])

    def write(store: Store, folder: Path) -> None:
        copies = {name: model.clone() for name, model in models.items()}
        for copy in copies.values():
            store_weights(copy, store, kernels)
        save(copies, folder)
        module_outputs.write_modules(folder, module_outputs.read_modules(job.made_from))

    return Writer(
        [slot for each in models.values() for slot in slots(each, kernels)], write, OnnxRuntime(), "int8-block"
    )


def openvino_writer(job: Job) -> Writer:
    import openvino

    from exportgate.make.rewrites.openvino_packing import slots, store_weights

    models = {file.name: openvino.Core().read_model(file) for file in job.parent_graphs(".xml").values()}

    def write(store: Store, folder: Path) -> None:
        for name, model in models.items():
            store_weights(copy := model.clone(), store)
            openvino.save_model(copy, folder / name, compress_to_fp16=False)
        shutil.copy(job.made_from / module_outputs.FILE, folder)

    return Writer([slot for model in models.values() for slot in slots(model)], write, OpenVino(), "fp32")
