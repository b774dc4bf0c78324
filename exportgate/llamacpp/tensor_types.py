"""ggml's types of tensor, such as F16 and Q4_K. Each stores a row as *blocks* of a fixed number of values."""

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.llamacpp.library import library

# The numpy type of each type that stores its values one by one. numpy has no bf16.
_PLAIN_TYPES = {"F32": "f4", "F16": "f2", "F64": "f8", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}
_FLOAT_PRECISIONS = {"F64": "fp32", "F32": "fp32", "F16": "fp16", "BF16": "bf16"}


@dataclass(frozen=True)
class TensorType:
    """One of ggml's types."""

    # Its number in a file, and its name in capitals.
    number: int
    name: str
    block_values: int
    block_bytes: int

    @classmethod
    def numbered(cls, number: int) -> "TensorType":
        """Return the type that has this number in a file."""
        ggml = library()
        name = ggml.ggml_type_name(number).decode().upper()
        return cls(number, name, ggml.ggml_blck_size(number), ggml.ggml_type_size(number))

    @property
    def bits(self) -> int:
        """The bits of each value's own code. The scales take less than one more, but in two types."""
        bits_with_scales = 8 * self.block_bytes // self.block_values
        return bits_with_scales - 1 if self.name in ("Q4_1", "Q5_1") else bits_with_scales

    @property
    def is_float(self) -> bool:
        """Whether it holds floats of 16 bits or more."""
        return self.name in _FLOAT_PRECISIONS

    @property
    def holds_weights(self) -> bool:
        """Whether it is for weights, and not for indices."""
        return self.is_float or self.name not in _PLAIN_TYPES

    @property
    def precision(self) -> str:
        """The precision whose budgets it is held to. That is int4 for any type of under 8 bits."""
        if self.is_float:
            return _FLOAT_PRECISIONS[self.name]
        return "int8" if self.bits >= 8 else "int4"

    def row_bytes(self, width: int) -> int:
        """Return the size of a row of so many values."""
        return width // self.block_values * self.block_bytes

    def dequantise(self, blocks: Array) -> Array:
        """Return the values, in fp32, of rows that are given as bytes."""
        blocks = np.ascontiguousarray(blocks)
        if self.name in _PLAIN_TYPES:
            return blocks.view(_PLAIN_TYPES[self.name]).astype(np.float32)
        width = blocks.shape[-1] // self.block_bytes * self.block_values
        values = np.empty((*blocks.shape[:-1], width), np.float32)
        if not library().bridge_dequantise(self.number, blocks.ctypes.data, values.ctypes.data, values.size):
            raise GateError(f"llama.cpp cannot read tensors of the type {self.name}. Quantise the model to another.")
        return values

    def quantise(self, rows: Array, importances: Array) -> Array:
        """Return rows as bytes, by ggml's own quantiser. `importances` says how much an error in each column costs."""
        rows = np.ascontiguousarray(rows, np.float32)
        importances = np.ascontiguousarray(importances, np.float32)
        height, width = rows.shape
        blocks = np.empty((height, self.row_bytes(width)), np.uint8)
        library().ggml_quantize_chunk(
            self.number, rows.ctypes.data, blocks.ctypes.data, 0, height, width, importances.ctypes.data
        )
        return blocks


@cache
def type_named(name: str) -> TensorType:
    """Return a type that every release has, such as "Q4_0". ggml has no way to list its types."""
    return next(each for each in map(TensorType.numbered, itertools.count()) if each.name == name)
