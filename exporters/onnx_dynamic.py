"""`onnx-int8-dynamic`: ONNX Runtime's dynamic quantisation, with one activation scale for each call."""

from functools import partial
from pathlib import Path

from exportgate.core.precision import Precision, Rounding
from exportgate.make.target import Job, Option, Target

from .onnx import ONNX

# The CPU that will serve the artifact. Without VNNI, x86 adds products of unsigned and signed bytes in 16 bits, which
# saturate. Unsigned weights do not, so "auto" takes those of "avx2", which are right on any CPU.
CPU_OPTION = Option("auto", str, ("auto", "avx2", "arm64", "vnni"))


def serving_cpu(job: Job) -> str:
    """Return the kind of CPU to quantise for."""
    return "avx2" if job.options["cpu"] == "auto" else str(job.options["cpu"])


def export(job: Job) -> None:
    """Quantise each of the parent's graphs with `quantize_dynamic`, and any experts with our own rounding."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    from exportgate.make.deriving import run_quantiser
    from exportgate.make.rewrites.blockwise import quantise_stacks

    weight_type = QuantType.QUInt8 if serving_cpu(job) == "avx2" else QuantType.QInt8

    def quantise(source: Path, result: Path, layers: list[str]) -> None:
        quantize_dynamic(
            source,
            result,
            op_types_to_quantize=["MatMul", "Gather"],
            per_channel=True,
            weight_type=weight_type,
            use_external_data_format=True,
        )

    run_quantiser(job, quantise, prepare=partial(quantise_stacks, bits=8))


DYNAMIC = Precision("int8", Rounding("int8", None, "int8-tensor"))
TARGETS = [
    Target(
        name="onnx-int8-dynamic",
        export=export,
        runtime=ONNX.runtime,
        parent=ONNX,
        options={"cpu": CPU_OPTION},
        precision=DYNAMIC,
        requires=("onnxruntime|onnxruntime-gpu",),
        extra="onnx",
    )
]
