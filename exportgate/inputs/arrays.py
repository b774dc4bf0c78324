"""The samples for a user's own module: a file with one array for each argument of its forward, rows first."""

import zipfile
import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError, summarise
from exportgate.core.files import refuse_pointer

HOW_TO_SAVE = 'Save one array for each argument of forward, rows first: numpy.savez("samples.npz", x=x, mask=mask).'


@cache
def read_arrays(path: Path) -> Mapping[str, Array]:
    """Return the arrays in an .npz or .safetensors file by name. All hold numbers, and have as many rows."""
    readers = {".npz": _read_npz, ".safetensors": _read_safetensors}
    if not path.is_file() or path.suffix.lower() not in readers:
        raise GateError(f"{path} is not an .npz or .safetensors file, which a module's samples must be. {HOW_TO_SAVE}")
    refuse_pointer(path)
    arrays = readers[path.suffix.lower()](path)
    if not arrays:
        raise GateError(f"{path} holds no array. {HOW_TO_SAVE}")
    for name, array in arrays.items():
        _require_rows_of_numbers(path, name, array)

    row_counts = {name: len(array) for name, array in arrays.items()}
    if len(set(row_counts.values())) > 1:
        counts = ", ".join(f"{name} has {count}" for name, count in row_counts.items())
        raise GateError(f"The arrays in {path} differ in their number of rows: {counts}. Put the rows first in each.")
    if row_count(arrays) < 2:
        raise GateError(
            f"{path} has fewer than 2 rows, so batches cannot be checked. Save more: a few hundred settle any budget."
        )
    return arrays


def row_count(arrays: Mapping[str, Array]) -> int:
    """Return how many rows each of the arrays has."""
    return len(next(iter(arrays.values())))


def _read_npz(path: Path) -> dict[str, Array]:
    if not zipfile.is_zipfile(path):
        raise GateError(f"{path} is damaged, or was not written by numpy.savez. {HOW_TO_SAVE}")
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {name: np.asarray(file[name]) for name in file}
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise GateError(
                f"{path} holds Python objects, such as rows of different lengths. Pad them to one shape. {HOW_TO_SAVE}"
            ) from None
        raise GateError(f"{path} is damaged ({summarise(error, 120)}). Save it again.") from None
    # PyTorch takes only this machine's byte order.
    return {name: array.astype(array.dtype.newbyteorder("="), copy=False) for name, array in arrays.items()}


def _read_safetensors(path: Path) -> dict[str, Array]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        return dict(load_file(path))
    except SafetensorError as error:
        raise GateError(f"{path} is damaged ({summarise(error, 120)}). Save it again.") from None
    except (TypeError, AttributeError):
        raise GateError(f"{path} has a type that numpy lacks, such as bfloat16. Save it as float32.") from None


def _require_rows_of_numbers(path: Path, name: str, array: Array) -> None:
    if array.dtype.name == "bfloat16":
        raise GateError(f"{name} in {path} is bfloat16. Save it as float32.")
    if array.dtype.kind not in "biuf":
        raise GateError(f"{name} in {path} is of type {array.dtype}. Only floats, integers and booleans can be fed.")
    if array.ndim == 0:
        raise GateError(
            f"{name} in {path} is a single value, with no rows. Give it a value for each row, or fix that argument in "
            "a module that wraps yours."
        )
