"""Keeps the weights that do not fit in memory in mapped files, which the operating system reads in as they are needed.

Unlike hooks that offload layers, that leaves ordinary tensors, which the tracer can bind and a twin can round in place.
"""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from exportgate.sources.free_space import streamed_bytes_in_memory

# Smaller tensors would each cost a file for little gain.
_FEWEST_VALUES_ON_DISK = 2**16
# A tensor is widened to fp32 in pieces of this many values, so that it is never in memory whole.
_VALUES_PER_WRITE = 2**20


@contextmanager
def weights_on_disk(folder: Path | None, all_of_them: bool) -> Iterator[None]:
    """Make `from_pretrained` put large fp32 weights in files under `folder`, once memory has no room for more.

    With `all_of_them`, none stays in memory. With no folder, do nothing.
    """
    if folder is None:
        yield
        return
    from transformers import core_model_loading

    # transformers 5 makes every weight through this function.
    copy_into_memory = core_model_loading._materialize_copy
    # Every pass reads the layers in one order, so the kernel's cache drops each just before it is needed again.
    # Holding the first ones in memory spares their reading.
    room = 0 if all_of_them else streamed_bytes_in_memory()

    def copy_onto_disk(tensor: Any, device: object = None, dtype: torch.dtype | None = None) -> Any:
        nonlocal room
        stored = tensor[...]
        if stored.numel() < _FEWEST_VALUES_ON_DISK or dtype != torch.float32:
            return copy_into_memory(stored, device, dtype)
        room -= stored.numel() * dtype.itemsize
        if room >= 0:
            return copy_into_memory(stored, device, dtype)
        return _mapped_fp32_copy(stored, folder)

    with mock.patch.object(core_model_loading, "_materialize_copy", copy_onto_disk):
        yield


def _mapped_fp32_copy(tensor: torch.Tensor, folder: Path) -> torch.Tensor:
    """Return a copy of the tensor in fp32, backed by a file that has no name and goes when the process ends."""
    with tempfile.TemporaryFile(dir=folder) as file:
        # Writing through the map would take a fault for each page, and a full disk would be a crash.
        for piece in torch.split(tensor.reshape(-1), _VALUES_PER_WRITE):
            file.write(piece.float().numpy().data)
        file.flush()
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32).view(tensor.shape)
