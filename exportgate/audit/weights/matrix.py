"""A weight matrix in mapped memory, dequantised a block at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.precision import Activations

Index = slice | Array
ALL = slice(None)
# Shorter lines say too little to be told apart.
SHORTEST_LINE = 16
# For each type that can be read: what numpy holds it in, and its bits. "q" is any other quantised type.
TYPES = {"f64": ("f8", 64), "f32": ("f4", 32), "f16": ("f2", 16), "bf16": ("u2", 16), "i8": ("i1", 8), "u8": ("u1", 8)}
TYPES |= {"i4": ("u1", 4), "u4": ("u1", 4), "i2": ("u1", 2), "u2": ("u1", 2), "q": ("u1", 8)}
# A float's step as a share of its value. fp32's allows for a few operations of constant folding.
_RELATIVE_STEP = {"f64": 2.0**-20, "f32": 2.0**-20, "f16": 2.0**-10, "bf16": 2.0**-7}
# Converters flush fp16's subnormals, and an integer's scale may have been one.
_LEAST_STEP = {"f64": 1e-15, "f32": 1e-15, "bf16": 1e-15, "f16": 2.0**-14}
_LEAST_INTEGER_STEP = 1e-5


def mapped(file: Path) -> Array:
    return np.asarray(np.memmap(file, np.uint8, "r"))


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    kind: str
    shape: tuple[int, ...]
    # Of that shape, or flat bytes where several values share one.
    data: Array

    @classmethod
    def at(cls, name: str, kind: str, shape: Sequence[int], content: Array, offset: int = 0) -> "Tensor":
        dtype, bits = TYPES[kind]
        data = np.frombuffer(content, dtype, -(-math.prod(shape) * min(bits, 8) // 8), offset)
        return cls(name, kind, tuple(shape), data if bits < 8 else data.reshape(shape))

    @property
    def floating(self) -> bool:
        return self.kind in _RELATIVE_STEP

    @property
    def address(self) -> tuple[int, int]:
        """The same for every view of the same bytes."""
        return self.data.ctypes.data, self.data.nbytes

    def whole(self) -> Array:
        """For scales and zero points, which are small."""
        return decode(self.data, self.kind).ravel()[: math.prod(self.shape)].reshape(self.shape)


def decode(data: Array, kind: str) -> Array:
    """As fp32. Packed values lie along the last axis, the first in the lowest bits."""
    bits = TYPES[kind][1]
    if kind == "bf16":
        return np.asarray(np.left_shift(data, 16, dtype=np.uint32)).view(np.float32)
    if bits < 8:
        wide = data.astype(f"u{8 // bits}", order="C")
        for shift, mask in [(4, 0x0F0F)] if bits == 4 else [(12, 0x000F000F), (6, 0x03030303)]:
            wide = (wide | wide << shift) & mask
        data = wide.view(np.int8)
        if kind[0] == "i":
            data = (data ^ 2 ** (bits - 1)) - 2 ** (bits - 1)
    return data.astype(np.float32)


@dataclass(frozen=True, eq=False)
class Grid:
    """Scales or zero points: one for each `group` of values along each axis."""

    values: Array
    group: tuple[int, ...]

    @classmethod
    def over(cls, values: Array, shape: Sequence[int], axis: int = -1, block: int = 0) -> "Grid":
        """A vector runs along `axis`. Anything else broadcasts, or has one value for each `block` along `axis`."""
        if values.ndim == 1 or values.size == 1:
            values = values.reshape([-1 if n == axis % len(shape) else 1 for n in range(len(shape))])
        values = values.reshape((1,) * (len(shape) - values.ndim) + values.shape)
        group = [size // count for size, count in zip(shape, values.shape, strict=True)]
        group[axis] = block or group[axis]
        if any(count * each < size for count, each, size in zip(values.shape, group, shape, strict=True)):
            raise ValueError("too few scales")
        return cls(values, tuple(group))

    def layer(self, index: int) -> "Grid":
        return Grid(self.values[index // self.group[0]], self.group[1:])

    def flattened(self, shape: Sequence[int]) -> "Grid":
        return Grid(self.values.reshape(len(self.values), 1), (self.group[0], math.prod(shape[1:])))

    def spread(self, shape: tuple[int, int], rows: Index, columns: Index) -> Array:
        """Broadcasts against that block of the matrix."""
        part = self.values[_numbers(rows, shape[0]) // self.group[0]] if len(self.values) > 1 else self.values
        if part.shape[1] == 1:
            return part
        if columns is ALL:
            return part.repeat(self.group[1], 1)[:, : shape[1]]
        return part.take(_numbers(columns, shape[1]) // self.group[1], 1)


def _numbers(index: Index, size: int) -> Array:
    return np.arange(*index.indices(size)) if isinstance(index, slice) else index


@dataclass(frozen=True, eq=False)
class Matrix:
    name: str
    kind: str
    shape: tuple[int, int]
    data: Array
    scale: Grid | None = None
    zero: Grid | None = None
    # Its place in a stack of matrices, and the stack's height.
    layer: int | None = None
    layers: int = 1
    # Whether the graph looks rows up in it.
    lookup: bool = False

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def bits(self) -> int:
        return TYPES[self.kind][1]

    @property
    def precision(self) -> str:
        return f"int{self.bits}" if self.scale else {"f16": "fp16", "bf16": "bf16"}.get(self.kind, "fp32")

    def read(self, rows: Index = ALL, columns: Index = ALL) -> Array:
        values = self._codes(rows, columns)
        if self.scale:
            values *= self.scale.spread(self.shape, rows, columns)
        return values

    def read_with_steps(self, rows: Index = ALL, columns: Index = ALL) -> tuple[Array, Array]:
        """Values, and for each the distance to the next that its format could hold."""
        values = self._codes(rows, columns)
        if not self.scale:
            return values, np.abs(values) * _RELATIVE_STEP[self.kind] + _LEAST_STEP[self.kind]
        scales = self.scale.spread(self.shape, rows, columns)
        values *= scales
        steps = np.abs(scales) * self._fair_share + _LEAST_INTEGER_STEP
        if self._has_placeholders:
            steps = np.where((scales == 1) & (values == 0), _LEAST_INTEGER_STEP, steps)
        return values, np.broadcast_to(steps, values.shape)

    def lines(self, axis: int, index: Index = ALL, part: Index = ALL) -> Array:
        """Rows, or for axis 1 columns, each as a row."""
        return self.read(part, index).T if axis else self.read(index, part)

    def _codes(self, rows: Index, columns: Index) -> Array:
        if self.bits >= 8:
            codes = decode(self.data[:, : self.shape[1]][rows, columns], self.kind)
        else:
            wanted, each = _numbers(columns, self.shape[1]), 8 // self.bits
            first, last = int(wanted.min()) // each, int(wanted.max()) // each
            codes = decode(self.data[rows, first : last + 1], self.kind)
            wanted = wanted - first * each
            codes = codes[:, wanted[0] : wanted[-1] + 1] if isinstance(columns, slice) else codes[:, wanted]
        if self.zero:
            codes -= self.zero.spread(self.shape, rows, columns)
        return codes

    @cached_property
    def _has_placeholders(self) -> bool:
        """Quantisers give a group of zeros the scale 1, which must not excuse a row that was lost."""
        return bool(self.scale and (self.scale.values == 1).any())

    @cached_property
    def _fair_share(self) -> float:
        """Scales that leave most codes unused do not excuse their error. One spare bit is usual (`reduce_range`)."""
        assert self.scale
        height, width = self.scale.group
        if height * width > 2**16:
            peak = max(np.abs(self._codes(slice(n, n + 256), ALL)).max() for n in range(0, self.shape[0], 256))
        else:
            codes = np.abs(self._codes(slice(0, max(height, 16)), slice(0, max(width, 256))))
            peak = codes.max()
        return min(1.0, 4 * float(peak) / 2**self.bits) or 1.0


def matrices(
    tensor: Tensor, scale: Grid | None = None, zero: Grid | None = None, lookup: bool = False
) -> Iterator[Matrix]:
    """A stack gives one for each layer, and a convolution's kernel one with a row for each output."""
    shape, kind, data = tensor.shape, tensor.kind, tensor.data
    if len(shape) < 2 or max(shape) < SHORTEST_LINE or not min(shape):
        return
    if TYPES[kind][1] < 8:
        if data.size % math.prod(shape[:-1]) or (len(shape) > 2 and shape[-1] % 4):
            raise ValueError("its rows do not start at whole bytes")
        data = data.reshape(*shape[:-1], -1)
    if len(shape) > 2 and (shape[0] == 1 or (len(shape) == 3 and min(shape[1:]) >= SHORTEST_LINE)):
        for n in range(shape[0]):
            layer = Tensor(tensor.name, kind, shape[1:], data[n])
            for found in matrices(layer, scale and scale.layer(n), zero and zero.layer(n), lookup):
                yield replace(found, layer=n, layers=shape[0]) if shape[0] > 1 else found
        return
    if len(shape) > 2:
        scale, zero = scale and scale.flattened(shape), zero and zero.flattened(shape)
    flat = shape[0], math.prod(shape[1:])
    yield Matrix(tensor.name, kind, flat, data.reshape(shape[0], -1), scale, zero, lookup=lookup)


@dataclass(frozen=True)
class Contents:
    """What an artifact's graphs hold."""

    matrices: tuple[Matrix, ...]
    # Files and quantised tensors that could not be read, each with about how many values it has.
    unread: tuple[tuple[str, int], ...]
    # None where scales come from calibration.
    activations: Activations | None
    # Whether any of its floats have 16 bits.
    half: bool = False
