"""Writes a copy of a GGUF file in which some tensors have other types, with blocks that we have made ourselves."""

import ctypes
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from exportgate.core.arrays import Array
from exportgate.llamacpp.header import GgufFile
from exportgate.llamacpp.library import library
from exportgate.llamacpp.tensor_types import TensorType


def write_retyped(
    original: GgufFile, output: Path, types: Mapping[str, TensorType], blocks_of: Callable[[str], Array], file_type: int
) -> None:
    """Write the copy of a file that is not split. `blocks_of` gives the bytes of each tensor that `types` names."""
    ggml = library()
    header = ggml.bridge_read_header(os.fsencode(original.parts[0]))
    try:
        for name, tensor_type in types.items():
            # This also moves every later tensor's offset.
            ggml.gguf_set_tensor_type(header, name.encode(), tensor_type.number)
        ggml.gguf_set_val_u32(header, b"general.file_type", file_type)
        encoded = ctypes.create_string_buffer(ggml.gguf_get_meta_size(header))
        ggml.gguf_get_meta_data(header, encoded)
        alignment = ggml.gguf_get_alignment(header)
    finally:
        ggml.gguf_free(header)

    with output.open("wb") as stream:
        stream.write(encoded.raw)
        for name, tensor in original.tensors.items():
            blocks = blocks_of(name) if name in types else tensor.blocks
            blocks.tofile(stream)
            stream.write(bytes(-blocks.nbytes % alignment))
