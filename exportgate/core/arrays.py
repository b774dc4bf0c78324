"""The types of what runtimes take and return."""

import hashlib
from typing import Any, TypeAlias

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
