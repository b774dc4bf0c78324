"""A GGUF file's metadata and tensors, by llama.cpp's own reader. The tensors stay on the disk until they are used."""

import ctypes
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.llamacpp.library import last_error, library
from exportgate.llamacpp.tensor_types import TensorType
from exportgate.sources.split_files import parts_of

SUFFIX = ".gguf"
_MAGIC = b"GGUF"
# The types of metadata, by their numbers in a file.
_STRING = 8
_ARRAY = 9
_NUMBERS = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8"}
_MOST_AXES = 4
_FETCH_AGAIN = "Download or convert it again."


@dataclass(frozen=True, eq=False)
class GgufTensor:
    """One tensor of a file."""

    name: str
    type: TensorType
    # In PyTorch's order, in which a matrix is [outputs, inputs]. Leading axes of 1 are left out.
    shape: tuple[int, ...]
    # Its bytes, in that shape but for the last axis.
    blocks: Array
    # Where they start in their file.
    offset: int

    @property
    def is_matrix(self) -> bool:
        """Whether it is a matrix of weights, or a stack of those."""
        return len(self.shape) > 1 and self.type.holds_weights

    def values(self) -> Array:
        """Return all its values in fp32."""
        return self.type.dequantise(self.blocks)


@dataclass(frozen=True, eq=False)
class GgufFile:
    """A model in one file, or in the parts of a split one."""

    parts: tuple[Path, ...]
    metadata: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]
    # How many bytes follow the last tensor of each part, beyond its padding.
    stray_bytes: int

    @property
    def architecture(self) -> str:
        """llama.cpp's name for the kind of model, with which the keys of its sizes begin."""
        return str(self.metadata.get("general.architecture", ""))


def read_gguf(file: Path) -> GgufFile:
    """Return what a file holds, with the other parts if it is split. It raises a GateError if any is damaged."""
    paths = tuple(file.with_name(name) for name in parts_of(file.name))
    for path in paths:
        if not path.is_file():
            raise GateError(f"{file.name} is one of {len(paths)} parts, and {path.name} is missing. Put it beside it.")
    parts = [_read_part(path) for path in paths]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    return GgufFile(paths, parts[0].metadata, tensors, sum(part.stray_bytes for part in parts))


def _read_part(path: Path) -> GgufFile:
    with path.open("rb") as stream:
        beginning = stream.read(len(_MAGIC))
    if beginning != _MAGIC:
        raise GateError(
            f"{path.name} is no GGUF file: it begins with {beginning!r}. It may be a Git LFS pointer, or a web page "
            f"that was saved in its place. {_FETCH_AGAIN}"
        )
    ggml = library()
    header = ggml.bridge_read_header(os.fsencode(path))
    if not header:
        raise GateError(f"{path.name} is damaged or cut short. llama.cpp says: {last_error()}. {_FETCH_AGAIN}")
    try:
        keys = [_text(ggml.gguf_get_key(header, index)) for index in range(ggml.gguf_get_n_kv(header))]
        metadata = {key: _value(header, index) for index, key in enumerate(keys)}
        tensors, stray_bytes = _tensors(header, path)
    finally:
        ggml.gguf_free(header)
    return GgufFile((path,), metadata, tensors, stray_bytes)


def _tensors(header: int, path: Path) -> tuple[dict[str, GgufTensor], int]:
    """Return one part's tensors by name, and how many stray bytes follow them."""
    ggml = library()
    content = np.asarray(np.memmap(path, np.uint8, "r"))
    start = ggml.gguf_get_data_offset(header)
    indices = range(ggml.gguf_get_n_tensors(header))
    offsets = [start + ggml.gguf_get_tensor_offset(header, index) for index in indices]
    ends = [offset + ggml.gguf_get_tensor_size(header, index) for index, offset in enumerate(offsets)]
    last_byte = max(ends, default=start)
    if last_byte > len(content):
        sizes = f"it has {len(content):,} bytes, and its tensors need {last_byte:,}"
        raise GateError(f"{path.name} is cut short: {sizes}. {_FETCH_AGAIN}")

    tensors = {}
    for index, offset, end in zip(indices, offsets, ends, strict=True):
        name = _text(ggml.gguf_get_tensor_name(header, index))
        # ggml lists the axes from the last to the first.
        shape = ggml.gguf_get_tensor_ne(header, index)[:_MOST_AXES][::-1]
        while len(shape) > 1 and shape[0] == 1:
            shape.pop(0)
        tensor_type = TensorType.numbered(ggml.gguf_get_tensor_type(header, index))
        blocks = content[offset:end].reshape(*shape[:-1], tensor_type.row_bytes(shape[-1]))
        tensors[name] = GgufTensor(name, tensor_type, tuple(shape), blocks, offset)
    return tensors, max(0, len(content) - last_byte - ggml.gguf_get_alignment(header))


def _value(header: int, index: int) -> Any:
    """Return the value of one key: a text, a number, or a list of either."""
    ggml = library()
    value_type = ggml.gguf_get_kv_type(header, index)
    if value_type == _STRING:
        return _text(ggml.gguf_get_val_str(header, index))
    if value_type != _ARRAY:
        return _numbers(ggml.gguf_get_val_data(header, index), value_type, 1)[0]
    item_type = ggml.gguf_get_arr_type(header, index)
    count = ggml.gguf_get_arr_n(header, index)
    if item_type == _STRING:
        return [_text(ggml.gguf_get_arr_str(header, index, item)) for item in range(count)]
    return _numbers(ggml.gguf_get_arr_data(header, index), item_type, count)


def _numbers(address: int, value_type: int, count: int) -> list[Any]:
    dtype = np.dtype(_NUMBERS[value_type])
    numbers = np.frombuffer(ctypes.string_at(address, count * dtype.itemsize), dtype)
    return [plain_number(number) for number in numbers] if dtype.kind == "f" else list(numbers.tolist())


def plain_number(number: np.floating[Any]) -> float:
    """Return the shortest decimal that rounds to a stored float, so that 1e-05 is not shown as 9.99999974e-06."""
    return float(str(number))


def _text(encoded: bytes) -> str:
    return encoded.decode(errors="replace")
