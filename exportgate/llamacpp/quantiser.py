"""Rewrites a GGUF file in another type, as `llama-quantize` does."""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError, suggest
from exportgate.llamacpp import installation
from exportgate.llamacpp.library import last_error, library

# The number of the file type in which every tensor is F32.
ALL_F32 = 0


def file_type_named(name: str) -> int:
    """Return the number of one of llama-quantize's types, such as "Q4_K_M"."""
    installation.make_converter_importable()
    from gguf import LlamaFileType

    numbers = {each.name.removeprefix("MOSTLY_").removeprefix("ALL_"): int(each) for each in LlamaFileType}
    del numbers["GUESSED"]
    if name.upper() not in numbers:
        raise GateError(f"llama.cpp has no type {name!r}. {suggest(name.upper(), numbers)}")
    return numbers[name.upper()]


def quantise(source: Path, output: Path, file_type: int, threads: int, imatrix: Mapping[str, Array]) -> None:
    """Write the file in another type, as one part. With `ALL_F32`, that expands a quantised file without loss.

    `imatrix` says for some tensors, by name, how much an error in each column costs.
    """
    arrays = [np.ascontiguousarray(importances, np.float32) for importances in imatrix.values()]
    count = len(arrays)
    names = (ctypes.c_char_p * count)(*(name.encode() for name in imatrix))
    addresses = (ctypes.c_void_p * count)(*(array.ctypes.data for array in arrays))
    sizes = (ctypes.c_size_t * count)(*(array.size for array in arrays))
    paths = os.fsencode(source), os.fsencode(output)
    if library().bridge_quantise(*paths, file_type, threads, count, names, addresses, sizes):
        raise GateError(f"llama.cpp's quantiser fails on {source.name}: {last_error()}")
