"""A tensor as the bytes that a file holds, and how those bytes become numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array


@dataclass(frozen=True)
class ElementType:
    """How the values of one type lie in memory."""

    # The numpy type that holds one value, or the byte that holds several.
    container: str
    bits: int


# Stands for any quantised type that cannot be decoded, such as fp8.
UNDECODABLE = "q"
# The names are OpenVINO's, and for floats also safetensors' in lower case.
ELEMENT_TYPES = {
    "f64": ElementType("f8", 64),
    "f32": ElementType("f4", 32),
    "f16": ElementType("f2", 16),
    "bf16": ElementType("u2", 16),
    "i8": ElementType("i1", 8),
    "u8": ElementType("u1", 8),
    "i4": ElementType("u1", 4),
    "u4": ElementType("u1", 4),
    "i2": ElementType("u1", 2),
    "u2": ElementType("u1", 2),
    UNDECODABLE: ElementType("u1", 8),
}
FLOAT_TYPES = ("f64", "f32", "f16", "bf16")
# Where some bytes start in memory, and how many they are. Tied weights have the same.
MemoryRange = tuple[int, int]


@dataclass(frozen=True, eq=False)
class RawTensor:
    """A view of one tensor's bytes, which usually lie in a mapped file."""

    name: str
    # A key of `ELEMENT_TYPES`.
    dtype: str
    shape: tuple[int, ...]
    # An array of that shape, or flat bytes if several values share a byte.
    data: Array

    @classmethod
    def from_bytes(cls, name: str, dtype: str, shape: Sequence[int], content: Array, offset: int = 0) -> "RawTensor":
        """Return the tensor that starts at `offset` in `content`, without copying it."""
        element = ELEMENT_TYPES[dtype]
        count = math.prod(shape)
        if element.bits < 8:
            byte_count = (count * element.bits + 7) // 8
            data = np.frombuffer(content, element.container, byte_count, offset)
        else:
            data = np.frombuffer(content, element.container, count, offset).reshape(shape)
        return cls(name, dtype, tuple(shape), data)

    @property
    def size(self) -> int:
        """The number of its values."""
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        """The bits that each value is stored in."""
        return ELEMENT_TYPES[self.dtype].bits

    @property
    def is_float(self) -> bool:
        """Whether it holds floats of 16 bits or more."""
        return self.dtype in FLOAT_TYPES

    @property
    def is_packed(self) -> bool:
        """Whether several of its values share a byte."""
        return self.bits < 8

    @property
    def memory_range(self) -> MemoryRange:
        """The place of its bytes, which is the same for every view of them."""
        return self.data.ctypes.data, self.data.nbytes

    def decoded(self) -> Array:
        """Return all of its values in fp32. This is for scales and zero points, which are small."""
        return decode(self.data, self.dtype).ravel()[: self.size].reshape(self.shape)


def map_file(file: Path) -> Array:
    """Return a file's bytes as a read-only array, which reads from the disk only what is used."""
    return np.asarray(np.memmap(file, np.uint8, "r"))


def decode(data: Array, dtype: str) -> Array:
    """Return the values as a new array of fp32. Packed values lie along the last axis, the first in the lowest bits."""
    if dtype == "bf16":
        # A bf16 is the upper half of an fp32.
        return np.asarray(np.left_shift(data, 16, dtype=np.uint32)).view(np.float32)
    bits = ELEMENT_TYPES[dtype].bits
    if bits >= 8:
        return data.astype(np.float32)
    integers = _one_value_per_byte(data, bits)
    if dtype.startswith("i"):
        sign_bit = 2 ** (bits - 1)
        integers = (integers ^ sign_bit) - sign_bit
    return integers.astype(np.float32)


def _one_value_per_byte(packed: Array, bits: int) -> Array:
    """Return unsigned values of 4 or 2 bits as int8. Each byte is widened, and its fields are shifted apart."""
    if bits == 4:
        wide: Array = packed.astype(np.uint16, order="C")
        wide = (wide | (wide << 4)) & 0x0F0F
    else:
        wide = packed.astype(np.uint32, order="C")
        wide = (wide | (wide << 12)) & 0x000F000F
        wide = (wide | (wide << 6)) & 0x03030303
    return np.asarray(wide.view(np.int8))
