"""Loading and writing ONNX graphs, with their weights in one file beside them."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

# The name that optimum gives it.
WEIGHTS = "model.onnx_data"
# Smaller tensors stay in the graph, where shape inference can read them.
_SMALLEST_EXTERNAL = 1024
_ALIGNMENT = 4096
# Bytes that are put in order and written at a time. They fit the processor's cache.
_PIECE = 1 << 18


def save(models: Mapping[str, Any], folder: Path) -> None:
    """Weights are written once each and in an order set by their values, so variants of a model get the same file."""
    groups: dict[tuple[bytes, int], list[Any]] = {}
    for model in models.values():
        for value in model.graph.initializers.values():
            if value.const_value.nbytes >= _SMALLEST_EXTERNAL:
                _group_of(value.const_value.numpy(), groups).append(value)
    with (folder / WEIGHTS).open("wb") as file:
        for _, values in sorted(groups.items()):
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            length = sum(map(file.write, _pieces(values[0].const_value)))
            for value in values:
                tensor = value.const_value
                value.const_value = ir.ExternalTensor(
                    WEIGHTS, offset, length, tensor.dtype, shape=tensor.shape, name=value.name, base_dir=folder
                )
    for name, model in models.items():
        ir.save(model, folder / name)


def _group_of(array: Any, groups: dict[tuple[bytes, int], list[Any]]) -> list[Any]:
    """A sample tells nearly all weights apart, without the copy that reading a transposed one in order would take."""
    sample = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.flat[:: array.size // 97 + 1].tobytes())
    for number in itertools.count():
        group = groups.setdefault((sample.digest(), number), [])
        if not group or np.array_equal(group[0].const_value.numpy(), array):
            break
    return group


def _pieces(tensor: Any) -> Iterator[bytes]:
    if tensor.dtype.bitwidth < 8:
        yield tensor.tobytes()
        return
    array = tensor.numpy()
    rows = max(16, _PIECE * len(array) // array.nbytes)
    yield from (array[start : start + rows].tobytes() for start in range(0, len(array), rows))


def load(file: Path) -> Any:
    """The graph, with its weights mapped from disk. onnx_ir refuses to read a file that has several hard links."""
    model = ir.load(file)
    for value in model.graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8:
            array = np.memmap(tensor.path, tensor.dtype.numpy(), "r", tensor.offset or 0, (tensor.size,))
            value.const_value = ir.Tensor(array.reshape(tuple(tensor.shape)), name=value.name)
    return model
