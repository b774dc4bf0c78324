"""ONNX Runtime's CUDA provider. Unverified: it has not been run on a GPU."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.runtimes import cuda
from exportgate.runtimes.base import Loading, Session
from exportgate.runtimes.on_device import DeviceSession, OnDevice
from exportgate.runtimes.onnxruntime import OnnxRuntime, open_session

# The major version of CUDA that the onnxruntime-gpu 1.32 on PyPI is built for.
CUDA_OF_PYPI_BUILD = 13
_PROVIDER = "CUDAExecutionProvider"
_MATRIX_PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "MatMulNBits")
_DTYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64"}


class OnnxRuntimeCuda(OnnxRuntime):
    """Runs .onnx files on an NVIDIA GPU."""

    modules = ()
    hides_overflow = False
    rounding_is_optional = False
    gpu = True

    def device_obstacle(self) -> str | None:
        import onnxruntime

        obstacle = cuda.driver_obstacle()
        if obstacle:
            return obstacle
        onnxruntime.preload_dlls()
        if _PROVIDER not in onnxruntime.get_available_providers():
            too_old = cuda.version_obstacle("the onnxruntime-gpu on PyPI", CUDA_OF_PYPI_BUILD)
            return too_old or "this ONNX Runtime has no CUDA provider. Run: exportgate setup gpu"
        major = str(getattr(onnxruntime, "cuda_version", "")).partition(".")[0]
        return cuda.version_obstacle("onnxruntime-gpu", int(major) if major.isdecimal() else None)

    def load(self, file: Path, loading: Loading) -> Session:
        import onnxruntime

        # Finds the CUDA and cuDNN that pip installed.
        onnxruntime.preload_dlls()
        # By default, fp32 products are done in TF32, which has the mantissa of fp16.
        session = open_session(file, loading, [(_PROVIDER, {"use_tf32": "0"})])
        if _PROVIDER not in session.get_providers():
            raise GateError("it fell back to the CPU, most often for want of CUDA or cuDNN. Run: exportgate setup gpu")
        return BoundSession(session, "cuda", cuda.Device())


class BoundSession(DeviceSession):
    """An InferenceSession that is run with I/O binding, so that the cache never leaves the device."""

    def __init__(self, session: Any, device_type: str, device: cuda.Device) -> None:
        self._session = session
        # ONNX Runtime's name for where the outputs go, such as "cuda".
        self._device_type = device_type
        self.device = device
        self._outputs = [output.name for output in session.get_outputs()]

    def run(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        # A binding that is used again writes into the outputs of its last call.
        binding = self._session.io_binding()
        for name, value in feeds.items():
            if isinstance(value, np.ndarray):
                binding.bind_cpu_input(name, value)
            else:
                binding.bind_ortvalue_input(name, value)
        for name in self._outputs:
            binding.bind_output(name, self._device_type)
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        # Otherwise each step's outputs would keep the last step's alive, and so the whole history.
        binding.clear_binding_inputs()
        # get_outputs() gives references into a list that the binding owns, so the binding must outlive them.
        values = binding.get_outputs()
        for value in values:
            value.binding = binding
        return dict(zip(self._outputs, values, strict=True))

    def to_host(self, value: Any) -> Array:
        return np.asarray(value if isinstance(value, np.ndarray) else value.numpy())

    def located(self, value: Any) -> OnDevice:
        return OnDevice(value.data_ptr(), tuple(value.shape()), np.dtype(_DTYPES[value.data_type()]))

    def settings(self) -> Mapping[str, str]:
        providers = self._providers_of_products()
        uses_tf32 = self._session.get_provider_options().get(_PROVIDER, {}).get("use_tf32") == "1"
        return {
            "device": self.device.name if providers == {_PROVIDER} else "cpu",
            "provider": ", ".join(sorted(providers)),
            "arithmetic": "tf32" if uses_tf32 else "fp32",
        }

    def _providers_of_products(self) -> set[str]:
        """Return the providers that run a matrix product. Shape arithmetic is on the CPU even with no fall back."""
        providers = set()
        for subgraph in self._session.get_provider_graph_assignment_info():
            if any(node.op_type in _MATRIX_PRODUCTS for node in subgraph.get_nodes()):
                providers.add(subgraph.ep_name)
        return providers
