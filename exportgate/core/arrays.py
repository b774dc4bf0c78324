"""The type of what runtimes take and return."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
