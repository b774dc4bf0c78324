"""Loading and writing ONNX graphs, with their weights in one file beside them."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

# The name that optimum gives it.
WEIGHTS = "model.onnx_data"
# Smaller tensors stay in the graph, where shape inference can read them.
_SMALLEST_EXTERNAL = 1024
_ALIGNMENT = 4096


def save(models: Mapping[str, Any], folder: Path) -> None:
    """Weights are written once each and in the order of their digests, so variants of a model get the same file."""
    groups: dict[bytes, list[Any]] = {}
    for model in models.values():
        for value in model.graph.initializers.values():
            if value.const_value.nbytes >= _SMALLEST_EXTERNAL:
                groups.setdefault(hashlib.sha256(value.const_value.tobytes()).digest(), []).append(value)
    with (folder / WEIGHTS).open("wb") as file:
        for _, values in sorted(groups.items()):
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            length = file.write(values[0].const_value.tobytes())
            for value in values:
                tensor = value.const_value
                value.const_value = ir.ExternalTensor(
                    WEIGHTS, offset, length, tensor.dtype, shape=tensor.shape, name=value.name, base_dir=folder
                )
    for name, model in models.items():
        ir.save(model, folder / name)


def load(file: Path) -> Any:
    """The graph, with its weights mapped from disk. onnx_ir refuses to read a file that has several hard links."""
    model = ir.load(file)
    for value in model.graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8:
            array = np.memmap(tensor.path, tensor.dtype.numpy(), "r", tensor.offset or 0, (tensor.size,))
            value.const_value = ir.Tensor(array.reshape(tuple(tensor.shape)), name=value.name)
    return model
