"""OpenVINO IR with its weights stored in fp16, 8 bits, 4 bits or a mix of those. The arithmetic stays in fp32."""

import shutil
from collections.abc import Iterator
from typing import Any

from exportgate.core.precision import Precision, Rounding
from exportgate.graphs import module_outputs
from exportgate.make.quantising.options import CALIBRATED, FOUR_BITS
from exportgate.make.target import Job, Target

from .openvino import OPENVINO

# NNCF's default of 128 does not divide the widths of many small models, and loses more.
_GROUP = 32


def _edited(job: Job) -> Iterator[Any]:
    """Each of the parent's graphs, which is saved when the next is asked for."""
    import openvino

    for file in job.parent_graphs(".xml").values():
        model = openvino.Core().read_model(file)
        yield model
        openvino.save_model(model, job.folder / file.name, compress_to_fp16=False)
    shutil.copy(job.made_from / module_outputs.FILE, job.folder)


def fp16(job: Job) -> None:
    """Matrices only. save_model's own compression also rounds RoPE's frequencies, which bends long positions."""
    import numpy as np
    from openvino import Type
    from openvino import opset13 as ops

    for model in _edited(job):
        for op in model.get_ops():
            if (
                op.get_type_name() == "Constant"
                and op.get_element_type() == Type.f32
                and sum(n > 1 for n in op.shape) > 1
            ):
                widened = ops.convert(ops.constant(op.data.astype(np.float16)), Type.f32)
                # The mark by which OpenVINO leaves the weights compressed in memory.
                widened.get_rt_info()["decompression_0"] = ""
                op.output(0).replace(widened.output(0))


def int8(job: Job) -> None:
    import nncf

    for model in _edited(job):
        nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)


def int4(job: Job) -> None:
    if not job.options["calibrate"]:
        return _plain_int4(job)
    from exportgate.make.quantising import recipes, writers

    recipes.in_four_bits(job, writers.openvino_writer(job))


def auto(job: Job) -> None:
    from exportgate.make.quantising import recipes, writers

    recipes.to_a_budget(job, writers.openvino_writer(job))


def _plain_int4(job: Job) -> None:
    """NNCF keeps the embedding and the head in 8 bits, and so any layer whose width the group does not divide."""
    import nncf

    fallback = nncf.AdvancedCompressionParameters(group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST)
    for model in _edited(job):
        nncf.compress_weights(
            model, mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=_GROUP, advanced_parameters=fallback
        )


TARGETS = [
    Target(
        f"openvino-{export.__name__}",
        export,
        OPENVINO.runtime,
        OPENVINO,
        options=options,
        precision=Precision(rounding.weights, rounding),
        requires=requires,
        extra="openvino",
        calibrated=bool(options),
        searches=export is auto,
    )
    for export, rounding, options, requires in (
        (fp16, Rounding("fp16"), {}, ()),
        (int8, Rounding("int8"), {}, ("nncf",)),
        (int4, Rounding("int4", _GROUP), FOUR_BITS, ("nncf",)),
        (auto, Rounding("int4", _GROUP), CALIBRATED, ("openvino",)),
    )
]
