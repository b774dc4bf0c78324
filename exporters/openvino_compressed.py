"""OpenVINO IR with its weights stored in fp16, 8 bits, 4 bits or a mix of those. The arithmetic stays in fp32."""

import shutil
from collections.abc import Iterator
from typing import Any

from exportgate.core.precision import Precision, Rounding
from exportgate.graphs import module_outputs
from exportgate.make.quantising.target_options import CALIBRATED, FOUR_BITS
from exportgate.make.target import Job, Target

from .openvino import OPENVINO

# NNCF's default of 128 does not divide the widths of many small models, and loses more.
_GROUP = 32


def fp16(job: Job) -> None:
    """Store the matrices in fp16.

    `save_model`'s own compression would also round RoPE's frequencies, which changes the answers to long inputs.
    """
    import numpy as np
    from openvino import opset13 as ops

    from exportgate.make.rewrites.openvino_packing import decompressed

    for model in _edited(job):
        for op in model.get_ops():
            if _is_fp32_matrix(op):
                in_fp16 = ops.constant(op.data.astype(np.float16))
                op.output(0).replace(decompressed(in_fp16).output(0))


def int8(job: Job) -> None:
    """Compress the weights to 8 bits with NNCF."""
    import nncf

    for model in _edited(job):
        nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)


def int4(job: Job) -> None:
    """Store the weights in 4 bits, with calibration unless the option `calibrate` is false."""
    if not job.options["calibrate"]:
        _uncalibrated_int4(job)
        return
    from exportgate.make.quantising import recipes, writers

    recipes.in_four_bits(job, writers.openvino_writer(job))


def auto(job: Job) -> None:
    """Search for the smallest mix of formats that meets the cell's quality budgets."""
    from exportgate.make.quantising import recipes, writers

    recipes.to_a_budget(job, writers.openvino_writer(job))


def _uncalibrated_int4(job: Job) -> None:
    """Compress the weights to 4 bits with NNCF.

    NNCF keeps the embedding and the head in 8 bits, and so any layer whose width the group does not divide.
    """
    import nncf

    fallback = nncf.AdvancedCompressionParameters(group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST)
    for model in _edited(job):
        nncf.compress_weights(
            model, mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=_GROUP, advanced_parameters=fallback
        )


def _edited(job: Job) -> Iterator[Any]:
    """Yield each of the parent's graphs, and save it into the job's folder when the next is asked for."""
    import openvino

    for file in job.parent_graphs(".xml").values():
        model = openvino.Core().read_model(file)
        yield model
        openvino.save_model(model, job.folder / file.name, compress_to_fp16=False)
    shutil.copy(job.made_from / module_outputs.FILE, job.folder)


def _is_fp32_matrix(op: Any) -> bool:
    from openvino import Type

    if op.get_type_name() != "Constant" or op.get_element_type() != Type.f32:
        return False
    long_axes = [size for size in op.shape if size > 1]
    return len(long_axes) >= 2


TARGETS = [
    Target(
        name="openvino-fp16",
        export=fp16,
        runtime=OPENVINO.runtime,
        parent=OPENVINO,
        precision=Precision("fp16", Rounding("fp16")),
        extra="openvino",
    ),
    Target(
        name="openvino-int8",
        export=int8,
        runtime=OPENVINO.runtime,
        parent=OPENVINO,
        precision=Precision("int8", Rounding("int8")),
        requires=("nncf",),
        extra="openvino",
    ),
    Target(
        name="openvino-int4",
        export=int4,
        runtime=OPENVINO.runtime,
        parent=OPENVINO,
        options=FOUR_BITS,
        precision=Precision("int4", Rounding("int4", _GROUP)),
        requires=("nncf",),
        extra="openvino",
        calibrated=True,
    ),
    Target(
        name="openvino-auto",
        export=auto,
        runtime=OPENVINO.runtime,
        parent=OPENVINO,
        options=CALIBRATED,
        precision=Precision("int4", Rounding("int4", _GROUP)),
        requires=("openvino",),
        extra="openvino",
        calibrated=True,
        searches=True,
    ),
]
