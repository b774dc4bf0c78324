"""A fixed piece of work. A time over this one's, taken beside it, is the same on a busy machine and a quiet one.

Saved histories are in its units, so it must never change.
"""

import numpy as np


class Yardstick:
    """Work that is about half arithmetic and half reading memory, as a model's is."""

    def __init__(self) -> None:
        # Products this small take one thread.
        self._matrices = np.full((16, 48, 48), 1 / 48, np.float32)
        self._products = np.empty_like(self._matrices)
        self._memory = np.ones(2**24, np.int32)

    def run(self) -> None:
        """Do the work once."""
        for _ in range(64):
            np.matmul(self._matrices, self._matrices, out=self._products)
        self._memory.max()
