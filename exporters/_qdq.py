"""The graph behind `tensorrt-int8`: symmetric Q/DQ pairs on each linear layer, calibrated on `calibration`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from exportgate.core.precision import Precision
from exportgate.make.target import Job, Target

from .onnx import ONNX


def export(job: Job) -> None:
    from onnxruntime import quantization

    from exportgate.make.deriving import calibrate, quantised
    from exportgate.make.quantising.inputs import calibration_inputs

    typical: dict[str, list[Any]] = {}
    with calibration_inputs(job.source, job.calibration) as inputs:
        facts = replace(inputs.source.facts, samples=replace(inputs.source.facts.samples, own=inputs.fitted))
        job = replace(job, source=replace(inputs.source, facts=facts))
        calibrate(job, lambda file, feeds, outputs: typical.setdefault(file, []).append(feeds))

    def quantise(source: Path, result: Path, layers: list[str]) -> None:
        feeds = iter(typical[source.name])

        class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
            def get_next(self) -> Any:
                return next(feeds, None)

        # TensorRT takes only zero points of 0, and no quantised bias.
        settings = {"ActivationSymmetric": True, "WeightSymmetric": True, "QuantizeBias": False}
        quantization.quantize_static(
            source,
            result,
            Reader(),
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=layers,
            per_channel=True,
            use_external_data_format=True,
            extra_options={**settings, "OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )

    quantised(job, quantise)


# Scales that come from calibration have no twin.
QDQ = Target(
    "onnx-qdq",
    export,
    ONNX.runtime,
    ONNX,
    precision=Precision("int8", None),
    requires=("onnxruntime|onnxruntime-gpu",),
    extra="tensorrt",
    calibrated=True,
)
