"""Loading and writing ONNX graphs, with their weights in one file beside them."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from exportgate.core.arrays import Array, in_row_order

# The weight file has the name that optimum gives it.
WEIGHTS = "model.onnx_data"
# A tensor of fewer bytes stays in the graph, where shape inference can read it.
_SMALLEST_EXTERNAL = 1024
# Each weight starts on a page of its own, so that it can be mapped into memory.
_ALIGNMENT = 4096
# How many bytes are made contiguous and written at a time. They fit the processor's cache.
_CHUNK_BYTES = 1 << 18
# A transposed weight is read with a stride. This many rows of fp32 use several whole cache lines at each place.
_FEWEST_ROWS = 64
# About this many of a weight's values are hashed. With a prime, the stride seldom stays in one column.
_SAMPLED_VALUES = 97


def save(models: Mapping[str, ir.Model], folder: Path) -> None:
    """Write graphs into a folder under the given file names, with one weight file for all of them.

    Equal weights are written once, and in an order set by their values, so variants of a model get the same file.
    """
    with (folder / WEIGHTS).open("wb") as file:
        for equal_weights in _group_equal(_large_weights(models.values())):
            _write_once(equal_weights, file, folder)
    for name, model in models.items():
        ir.save(model, folder / name)


def load(file: Path) -> ir.Model:
    """Return a graph with its weights mapped from disk. onnx_ir itself refuses a file that has several hard links."""
    model = ir.load(file)
    for weight in model.graph.initializers.values():
        tensor = weight.const_value
        if isinstance(tensor, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8:
            array = np.memmap(tensor.path, tensor.dtype.numpy(), "r", tensor.offset or 0, (tensor.size,))
            weight.const_value = ir.Tensor(array.reshape(tuple(tensor.shape)), name=weight.name)
    return model


def _large_weights(models: Iterable[ir.Model]) -> Iterator[ir.Value]:
    for model in models:
        for weight in model.graph.initializers.values():
            if weight.const_value.nbytes >= _SMALLEST_EXTERNAL:
                yield weight


def _group_equal(weights: Iterable[ir.Value]) -> Iterator[list[ir.Value]]:
    """Yield the weights in groups that hold equal values, in the order of those values' digests."""
    by_digest: dict[bytes, list[list[ir.Value]]] = {}
    for weight in weights:
        array = weight.const_value.numpy()
        groups = by_digest.setdefault(_sample_digest(array), [])
        for group in groups:
            if np.array_equal(group[0].const_value.numpy(), array):
                group.append(weight)
                break
        else:
            groups.append([weight])
    for digest in sorted(by_digest):
        yield from by_digest[digest]


def _sample_digest(array: Array) -> bytes:
    """Hash a sample, which tells nearly all weights apart. Reading all of a transposed weight would take a copy."""
    stride = array.size // _SAMPLED_VALUES + 1
    description = f"{array.dtype}{array.shape}".encode()
    return hashlib.sha256(description + array.flat[::stride].tobytes()).digest()


def _write_once(equal_weights: list[ir.Value], file: BinaryIO, folder: Path) -> None:
    """Append the weights' common values to the file, and point each of the weights at them."""
    padding = -file.tell() % _ALIGNMENT
    file.write(bytes(padding))
    offset = file.tell()
    for chunk in _chunks(equal_weights[0].const_value):
        file.write(chunk)
    length = file.tell() - offset
    for weight in equal_weights:
        tensor = weight.const_value
        weight.const_value = ir.ExternalTensor(
            WEIGHTS, offset, length, tensor.dtype, shape=tensor.shape, name=weight.name, base_dir=folder
        )


def _chunks(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    if tensor.dtype.bitwidth < 8:
        # Only the tensor knows how to pack several values into a byte.
        yield tensor.tobytes()
        return
    array = tensor.numpy()
    rows = max(_FEWEST_ROWS, _CHUNK_BYTES * len(array) // array.nbytes)
    for start in range(0, len(array), rows):
        yield in_row_order(array[start : start + rows]).tobytes()
