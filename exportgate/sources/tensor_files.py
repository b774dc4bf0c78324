"""Reads a safetensors file's tensors as mapped bytes. The library's own reader needs PyTorch for bf16."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from exportgate.core.arrays import Array

# A safetensors file starts with the length of its JSON header, as a little-endian integer of this many bytes.
HEADER_LENGTH_BYTES = 8
_NUMPY_FLOATS = {"F16": "<f2", "F32": "<f4"}


class _HeaderEntry(msgspec.Struct):
    """What the header says of one tensor. The offsets count from the end of the header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class MappedTensor:
    """One tensor of a safetensors file, whose bytes are read from disk only when they are used."""

    # As safetensors spells it, such as "BF16".
    dtype: str
    shape: tuple[int, ...]
    data: memoryview

    def floats(self) -> Array | None:
        """Return a copy of the values in fp32, or None if they are not fp32, fp16 or bf16."""
        if self.dtype == "BF16":
            # A bf16 is the upper half of an fp32.
            bits: Array = np.left_shift(np.frombuffer(self.data, "<u2"), 16, dtype=np.uint32)
            return bits.view(np.float32).reshape(self.shape)
        if self.dtype not in _NUMPY_FLOATS:
            return None
        return np.frombuffer(self.data, _NUMPY_FLOATS[self.dtype]).astype(np.float32).reshape(self.shape)


def tensors_in(file: Path) -> dict[str, MappedTensor]:
    """Return the tensors of a safetensors file by name, or none at all if the file is damaged."""
    try:
        content = np.memmap(file, np.uint8, "r").data
        header_end = HEADER_LENGTH_BYTES + int.from_bytes(content[:HEADER_LENGTH_BYTES], "little")
        header = msgspec.json.decode(content[HEADER_LENGTH_BYTES:header_end], type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(raw, type=_HeaderEntry) for name, raw in header.items()}
    except (ValueError, RecursionError, msgspec.DecodeError):
        return {}
    data_length = max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if header_end + data_length != len(content):
        return {}
    data = content[header_end:]
    tensors = {}
    for name, entry in entries.items():
        start, end = entry.data_offsets
        tensors[name] = MappedTensor(entry.dtype, entry.shape, data[start:end])
    return tensors
