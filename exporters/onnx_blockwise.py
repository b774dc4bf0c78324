"""`onnx-int8`, `onnx-int4` and `onnx-auto`: weights, and activations as they pass, rounded in blocks.

The rest is fused as in `onnx-fused`, unless the opset is under 23.
"""

from exportgate.core.precision import Precision, Rounding
from exportgate.make.quantising.options import CALIBRATED, FOUR_BITS
from exportgate.make.target import Job, Option, Target

from .onnx import ONNX
from .onnx_fused import LAST_LOGITS


def _plain(job: Job, bits: int) -> None:
    from exportgate.make.deriving import edited, finish
    from exportgate.make.rewrites.blockwise import quantise_blockwise
    from exportgate.make.rewrites.fusing import fuse

    with edited(job) as models:
        for model in models.values():
            fuse(model, job.options["opset"])
            quantise_blockwise(model, bits)
    finish(job)


def int8(job: Job) -> None:
    _plain(job, 8)


def int4(job: Job) -> None:
    if not job.options["calibrate"]:
        return _plain(job, 4)
    from exportgate.make.deriving import finish
    from exportgate.make.quantising import recipes, writers

    recipes.in_four_bits(job, writers.onnx_writer(job, kernels=False))
    finish(job)


def auto(job: Job) -> None:
    from exportgate.make.deriving import finish
    from exportgate.make.quantising import recipes, writers

    recipes.to_a_budget(job, writers.onnx_writer(job, kernels=True))
    finish(job)


TARGETS = [
    Target(
        f"onnx-{export.__name__}",
        export,
        ONNX.runtime,
        ONNX,
        options={"opset": Option(23, int, ONNX.options["opset"].choices), **LAST_LOGITS, **options},
        precision=Precision(name, Rounding(name, 32, "int8-block")),
        requires=("onnxruntime|onnxruntime-gpu",) * (export is auto),
        calibrated=bool(options),
        searches=export is auto,
    )
    for export, name, options in ((int8, "int8", {}), (int4, "int4", FOUR_BITS), (auto, "int4", CALIBRATED))
]
