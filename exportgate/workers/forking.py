"""Small calls keep only one core busy in PyTorch. Copies of a worker, which share its weights, keep them all busy."""

import os
import platform
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

# On Arm, PyTorch's matrix library may keep a number of threads of its own, and wait for them in a copy.
SAFE = sys.platform == "linux" and platform.machine() == "x86_64"
# Each copy has activations of its own, so with more cores the memory that they take is not worth the gain.
_MOST_COPIES = 4
_COUNTER_BYTES = 4


def attempt_in_copies(jobs: Sequence[Callable[[], None]]) -> None:
    """Share out jobs among copies of this process, one for each of PyTorch's threads.

    Jobs must leave their results on disk. Any or all may be left undone, so the caller looks, and does the rest.
    """
    import torch

    count = torch.get_num_threads()
    # CUDA does not survive a fork.
    if not SAFE or torch.get_default_device().type != "cpu" or not 2 <= count <= min(_MOST_COPIES, len(jobs)):
        return
    counter = _SharedCounter()
    copies = []
    for _ in range(count):
        try:
            process_id = os.fork()
        except OSError:
            break
        if process_id == 0:
            _work_and_exit(jobs, counter)
        copies.append(process_id)
    for process_id in copies:
        os.waitpid(process_id, 0)
    counter.close()


class _SharedCounter:
    """The number of the next job. It lies in a pipe, so the copy that has read it has it to itself."""

    def __init__(self) -> None:
        self._read_end, self._write_end = os.pipe()
        os.write(self._write_end, bytes(_COUNTER_BYTES))

    def take(self) -> int:
        number = int.from_bytes(os.read(self._read_end, _COUNTER_BYTES))
        os.write(self._write_end, (number + 1).to_bytes(_COUNTER_BYTES))
        return number

    def close(self) -> None:
        os.close(self._read_end)
        os.close(self._write_end)


def _work_and_exit(jobs: Sequence[Callable[[], None]], counter: _SharedCounter) -> NoReturn:
    import torch

    try:
        # OpenMP's threads are not copied, and using them would hang.
        torch.set_num_threads(1)
        while (number := counter.take()) < len(jobs):
            jobs[number]()
    finally:
        os._exit(0)
