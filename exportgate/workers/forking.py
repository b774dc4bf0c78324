"""Small calls keep only one core busy in PyTorch. Copies of a worker, which share its weights, keep them all busy."""

import os
import platform
import sys
from collections.abc import Callable, Sequence

# On Arm, PyTorch's matrix library may keep a number of threads of its own, and wait for them in a copy.
SAFE = sys.platform == "linux" and platform.machine() == "x86_64"
# Each copy has activations of its own, so with more cores the memory that they take is not worth the gain.
_MOST_COPIES = 4


def attempt_in_copies(jobs: Sequence[Callable[[], None]]) -> None:
    """Jobs must leave their results on disk. Any or all may be left undone, so the caller looks, and does the rest."""
    import torch

    count = torch.get_num_threads()
    if not SAFE or not 2 <= count <= min(_MOST_COPIES, len(jobs)):
        return
    copies = []
    for index in range(count):
        try:
            copies.append(os.fork())
        except OSError:
            break
        if not copies[-1]:
            try:
                # OpenMP's threads are not copied, and using them would hang.
                torch.set_num_threads(1)
                for job in jobs[index::count]:
                    job()
            finally:
                os._exit(0)
    for copy in copies:
        os.waitpid(copy, 0)
