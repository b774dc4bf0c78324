"""The real driver, on a real GPU. It needs neither TensorRT nor transformers, and runs with --noconftest."""

import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from exportgate.runtimes import cuda
from exportgate.runtimes.tensorrt import EngineSession


def listed_gpus():
    """By nvidia-smi, so that a fault in the code under test cannot skip the test."""
    command = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    done = shutil.which(command[0]) and subprocess.run(command, capture_output=True, text=True)
    return [line.rsplit(", ", 1) for line in done.stdout.splitlines()] if done and not done.returncode else []


class CopyingEngine:
    """An engine and its context. It copies x to y on the GPU, on the stream that it is given."""

    num_io_tensors = 2

    def __init__(self):
        self.addresses = {}

    def create_execution_context(self):
        return self

    def get_tensor_name(self, index):
        return "xy"[index]

    def get_tensor_mode(self, name):
        return name

    def get_tensor_dtype(self, name):
        return np.float32

    def set_input_shape(self, name, shape):
        self.shape = shape
        return True

    def get_tensor_shape(self, name):
        return self.shape

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return type(address) is int and address > 0

    def execute_async_v3(self, stream):
        from cuda.bindings import driver

        size = 4 * int(np.prod(self.shape))
        return not size or not driver.cuMemcpyDtoDAsync(self.addresses["y"], self.addresses["x"], size, stream)[0]


def test_memory_copies_and_engine_buffers_on_a_gpu():
    if not (gpus := listed_gpus()):
        pytest.skip("there is no NVIDIA GPU")
    assert cuda.driver_obstacle() is None
    assert cuda.visible_devices()
    device = cuda.Device()
    # A slice of a GPU has its size after the name.
    named = [f"SM{capability.replace('.', '')}" for name, capability in gpus if device.name.split(" MIG ")[0] == name]
    assert cuda.compute_capability() in named, (device.name, gpus)

    sent = np.random.default_rng(0).random((300, 1000), np.float32)
    address, back = device.allocate(sent.nbytes), np.zeros_like(sent)
    device.upload(address, sent)
    device.download(address, back)
    np.testing.assert_array_equal(back, sent)
    assert device.allocate(sent.nbytes) != address
    device.release(address, sent.nbytes)
    assert device.allocate(sent.nbytes + 4) == address
    device.release(address, sent.nbytes)
    with pytest.raises(RuntimeError, match="the GPU is out of memory"):
        device.allocate(1 << 42)

    trt = SimpleNamespace(TensorIOMode=SimpleNamespace(INPUT="x"), nptype=lambda dtype: dtype)
    session = EngineSession(trt, CopyingEngine(), device)
    assert session.settings() == {"device": device.name}
    first = session.run({"x": sent.T.astype(np.float64)})["y"]
    fed_back, other = session.run({"x": first})["y"], session.run({"x": -sent})["y"]
    assert len({first.address, fed_back.address, other.address}) == 3
    for value, expected in [(first, sent.T), (fed_back, sent.T), (other, -sent)]:
        np.testing.assert_array_equal(session.to_host(value), expected, strict=True)
    assert len({session.run({"x": sent})["y"].address for _ in range(20)}) <= 2
    assert session.to_host(session.run({"x": sent[:0]})["y"]).shape == (0, 1000)
