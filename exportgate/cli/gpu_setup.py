"""`exportgate setup gpu`: looks at the GPU, and chooses the builds of TensorRT and ONNX Runtime that suit it."""

import sys

from exportgate.core import libraries
from exportgate.core.errors import GateError
from exportgate.runtimes import cuda
from exportgate.runtimes.onnxruntime_cuda import CUDA_OF_PYPI_BUILD

# The GPUs that TensorRT for RTX 1.7 supports. Data-centre GPUs such as the H100 (SM90) need standard TensorRT.
_RTX_CAPABILITIES = ("SM75", "SM80", "SM86", "SM89", "SM120", "SM121")
# The newest major version of CUDA that TensorRT has builds for, and the oldest.
_NEWEST_CUDA = 13
_OLDEST_CUDA = 12


def gpu_commands() -> list[list[str]]:
    """Return the commands that install what this machine's GPU needs. It raises a GateError if there is no GPU."""
    if obstacle := cuda.driver_obstacle():
        raise GateError(obstacle)
    major, _ = cuda.driver_version()
    if major < _OLDEST_CUDA:
        raise GateError(f"NVIDIA's driver here is for CUDA {major}, and TensorRT needs {_OLDEST_CUDA}. Upgrade it.")

    pip = [sys.executable, "-m", "pip"]
    tensorrt = tensorrt_for(str(cuda.compute_capability()), min(major, _NEWEST_CUDA))
    if major < CUDA_OF_PYPI_BUILD:
        print(
            f"Leaving out onnxruntime-gpu: PyPI's build needs a driver for CUDA {CUDA_OF_PYPI_BUILD}. "
            f"The target onnx-cuda cannot run until you upgrade the driver, or install a build for CUDA {major}."
        )
        return [[*pip, "install", *tensorrt]]

    onnxruntime = "onnxruntime-gpu[cuda,cudnn]"
    if release := libraries.version("onnxruntime|onnxruntime-gpu"):
        onnxruntime += f"=={release}"
    install = [*pip, "install", onnxruntime, *tensorrt]
    # Nothing is removed until pip has found what will replace it.
    try_first = [*install, "--dry-run"]
    # The two builds write the same files, so removing one after the fact would break the other.
    uninstall = [*pip, "uninstall", "--yes", "onnxruntime", "onnxruntime-gpu"]
    return [try_first, uninstall, install]


def tensorrt_for(capability: str, cuda_major: int) -> list[str]:
    """Return the distributions of TensorRT for a GPU and its driver. Standard TensorRT is used wherever it is there."""
    if capability in _RTX_CAPABILITIES and cuda_major == _NEWEST_CUDA:
        return [f"tensorrt-rtx-cu{cuda_major}-{part}>=1.7,<2" for part in ("bindings", "libs")]
    return [f"tensorrt-cu{cuda_major}>=10.13,<12"]
