"""`onnx-cuda` and `onnx-cuda-fp16`: the very files of `onnx` and `onnx-fp16`, run on a GPU."""

from dataclasses import replace

from exportgate.runtimes.onnxruntime_cuda import OnnxRuntimeCuda

from .onnx import ONNX
from .onnx_fp16 import FP16

TARGETS = [
    replace(ONNX, name="onnx-cuda", runtime=OnnxRuntimeCuda()),
    replace(FP16, name="onnx-cuda-fp16", runtime=OnnxRuntimeCuda()),
]
