"""TensorRT, or TensorRT for RTX. Unverified: engines have been built, but never run on a GPU."""

import json
import math
import shutil
import weakref
from collections.abc import Mapping
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.core import libraries
from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.core.files import write_json
from exportgate.graphs.signature import Graph, Port
from exportgate.runtimes import cuda
from exportgate.runtimes.base import Loading, Runtime, Session
from exportgate.runtimes.on_device import DeviceSession, OnDevice
from exportgate.runtimes.tensorrt_rtx import Kernels, is_for_rtx

DISTRIBUTIONS = (
    "tensorrt|tensorrt-cu13|tensorrt-cu12|tensorrt-rtx|tensorrt-rtx-cu13-bindings|tensorrt-rtx-cu12-bindings"
)
_INSTALL = "Run `exportgate setup gpu`, which installs the TensorRT that suits this GPU."
# An engine cannot be opened without a GPU, so its signature is kept beside it.
_SIGNATURE = ".signature.json"
_FORMAT = 1
# The distributions that hold the bindings, each with the CUDA that it is built for.
# The first that is installed is the one that is imported.
_CUDA_OF_BINDINGS = {
    "tensorrt-cu13-bindings": 13,
    "tensorrt-cu12-bindings": 12,
    "tensorrt-rtx-cu13-bindings": 13,
    "tensorrt-rtx-cu12-bindings": 12,
}


def import_tensorrt() -> Any:
    """Return the module of whichever TensorRT is installed."""
    for name in ("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings"):
        try:
            return import_module(name)
        except ModuleNotFoundError:
            continue
    raise GateError(f"TensorRT's Python API is not installed. {_INSTALL}")


def _installed_bindings() -> str:
    """Return the distribution whose bindings would be imported, or "" if none is installed."""
    return next(filter(libraries.version, _CUDA_OF_BINDINGS), "")


def write_signature(engine: Path, graph: Graph, shortest: int) -> None:
    """Write an engine's ports beside it, with the length of the shortest input that it takes."""
    signature = {
        "format": _FORMAT,
        "shortest": shortest,
        "inputs": {name: asdict(port) for name, port in graph.inputs.items()},
        "outputs": {name: asdict(port) for name, port in graph.outputs.items()},
    }
    write_json(engine.with_suffix(_SIGNATURE), signature)


def _read_ports(stored: Mapping[str, Any]) -> dict[str, Port]:
    return {name: Port(port["dtype"], tuple(port["shape"])) for name, port in stored.items()}


class TensorRt(Runtime):
    """Runs TensorRT engines."""

    suffix = ".engine"
    requires = (DISTRIBUTIONS,)
    gpu = True
    defaults_keep_precision = True
    defaults_cure = "Serve it with dynamic_shapes_kernel_specialization_strategy set to EAGER."

    def __init__(self) -> None:
        # Standard TensorRT has one set of kernels, which it chose when it built the engine.
        self.rounds_by_default = "rtx" in _installed_bindings()

    def obstacle(self) -> str | None:
        if libraries.version(DISTRIBUTIONS) or shutil.which("trtexec"):
            return None
        return f"TensorRT is not installed, and there is no trtexec. {_INSTALL}"

    def device_obstacle(self) -> str | None:
        obstacle = cuda.driver_obstacle()
        if obstacle:
            return obstacle
        if not libraries.version(DISTRIBUTIONS):
            return f"trtexec can only build engines, and not run them. {_INSTALL}"
        # Only TensorRT for RTX has this list, and data-centre GPUs such as the H100 are not on it.
        supported = getattr(import_tensorrt(), "ComputeCapability", None)
        capability = str(cuda.compute_capability())
        if supported and not hasattr(supported, capability):
            return f"TensorRT for RTX does not support this GPU ({capability}). {_INSTALL}"
        bindings = _installed_bindings()
        return cuda.version_obstacle(bindings, _CUDA_OF_BINDINGS.get(bindings))

    def inspect(self, file: Path, loading: Loading) -> Graph:
        signature = json.loads(file.with_suffix(_SIGNATURE).read_bytes())
        inputs = _read_ports(signature["inputs"])
        outputs = _read_ports(signature["outputs"])
        return Graph(inputs, outputs, (file,), shortest=signature["shortest"])

    def load(self, file: Path, loading: Loading) -> Session:
        trt = import_tensorrt()
        device = cuda.Device()
        logger = trt.Logger(trt.Logger.WARNING)
        runtime = trt.Runtime(logger)
        engine = runtime.deserialize_cuda_engine(file.read_bytes())
        if engine is None:
            raise GateError(
                "TensorRT rejects the engine. It runs only on the release and the GPUs that it was built for."
            )
        kernels = Kernels(trt, engine, file, loading) if is_for_rtx(trt) else None
        return EngineSession(trt, engine, device, kernels, owners=(logger, runtime))


class EngineSession(DeviceSession):
    """An engine with its execution context.

    Every call gets fresh outputs, so a cache that is fed back is never also the buffer being written.
    """

    def __init__(
        self, trt: Any, engine: Any, device: cuda.Device, kernels: Kernels | None = None, owners: tuple[Any, ...] = ()
    ) -> None:
        self.device = device
        # These three are held so that they live as long as the context does.
        self._engine = engine
        self._owners = owners
        self._kernels = kernels
        if kernels is None:
            self._context = engine.create_execution_context()
        else:
            self._context = engine.create_execution_context(kernels.config)
        if self._context is None:
            raise GateError("TensorRT made no context; see the log. If memory ran out, lower max_length or max_batch.")
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self._inputs]
        self._dtypes = {name: np.dtype(trt.nptype(engine.get_tensor_dtype(name))) for name in names}

    def run(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        inputs = {name: self._upload(name, feeds[name]) for name in self._inputs}
        for name, value in inputs.items():
            if not self._context.set_input_shape(name, value.shape):
                raise RuntimeError(f"{name} of shape {value.shape} is outside the engine's profile")
        outputs = {name: self._allocate(name, tuple(self._context.get_tensor_shape(name))) for name in self._outputs}
        for name, value in (inputs | outputs).items():
            if not self._context.set_tensor_address(name, value.address):
                raise RuntimeError(f"TensorRT refuses the address of {name}")
        if not self._context.execute_async_v3(self.device.stream):
            raise RuntimeError("TensorRT could not run the engine; its reason is in the log")
        self.device.synchronise()
        if self._kernels:
            self._kernels.keep(tuple(value.shape for value in inputs.values()))
        return outputs

    def to_host(self, value: Any) -> Array:
        if isinstance(value, np.ndarray):
            return value
        array = np.empty(value.shape, value.dtype)
        self.device.download(value.address, array)
        return array

    def located(self, value: OnDevice) -> OnDevice:
        return value

    def settings(self) -> Mapping[str, str]:
        if self._kernels:
            return {"device": self.device.name, "kernels": self._kernels.kind}
        return {"device": self.device.name}

    def _allocate(self, name: str, shape: tuple[int, ...]) -> OnDevice:
        if min(shape, default=0) < 0:
            raise RuntimeError(f"TensorRT cannot work out the shape of {name} from these inputs")
        size = math.prod(shape) * self._dtypes[name].itemsize
        value = OnDevice(self.device.allocate(size), shape, self._dtypes[name])
        # It goes back to the device's pool when nothing refers to it.
        weakref.finalize(value, self.device.release, value.address, size)
        return value

    def _upload(self, name: str, value: Any) -> OnDevice:
        if isinstance(value, OnDevice):
            return value
        array = np.ascontiguousarray(value, self._dtypes[name])
        uploaded = self._allocate(name, array.shape)
        self.device.upload(uploaded.address, array)
        return uploaded
