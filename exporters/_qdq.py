"""The graph behind `tensorrt-int8`: symmetric Q/DQ pairs on each linear layer, calibrated on `calibration`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from exportgate.core.precision import Precision
from exportgate.make.target import Job, Target

from .onnx import ONNX


def export(job: Job) -> None:
    """Quantise each of the parent's graphs statically, with the ranges that its typical inputs give."""
    from onnxruntime import quantization

    from exportgate.make.deriving import run_quantiser

    typical_feeds = _record_typical_feeds(job)

    def quantise(source: Path, result: Path, layers: list[str]) -> None:
        feeds = iter(typical_feeds[source.name])

        class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
            def get_next(self) -> Any:
                return next(feeds, None)

        quantization.quantize_static(
            source,
            result,
            Reader(),
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=layers,
            per_channel=True,
            use_external_data_format=True,
            extra_options={
                # TensorRT takes only zero points of 0, and no quantised bias.
                "ActivationSymmetric": True,
                "WeightSymmetric": True,
                "QuantizeBias": False,
                "OpTypesToExcludeOutputQuantization": ["MatMul"],
            },
        )

    run_quantiser(job, quantise)


def _record_typical_feeds(job: Job) -> dict[str, list[Mapping[str, Any]]]:
    """Return, by file name, the inputs of every call to each graph while it runs on the calibration inputs."""
    from exportgate.make.deriving import calibrate
    from exportgate.make.quantising.calibration_inputs import calibration_inputs

    recorded: dict[str, list[Mapping[str, Any]]] = {}

    def record(file: str, feeds: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        recorded.setdefault(file, []).append(feeds)

    with calibration_inputs(job.source, job.calibration) as inputs:
        # `calibrate` runs the model's own samples, so the calibration inputs take their place.
        samples = replace(inputs.source.facts.samples, own=inputs.fitted)
        facts = replace(inputs.source.facts, samples=samples)
        source = replace(inputs.source, facts=facts)
        calibrate(replace(job, source=source), record)
    return recorded


# It is only the parent of `tensorrt-int8`. Its precision has no twin, since none can copy calibrated scales.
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
