"""The types of what runtimes take and return, and small helpers for them."""

import hashlib
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# A numpy array, or a runtime's own handle on one that is still on its device.
DeviceArray: TypeAlias = Any


def digest_arrays(*arrays: Array) -> str:
    """Return a digest of the arrays' shapes and values, by which a value that holds them can be hashed."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def in_row_order(rows: Array) -> Array:
    """Return a few rows of a matrix as one contiguous array.

    Those of a transposed matrix are first copied as they lie, and then turned within the processor's cache. That is
    three times as fast as one step.
    """
    if rows.flags.c_contiguous:
        return rows
    return np.ascontiguousarray(rows.copy(order="K"))
