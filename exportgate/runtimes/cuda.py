"""Asks NVIDIA's driver about the GPU. A runtime that imports cleanly does not prove that there is one."""

import ctypes
import os
import sys
from collections import defaultdict

from exportgate.core.arrays import Array

# From cuda.h: two device attributes, and an error.
_MAJOR, _MINOR, _OUT_OF_MEMORY = 75, 76, 2


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def driver_obstacle() -> str | None:
    try:
        driver = _driver()
    except OSError:
        return "there is no usable GPU: NVIDIA's driver is not installed. Run this on a machine with an NVIDIA GPU."
    count = ctypes.c_int()
    if (code := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        return f"there is no usable GPU: the driver sees none (code {code}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    return None


def visible_devices() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in named.split(",") if name.strip()]
    count = ctypes.c_int()
    if not driver_obstacle():
        _driver().cuDeviceGetCount(ctypes.byref(count))
    return list(map(str, range(count.value)))


def device_name() -> str | None:
    """The name of the first GPU that CUDA_VISIBLE_DEVICES leaves visible, which is the one that is used."""
    if driver_obstacle():
        return None
    driver, device, name = _driver(), ctypes.c_int(), ctypes.create_string_buffer(256)
    driver.cuDeviceGet(ctypes.byref(device), 0)
    driver.cuDeviceGetName(name, len(name), device)
    return name.value.decode()


def compute_capability() -> str | None:
    """Of that GPU, such as "SM86"."""
    if driver_obstacle():
        return None
    driver, device, major, minor = _driver(), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), 0)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
    return f"SM{major.value}{minor.value}"


class Device:
    """Memory and a stream on that GPU, through the driver's API, which needs no CUDA toolkit."""

    def __init__(self) -> None:
        self.name = device_name() or "cuda"
        self._driver = _driver()
        self._spare: dict[int, list[int]] = defaultdict(list)
        device, context, stream = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
        self._call("cuDeviceGet", ctypes.byref(device), 0)
        # The primary context is the one that TensorRT uses, through the runtime API.
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self._call("cuCtxSetCurrent", context)
        # Flags of 0: work on this stream waits for the copies, which go on the default stream.
        self._call("cuStreamCreate", ctypes.byref(stream), 0)
        self.stream = stream.value or 0

    def allocate(self, size: int) -> int:
        if spare := self._spare[_bucket(size)]:
            return spare.pop()
        address, wanted = ctypes.c_uint64(), ctypes.c_size_t(_bucket(size))
        if self._driver.cuMemAlloc_v2(ctypes.byref(address), wanted):
            for spare in self._spare.values():
                while spare:
                    self._call("cuMemFree_v2", ctypes.c_uint64(spare.pop()))
            self._call("cuMemAlloc_v2", ctypes.byref(address), wanted)
        return address.value

    def release(self, address: int, size: int) -> None:
        self._spare[_bucket(size)].append(address)

    def upload(self, address: int, array: Array) -> None:
        if array.nbytes:
            host = ctypes.c_void_p(array.ctypes.data)
            self._call("cuMemcpyHtoD_v2", ctypes.c_uint64(address), host, ctypes.c_size_t(array.nbytes))

    def download(self, address: int, array: Array) -> None:
        if array.nbytes:
            host = ctypes.c_void_p(array.ctypes.data)
            self._call("cuMemcpyDtoH_v2", host, ctypes.c_uint64(address), ctypes.c_size_t(array.nbytes))

    def synchronise(self) -> None:
        self._call("cuStreamSynchronize", ctypes.c_void_p(self.stream))

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._driver, function)(*arguments):
            reason = "the GPU is out of memory" if code == _OUT_OF_MEMORY else f"CUDA error {code}"
            raise RuntimeError(f"{function} failed: {reason}")


def _bucket(size: int) -> int:
    """A growing cache reuses its buffers, and an empty tensor still gets the address that TensorRT insists on."""
    return 1 << max(size - 1, 255).bit_length()
