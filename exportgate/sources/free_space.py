"""Checks beforehand that memory and disk will suffice, so that a run stops with advice and is not killed."""

import json
import math
import os
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

from exportgate.core import hardware
from exportgate.core.errors import GateError
from exportgate.core.quantities import size_in_words
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES, Checkpoint, files_in
from exportgate.sources.tensor_files import HEADER_LENGTH_BYTES

# The environment variable that, set to 1, keeps the weights of any model on disk.
STREAM = "EXPORTGATE_STREAM"
# A model that would take more than this share of the free memory leaves too little to run it.
_LARGEST_SHARE_OF_MEMORY = 0.7
# A streamed model leaves this share of all memory for activations, and for the artifact during a diagnosis.
_SHARE_LEFT_FREE = 0.35
# safetensors refuses a longer header, so a file that claims one is of another format.
_LONGEST_HEADER_BYTES = 100_000_000
_BYTES_PER_FP32 = 4


def placed(checkpoint: Checkpoint, scratch: Path) -> Checkpoint:
    """Return the checkpoint, set to keep its fp32 weights on disk under `scratch` if memory would be tight.

    It raises if they fit neither there nor in memory.
    """
    needed = _model_bytes_in_fp32(checkpoint)
    if would_be_streamed(needed) and needed < shutil.disk_usage(scratch).free:
        return replace(checkpoint, spill=scratch)
    require_fp32(needed, " With as much free in the store, its layers would be read from disk.")
    return checkpoint


def would_be_streamed(bytes_in_fp32: int) -> bool:
    """Return whether a model's fp32 weights are to be kept on disk: memory would be tight, or the user asks for it."""
    return bytes_in_fp32 > _LARGEST_SHARE_OF_MEMORY * hardware.free_memory() or os.environ.get(STREAM) == "1"


def streamed_bytes_in_memory() -> int:
    """Return how much of a streamed model may stay in memory, and so is not read from the disk on every pass."""
    if os.environ.get(STREAM) == "1":
        return 0
    return max(0, hardware.free_memory(with_swap=False) - int(_SHARE_LEFT_FREE * hardware.total_memory()))


def require_memory(checkpoint: Checkpoint) -> None:
    """Raise unless the whole model fits in memory in fp32."""
    require_fp32(_model_bytes_in_fp32(checkpoint))


def require_fp32(needed: int, further_advice: str = "") -> None:
    """Raise unless a model that takes `needed` bytes in fp32 fits in memory."""
    free = hardware.free_memory()
    if needed > free:
        # Half as much again for activations, and 2 GB for the libraries.
        advised_gb = 1.5 * needed / 1e9 + 2
        raise GateError(
            f"This model takes {size_in_words(needed)} in fp32, and {size_in_words(free)} of memory is free. "
            f"Use a machine with {advised_gb:,.0f} GB, or mark the model `large` and leave it out here."
            + further_advice
        )


def require_disk(folder: Path, needed: int, purpose: str, cure: str) -> None:
    """Raise unless `needed` bytes are free on the disk of `folder`, which need not exist yet."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise GateError(f"{purpose} takes {size_in_words(needed)}, and {folder} has {size_in_words(free)} free. {cure}")


def _model_bytes_in_fp32(checkpoint: Checkpoint) -> int:
    """Return the least memory that the model's weights can take in fp32."""
    by_suffix = Counter[str]()
    for name in files_in(checkpoint.folder):
        if name.endswith(WEIGHT_SUFFIXES) and "/" not in name:
            file = checkpoint.folder / name
            by_suffix[file.suffix] += _file_bytes_in_fp32(file)
    # The same weights may be there in several formats, and pickles are not opened to find out.
    return min(by_suffix.values(), default=0)


def _file_bytes_in_fp32(file: Path) -> int:
    """Return what a safetensors file's tensors take in fp32. Any other file, or a damaged one, counts at its size."""
    with file.open("rb") as stream:
        header_length = int.from_bytes(stream.read(HEADER_LENGTH_BYTES), "little")
        if header_length >= _LONGEST_HEADER_BYTES:
            return file.stat().st_size
        try:
            header = json.loads(stream.read(header_length))
            counts: list[int] = [math.prod(entry.get("shape", [0])) for entry in header.values()]
            return _BYTES_PER_FP32 * sum(counts)
        except (ValueError, TypeError, AttributeError):
            return file.stat().st_size
