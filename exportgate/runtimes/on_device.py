"""The base of the sessions whose outputs stay in a GPU's memory."""

import copy
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.runtimes import cuda
from exportgate.runtimes.base import Session


@dataclass(frozen=True, eq=False)
class OnDevice:
    """A contiguous array in a GPU's memory."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class DeviceSession(Session):
    """A session whose outputs stay on a GPU until they are asked for."""

    device: cuda.Device
    # Whether it is being timed. A server copies the logits of one position to the host, not a whole prompt's.
    serving = False

    @abstractmethod
    def located(self, value: Any) -> OnDevice:
        """Return where one of this session's outputs lies."""

    def for_timing(self) -> Session:
        timed = copy.copy(self)
        timed.serving = True
        return timed

    def position_to_host(self, value: Any, position: int) -> Array:
        """Copy one position of an output [batch, length, ...] to the host.

        The result has the whole output's shape, with that position's values at every position, which takes no memory.
        """
        output = self.located(value)
        batch, length, *features = output.shape
        bytes_per_position = math.prod(features) * output.dtype.itemsize
        copied = np.empty((batch, 1, *features), output.dtype)
        for row in range(batch):
            # The position may count from the end.
            index = row * length + position % length
            self.device.download(output.address + index * bytes_per_position, copied[row])
        return np.broadcast_to(copied, output.shape)
