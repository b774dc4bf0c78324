"""Asks NVIDIA's driver about the GPU. A runtime that imports cleanly does not prove that there is one."""

import os
import subprocess
import sys
from collections import defaultdict
from typing import Any

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError

_NO_DRIVER = "there is no usable GPU: NVIDIA's driver is not installed. Run this on a machine with an NVIDIA GPU."
_COUNT_DEVICES = "from cuda.bindings import driver; driver.cuInit(0); print(driver.cuDeviceGetCount()[1])"
_LONGEST_DEVICE_NAME = 256
# In bytes. Even an empty tensor gets a buffer, since TensorRT insists on an address.
_SMALLEST_BUFFER = 256


def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _call(function: str, *arguments: object) -> Any:
    """Call one of the driver's functions, and return what it gives beside its status, if anything."""
    status, *results = getattr(_driver(), function)(*arguments)
    if status:
        reason = "the GPU is out of memory" if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else status.name
        raise RuntimeError(f"{function} failed: {reason}")
    return results[0] if results else None


def driver_obstacle() -> str | None:
    """Start the driver. Return a sentence that says why there is no usable GPU, or None if there is one."""
    try:
        (status,) = _driver().cuInit(0)
    except ImportError:
        if sys.platform == "darwin":
            # Installing the bindings would not help on macOS, which has no driver.
            return _NO_DRIVER
        return f"there is no usable GPU: cuda-bindings is missing. Run: {sys.executable} -m pip install cuda-bindings"
    except RuntimeError:
        return _NO_DRIVER
    if status or not _call("cuDeviceGetCount"):
        return (
            f"there is no usable GPU: the driver sees none ({status.name}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    return None


def pytorch_obstacle() -> str | None:
    """Return a sentence that says why PyTorch cannot use a GPU, or None if it can."""
    import torch

    if torch.cuda.is_available():
        return None
    return driver_obstacle() or f"PyTorch {torch.__version__} finds no GPU. Install a build for this driver's CUDA."


def driver_version() -> tuple[int, int]:
    """Return the major and the minor version of CUDA that the driver is for."""
    # CUDA 12.8 is 12080.
    version = _call("cuDriverGetVersion")
    return version // 1000, version % 1000 // 10


def device_memory() -> int | None:
    """Return the bytes of memory that the GPU has in all, or None if there is no GPU."""
    if driver_obstacle():
        return None
    return int(_call("cuDeviceTotalMem", _call("cuDeviceGet", 0)))


def version_obstacle(who: str, major: int | None) -> str | None:
    """Return a sentence that says that the driver is too old for a build for CUDA `major`, or None if it is not.

    A driver runs what was built for any CUDA of its own major version, or of an earlier one.
    """
    driver_major, driver_minor = driver_version()
    if major is None or driver_major >= major:
        return None
    return (
        f"{who} is built for CUDA {major}, and NVIDIA's driver here is for CUDA {driver_major}.{driver_minor}. "
        f"Upgrade the driver, or install a build for CUDA {driver_major}."
    )


def visible_devices() -> list[str]:
    """Return the GPUs that may be used, as CUDA_VISIBLE_DEVICES names them."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if named is not None:
        return [name.strip() for name in named.split(",") if name.strip()]
    # A driver reads that variable only as it starts, so another process does the counting.
    result = subprocess.run([sys.executable, "-c", _COUNT_DEVICES], capture_output=True, text=True, check=False)
    count = result.stdout.strip()
    if not count.isdecimal():
        return []
    return [str(index) for index in range(int(count))]


def device_name() -> str | None:
    """Return the name of the GPU that is used, which is the first that CUDA_VISIBLE_DEVICES leaves visible."""
    if driver_obstacle():
        return None
    device = _call("cuDeviceGet", 0)
    buffer = bytes(_call("cuDeviceGetName", _LONGEST_DEVICE_NAME, device))
    # The whole buffer comes back, with whatever lies after the name.
    return buffer.partition(b"\0")[0].decode()


def compute_capability() -> str | None:
    """Return the compute capability of the GPU that is used, such as "SM86"."""
    if driver_obstacle():
        return None
    attributes = _driver().CUdevice_attribute
    device = _call("cuDeviceGet", 0)
    major = _call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = _call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    return f"SM{major}{minor}"


class Device:
    """Memory and a stream on the GPU that is used, through the driver's API, which needs no CUDA toolkit."""

    def __init__(self) -> None:
        # Under --baseline-python, nothing has yet checked for a GPU in this interpreter.
        obstacle = driver_obstacle()
        if obstacle:
            raise GateError(obstacle)
        self.name = device_name() or "cuda"
        # The addresses of the buffers that have been released, by their size.
        self._spare: dict[int, list[int]] = defaultdict(list)
        # The primary context is the one that TensorRT uses, through the runtime API.
        device = _call("cuDeviceGet", 0)
        context = _call("cuDevicePrimaryCtxRetain", device)
        _call("cuCtxSetCurrent", context)
        # Flags of 0: work on this stream waits for the copies, which go on the default stream.
        self.stream = int(_call("cuStreamCreate", 0))

    def allocate(self, size: int) -> int:
        """Return the address of a buffer of at least `size` bytes. One that was released is used again."""
        buffer_size = _buffer_size(size)
        if self._spare[buffer_size]:
            return self._spare[buffer_size].pop()
        try:
            return int(_call("cuMemAlloc", buffer_size))
        except RuntimeError:
            self._free_spare_buffers()
        return int(_call("cuMemAlloc", buffer_size))

    def _free_spare_buffers(self) -> None:
        # A finaliser may release a buffer meanwhile, so the lists are taken first.
        for addresses in list(self._spare.values()):
            while addresses:
                _call("cuMemFree", addresses.pop())

    def release(self, address: int, size: int) -> None:
        """Take back a buffer, for `allocate` to use again."""
        self._spare[_buffer_size(size)].append(address)

    def upload(self, address: int, array: Array) -> None:
        """Copy a contiguous array to the GPU."""
        if array.nbytes:
            _call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)

    def download(self, address: int, array: Array) -> None:
        """Fill a contiguous array from the GPU."""
        if array.nbytes:
            _call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)

    def synchronise(self) -> None:
        """Wait for the work on the stream to end."""
        _call("cuStreamSynchronize", self.stream)


def _buffer_size(size: int) -> int:
    """Return a size rounded up to a power of two, so that a growing cache reuses its buffers."""
    return 1 << (max(size, _SMALLEST_BUFFER) - 1).bit_length()
