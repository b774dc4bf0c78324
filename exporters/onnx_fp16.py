"""`onnx-fp16`: mixed precision. Inputs and logits keep their types; the cache is fp16."""

from collections.abc import Mapping
from typing import Any

from exportgate.core.precision import Precision
from exportgate.make.target import Job, Target

from .onnx import ONNX

# fp16 ends at 65,504. The margin is for inputs that give values several times larger than the typical inputs do.
_LARGEST_SAFE = 65504 / 8


def export(job: Job) -> None:
    """Convert the parent's graphs to fp16, apart from the matrix products whose values are too large for it.

    Those are found by running the parent on typical inputs.
    """
    from exportgate.make.deriving import calibrate, edited
    from exportgate.make.rewrites.fp16 import to_fp16, values_around_products

    with edited(job) as models:
        # For each graph, the names of the inner values to watch.
        taps = {file: values_around_products(model) for file, model in models.items()}
        large: dict[str, set[str]] = {file: set() for file in models}

        def note_large_values(file: str, feeds: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
            for name in taps[file]:
                if name in outputs and abs(outputs[name]).max(initial=0) > _LARGEST_SAFE:
                    large[file].add(name)

        calibrate(job, note_large_values, taps)
        for file, model in models.items():
            print(f"{file}: {len(large[file])} values are too large for fp16")
            to_fp16(model, large[file])


FP16 = Target(
    name="onnx-fp16",
    export=export,
    runtime=ONNX.runtime,
    parent=ONNX,
    precision=Precision.claimed("fp16"),
    requires=("onnxruntime|onnxruntime-gpu",),
    extra="onnx",
    calibrated=True,
)
TARGETS = [FP16]
