"""The types of what runtimes take and return."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array = NDArray[Any]
# A numpy array, or a runtime's own handle on one that is still on its device.
DeviceArray: TypeAlias = Any
