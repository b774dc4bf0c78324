"""Reads the matrices of a GGUF file, in any of ggml's types."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from exportgate.audit.weights.matrix import (
    SHORTEST_LINE,
    WeightInventory,
    WeightMatrix,
    consecutive_slices,
    matrices,
)
from exportgate.audit.weights.raw_tensor import RawTensor
from exportgate.audit.weights.scale_grid import ALL, ScaleGrid, Selection, selected_indices
from exportgate.core.arrays import Array
from exportgate.core.precision import Activations
from exportgate.llamacpp.header import GgufTensor, read_gguf
from exportgate.llamacpp.tensor_types import TensorType

# Every type has a scale for about this many values of a row.
_GROUP = 32
# The scales in a block of several groups are rounded too, so no step is much finer than this share of the coarsest.
_LEAST_SHARE_OF_BLOCK = 1 / 16
# Small floats have far coarser steps among their large values than integers of their bits would.
_BITS_AS_INTEGERS = {"F8_E4M3": 5, "MXFP4": 3.5, "NVFP4": 3.5}
_LEAST_STEP = 1e-7
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True, eq=False)
class GgufMatrix(WeightMatrix):
    """A quantised matrix. Its `data` are ggml's blocks, and its `scale` has the step of each group of values.

    Each type keeps its scales in another way, and some have no even steps at all. So a step is estimated from the
    largest value of its group.
    """

    type: TensorType = field(kw_only=True)

    @property
    def bits(self) -> int:
        return self.type.bits

    @property
    def precision(self) -> str:
        return self.type.name

    @property
    def activation_block(self) -> int:
        return self.type.block_values

    @property
    def has_one_step_per_group(self) -> bool:
        return True

    def read(self, rows: Selection = ALL, columns: Selection = ALL) -> Array:
        """Return these rows and columns, dequantising only the blocks that span them."""
        wanted = selected_indices(columns, self.shape[1])
        first_block = int(wanted.min()) // self.type.block_values
        end_block = int(wanted.max()) // self.type.block_values + 1
        size = self.type.block_bytes
        values = self.type.dequantise(self.data[rows, first_block * size : end_block * size])
        wanted = wanted - first_block * self.type.block_values
        return values[:, wanted[0] : wanted[-1] + 1] if isinstance(columns, slice) else values[:, wanted]

    def read_with_steps(self, rows: Selection = ALL, columns: Selection = ALL) -> tuple[Array, Array]:
        assert self.scale
        values = self.read(rows, columns)
        return values, np.broadcast_to(self.scale.for_block(self.shape, rows, columns), values.shape)

    def _integer_steps(self, scales: Array) -> Array:
        return scales


def read_gguf_matrices(file: Path) -> WeightInventory:
    """Return the matrices in a file, with those of its other parts."""
    tensors = []
    for tensor in read_gguf(file).tensors.values():
        if tensor.is_matrix:
            tensors.append(tensor)
        elif tensor.type.is_float and tensor.name.endswith(".weight") and "norm" not in tensor.name:
            # A matrix of one row, such as a reranker's head, cannot be told from a vector.
            tensors.append(replace(tensor, shape=(1, *tensor.shape)))
    found = tuple(matrix for tensor in tensors for matrix in _matrices_in(tensor))
    return WeightInventory(found, unread=(), activations=_activations({tensor.type.precision for tensor in tensors}))


def _activations(precisions: set[str]) -> Activations:
    """Return the coarsest rounding of activations. The engine rounds them to the kind of the weights that they meet."""
    if precisions & {"int8", "int4"}:
        return "int8-block"
    if "bf16" in precisions:
        return "bf16"
    return "fp16" if "fp16" in precisions else "fp32"


def _matrices_in(tensor: GgufTensor) -> Iterator[WeightMatrix]:
    is_lookup_table = "token_embd" in tensor.name
    if tensor.type.is_float:
        raw = RawTensor.from_bytes(tensor.name, tensor.type.name.lower(), tensor.shape, tensor.blocks.reshape(-1))
        yield from matrices(raw, is_lookup_table=is_lookup_table)
        return
    height, width = tensor.shape[-2:]
    if max(height, width) < SHORTEST_LINE:
        return
    stack = tensor.blocks.reshape(-1, *tensor.blocks.shape[-2:])
    for index, blocks in enumerate(stack):
        steps = [_estimated_steps(blocks[rows], tensor.type) for rows in consecutive_slices(height, _ROWS_AT_ONCE)]
        yield GgufMatrix(
            tensor.name,
            "u8",
            (height, width),
            blocks,
            ScaleGrid(np.concatenate(steps), (1, _GROUP)),
            layer=index if len(stack) > 1 else None,
            is_lookup_table=is_lookup_table,
            type=tensor.type,
        )


def _estimated_steps(blocks: Array, tensor_type: TensorType) -> Array:
    """Return the step of each group of some rows: that of integers with its bits, spread over its range."""
    sizes = np.abs(tensor_type.dequantise(blocks))
    # A value that is not finite must not excuse its neighbours.
    largest = np.nan_to_num(np.maximum.reduceat(sizes, np.arange(0, sizes.shape[1], _GROUP), axis=1), posinf=0)
    groups_in_block = tensor_type.block_values // _GROUP
    if groups_in_block > 1:
        of_block = largest.reshape(len(largest), -1, groups_in_block).max(axis=2).repeat(groups_in_block, axis=1)
        largest = np.maximum(largest, _LEAST_SHARE_OF_BLOCK * of_block)
    bits = _BITS_AS_INTEGERS.get(tensor_type.name, tensor_type.bits)
    return np.asarray(largest / 2 ** (bits - 1) + _LEAST_STEP)
