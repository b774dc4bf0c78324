"""`onnx-int8` and `onnx-int4`: weights, and activations as they pass, rounded in blocks of 32.

The rest is fused as in `onnx-fused`, unless the opset is under 23.
"""

from exportgate.core.precision import Precision, Rounding
from exportgate.targets.base import Job, Option, Target

from .onnx import ONNX


def _export(job: Job, bits: int) -> None:
    from exportgate.graphs.blockwise import quantise_blockwise
    from exportgate.graphs.fusing import fuse
    from exportgate.targets.deriving import edited

    with edited(job) as models:
        for model in models.values():
            fuse(model, job.options["opset"])
            quantise_blockwise(model, bits)


def int8(job: Job) -> None:
    _export(job, 8)


def int4(job: Job) -> None:
    _export(job, 4)


TARGETS = [
    Target(
        f"onnx-{name}",
        export,
        ONNX.runtime,
        ONNX,
        options={"opset": Option(23, int, ONNX.options["opset"].choices)},
        precision=Precision(name, Rounding(name, 32, "int8-block")),
    )
    for name, export in (("int8", int8), ("int4", int4))
]
