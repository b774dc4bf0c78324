"""`onnx-int8-dynamic`: ONNX Runtime's dynamic quantisation, with one activation scale for each call."""

from pathlib import Path

from exportgate.core.precision import Precision, Rounding
from exportgate.make.target import Job, Option, Target

from .onnx import ONNX

# The CPU that will serve the artifact. Without VNNI, x86 adds products of unsigned and signed bytes in 16 bits, which
# saturate. Unsigned weights do not, so "auto" takes those of "avx2", which are right on any CPU.
CPU_OPTION = Option("auto", str, ("auto", "avx2", "arm64", "vnni"))


def serving_cpu(job: Job) -> str:
    return "avx2" if job.options["cpu"] == "auto" else str(job.options["cpu"])


def export(job: Job) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    from exportgate.make.deriving import quantised
    from exportgate.make.rewrites.blockwise import quantise_stacks

    weights = QuantType.QUInt8 if serving_cpu(job) == "avx2" else QuantType.QInt8

    def quantise(source: Path, result: Path, layers: list[str]) -> None:
        kinds = ["MatMul", "Gather"]
        quantize_dynamic(source, result, kinds, per_channel=True, weight_type=weights, use_external_data_format=True)

    quantised(job, quantise, first=lambda model: quantise_stacks(model, 8))


DYNAMIC = Precision("int8", Rounding("int8", None, "int8-tensor"))
TARGETS = [
    Target(
        "onnx-int8-dynamic",
        export,
        ONNX.runtime,
        ONNX,
        options={"cpu": CPU_OPTION},
        precision=DYNAMIC,
        requires=("onnxruntime|onnxruntime-gpu",),
        extra="onnx",
    )
]
