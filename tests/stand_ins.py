"""Targets that drive the GPU sessions on the CPU, so that their binding and cache handling are tested."""

import ctypes
import json
from dataclasses import replace
from enum import IntEnum
from types import SimpleNamespace

import numpy as np
from exportgate.exporters._qdq import QDQ
from exportgate.exporters._tensorrt_profile import profile, profiles_of
from exportgate.exporters.onnx import ONNX
from exportgate.exporters.onnx_fp16 import FP16
from exportgate.exporters.tensorrt import TARGETS

from exportgate.graphs.onnx_reader import read_graph
from exportgate.runtimes import cuda
from exportgate.runtimes.onnxruntime import OnnxRuntime, open_session
from exportgate.runtimes.onnxruntime_cuda import BoundSession
from exportgate.runtimes.tensorrt import EngineSession

TRT = SimpleNamespace(TensorIOMode=SimpleNamespace(INPUT="input"), nptype=lambda dtype: dtype)
Status = IntEnum("Status", {"CUDA_SUCCESS": 0, "CUDA_ERROR_OUT_OF_MEMORY": 2, "CUDA_ERROR_NO_DEVICE": 100})
OK = Status.CUDA_SUCCESS


class Driver:
    """cuda.bindings.driver, with host memory. New memory is filled with NaN, as a GPU's is with rubbish."""

    def __init__(self, memory=1 << 32):
        self.blocks, self.memory, self.downloaded = {}, memory, 0

    def __getattr__(self, name):
        given = {"cuInit": (), "cuDeviceGetName": (b"A stand-in\0\xff",), "cuDriverGetVersion": (12080,)}
        return lambda *arguments: (OK, *given.get(name, (1,)))

    def cuMemAlloc(self, size):
        assert size > 0
        if size + sum(map(len, self.blocks.values())) > self.memory:
            return Status.CUDA_ERROR_OUT_OF_MEMORY, None
        block = np.full(size, 0xFF, np.uint8)
        self.blocks[block.ctypes.data] = block
        return OK, block.ctypes.data

    def cuMemFree(self, device):
        del self.blocks[device]
        return (OK,)

    def cuMemcpyHtoD(self, device, host, size):
        assert size <= len(self.blocks[device])
        ctypes.memmove(device, host, size)
        return (OK,)

    def cuMemcpyDtoH(self, host, device, size):
        # ONNX Runtime allocates its own.
        assert not self.blocks or any(0 <= device - start <= len(block) - size for start, block in self.blocks.items())
        self.downloaded += size
        ctypes.memmove(host, device, size)
        return (OK,)


class Engine:
    """An engine and its context. It enforces the profile, and that no output is written over an input."""

    def __init__(self, file, loading, device):
        self.graph, self.session = OnnxRuntime().inspect(file, loading), OnnxRuntime().load(file, loading)
        self.ports, self.device = {**self.graph.inputs, **self.graph.outputs}, device
        self.num_io_tensors = len(self.ports)
        stored = file.with_suffix(".profile")
        self.ranges = json.loads(stored.read_text()) if stored.exists() else profile(self.graph.inputs, loading.options)
        self.shapes, self.addresses, self.output_shapes = {}, {}, {}

    def create_execution_context(self):
        return self

    def get_tensor_name(self, index):
        return list(self.ports)[index]

    def get_tensor_mode(self, name):
        return "input" if name in self.graph.inputs else "output"

    def get_tensor_dtype(self, name):
        return self.ports[name].dtype

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        least, _, largest = self.ranges.get(name, [self.ports[name].shape] * 3)
        return all(low <= size <= high for low, size, high in zip(least, shape, largest, strict=True))

    def get_tensor_shape(self, name):
        """An output's shape follows from the inputs' shapes alone, so it is that of a call on ones."""
        shapes = tuple(self.shapes.values())
        if shapes not in self.output_shapes:
            outputs = self.session.run(
                {key: np.ones(shape, self.ports[key].dtype) for key, shape in self.shapes.items()}
            )
            self.output_shapes[shapes] = {key: value.shape for key, value in outputs.items()}
        return self.output_shapes[shapes][name]

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return bool(address)

    def read(self, address, array):
        """What an engine reads on the device is no copy to the host, so the stand-in driver must not count it."""
        if hasattr(cuda._driver, "stand_in"):
            ctypes.memmove(array.ctypes.data, address, array.nbytes)
        else:
            self.device.download(address, array)

    def execute_async_v3(self, stream):
        inputs = {name: np.empty(self.shapes[name], self.ports[name].dtype) for name in self.graph.inputs}
        for name, value in inputs.items():
            self.read(self.addresses[name], value)
        for name, value in self.session.run(inputs).items():
            assert value.shape == self.get_tensor_shape(name), f"the shape of {name} depends on the inputs' values"
            self.device.upload(self.addresses[name], np.ascontiguousarray(value))
        return len(set(self.addresses.values())) == len(self.ports)


def installed_driver():
    """Put a stand-in in the driver's place, unless one is there: the sessions of a model's graphs share it."""
    if not hasattr(cuda._driver, "stand_in"):
        driver = Driver()
        cuda._driver = lambda: driver
        cuda._driver.stand_in = True
    return cuda._driver()


class StandInTensorRt(OnnxRuntime):
    optimisation_is_optional = hides_overflow = False

    def inspect(self, file, loading):
        return replace(super().inspect(file, loading), shortest=loading.options["min_length"])

    def load(self, file, loading):
        # A folder of ONNX graphs gets a merged decoder for other libraries, and a folder of engines does not.
        if file.stem.endswith("_merged"):
            return super().load(file, loading)
        if not self.gpu:
            installed_driver()
        device = cuda.Device()
        return EngineSession(TRT, Engine(file, loading, device), device)


class StandInOnGpu(StandInTensorRt):
    """The same engine, with NVIDIA's own driver and its buffers in a real GPU's memory. benchmarks/gpu.py runs it."""

    gpu = True

    def device_obstacle(self):
        return cuda.driver_obstacle()


class WithFallback(OnnxRuntime):
    """Has other kernels by default, as TensorRT for RTX does. They scale the logits by `error`."""

    rounds_by_default = defaults_keep_precision = True

    def __init__(self, error):
        self.error = error

    def load(self, file, loading):
        session = super().load(file, loading)
        run, scale = session.run, np.float32(self.error if loading.defaults else 1)
        session.run = lambda feeds: (outputs := dict(run(feeds))) | {"logits": outputs["logits"] * scale}
        session.settings = lambda: {"kernels": "fallback" if loading.defaults else "specialised"}
        return session


class BoundOnCpu(OnnxRuntime):
    def load(self, file, loading):
        installed_driver()
        return BoundSession(open_session(file, loading, ["CPUExecutionProvider"]), "cpu", cuda.Device())


class FallsBack(BoundOnCpu):
    gpu = True


def same_graph(job):
    from exportgate.make.deriving import edited

    with edited(job):
        pass
    graphs = {role: read_graph(file) for role, file in job.parent_graphs(".onnx").items()}
    for role, shapes in profiles_of(graphs, job.source, job.options).items():
        (job.folder / graphs[role].files[0].name).with_suffix(".profile").write_text(json.dumps(shapes))


def pytest_exportgate_targets():
    stand_in = {"export": same_graph, "runtime": StandInTensorRt(), "environment": None}
    return [
        *(replace(target, name=target.name.replace("tensorrt", "stand-in"), **stand_in) for target in TARGETS[:2]),
        replace(TARGETS[1], name="stand-in-on-gpu", **(stand_in | {"runtime": StandInOnGpu()})),
        replace(FP16, name="bound", runtime=BoundOnCpu()),
        replace(ONNX, name="falls-back", runtime=FallsBack()),
        replace(ONNX, name="right-fallback", runtime=WithFallback(1)),
        replace(ONNX, name="wrong-fallback", runtime=WithFallback(1.01)),
        QDQ,
    ]
