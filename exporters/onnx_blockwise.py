"""`onnx-int8`, `onnx-int4` and `onnx-auto`: weights, and activations as they pass, rounded in blocks.

The rest is fused as in `onnx-fused`, unless the opset is under 23.
"""

from exportgate.core.precision import Precision, Rounding
from exportgate.make.quantising.target_options import CALIBRATED, FOUR_BITS
from exportgate.make.target import Job, Option, Target

from .onnx import ONNX
from .onnx_fused import LAST_LOGITS

# How many weights of a row share one scale. Activations are rounded in blocks of the same size.
_GROUP = 32


def int8(job: Job) -> None:
    """Round each weight to the nearest of 256 steps."""
    _round_to_nearest(job, bits=8)


def int4(job: Job) -> None:
    """Store the weights in 4 bits, with calibration unless the option `calibrate` is false."""
    if not job.options["calibrate"]:
        _round_to_nearest(job, bits=4)
        return
    from exportgate.make.deriving import apply_last_logits
    from exportgate.make.quantising import recipes, writers

    recipes.in_four_bits(job, writers.onnx_writer(job, kernels=False))
    apply_last_logits(job)


def auto(job: Job) -> None:
    """Search for the smallest mix of formats that meets the cell's quality budgets."""
    from exportgate.make.deriving import apply_last_logits
    from exportgate.make.quantising import recipes, writers

    recipes.to_a_budget(job, writers.onnx_writer(job, kernels=True))
    apply_last_logits(job)


def _round_to_nearest(job: Job, bits: int) -> None:
    from exportgate.make.deriving import apply_last_logits, edited
    from exportgate.make.rewrites.blockwise import quantise_blockwise, quantise_kernels
    from exportgate.make.rewrites.fusing import fuse

    with edited(job) as models:
        for model in models.values():
            fuse(model, job.options["opset"])
            quantise_blockwise(model, bits)
            # A transformer's few convolutions are not worth slowing down. A user's own module may have little else.
            if job.source.facts.module:
                quantise_kernels(model)
    apply_last_logits(job)


_OPTIONS = {"opset": Option(23, int, ONNX.options["opset"].choices), **LAST_LOGITS}
INT8 = Target(
    name="onnx-int8",
    export=int8,
    runtime=ONNX.runtime,
    parent=ONNX,
    options=_OPTIONS,
    precision=Precision("int8", Rounding("int8", _GROUP, "int8-block")),
)
INT4 = Target(
    name="onnx-int4",
    export=int4,
    runtime=ONNX.runtime,
    parent=ONNX,
    options={**_OPTIONS, **FOUR_BITS},
    precision=Precision("int4", Rounding("int4", _GROUP, "int8-block")),
    calibrated=True,
)
AUTO = Target(
    name="onnx-auto",
    export=auto,
    runtime=ONNX.runtime,
    parent=ONNX,
    options={**_OPTIONS, **CALIBRATED},
    precision=INT4.precision,
    requires=("onnxruntime|onnxruntime-gpu",),
    calibrated=True,
    searches=True,
)
TARGETS = [INT8, INT4, AUTO]
