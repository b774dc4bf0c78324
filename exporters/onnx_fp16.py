"""`onnx-fp16`: mixed precision. Inputs and logits keep their types; the cache is fp16."""

from collections.abc import Mapping
from typing import Any

from exportgate.core.precision import Precision
from exportgate.make.target import Job, Target

from .onnx import ONNX

# fp16 ends at 65,504. Other input may go several times higher than the typical input does.
_LARGEST_SAFE = 65504 / 8


def export(job: Job) -> None:
    from exportgate.make.deriving import calibrate, edited
    from exportgate.make.rewrites.fp16 import products, to_fp16

    with edited(job) as models:
        taps = {name: products(model) for name, model in models.items()}
        large: dict[str, set[str]] = {name: set() for name in models}

        def watch(file: str, feeds: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
            seen = (name for name in taps[file] if name in outputs)
            large[file].update(name for name in seen if abs(outputs[name]).max(initial=0) > _LARGEST_SAFE)

        calibrate(job, watch, taps)
        for name, model in models.items():
            print(f"{name}: {len(large[name])} values are too large for fp16")
            to_fp16(model, large[name])


FP16 = Target(
    "onnx-fp16",
    export,
    ONNX.runtime,
    ONNX,
    precision=Precision.claimed("fp16"),
    requires=("onnxruntime|onnxruntime-gpu",),
    extra="onnx",
    calibrated=True,
)
TARGETS = [FP16]
