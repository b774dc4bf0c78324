"""Whether a cell can fit this machine at all. It is asked before the download, so that nobody waits for one in vain.

The needs are the least that so many parameters can do with. Before the download the count is the whole checkpoint's,
with any part that the task leaves out, such as an audio tower.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path

from exportgate.core import hardware
from exportgate.core.errors import NoRoom
from exportgate.core.precision import BITS
from exportgate.make.target import Target
from exportgate.matrix.registry import builtin_target
from exportgate.runtimes import cuda
from exportgate.sources.free_space import would_be_streamed

# Beside the weights: the libraries in the host's memory, and CUDA's context and the logits in the GPU's.
_HOST_OVERHEAD = 2e9
_DEVICE_OVERHEAD = 1e9
# The libraries are the whole need of a model with fewer parameters than this, and other errors speak of those.
_FEWEST_PARAMETERS = 100_000_000
# What is offered in place of a target that does not fit, with the most bits first.
_SMALLER_ON_GPU = ("onnx-cuda-fp16",)
_SMALLER_ON_CPU = ("onnx-fp16", "onnx-int8", "onnx-int4")


@dataclass(frozen=True)
class Room:
    """Some bytes in each place: those that a cell needs, or those that this machine has."""

    memory: float
    gpu_memory: float
    disk: float

    def lacks(self, needed: "Room") -> list[str]:
        """Return a phrase for each place that is too small for a need."""
        places = (
            ("of memory", needed.memory, self.memory),
            ("on the GPU", needed.gpu_memory, self.gpu_memory),
            ("of disk in the store", needed.disk, self.disk),
        )
        return [
            f"{need / 1e9:,.1f} GB {place} (there is {has / 1e9:,.1f})" for place, need, has in places if need > has
        ]


def require_room(target: Target, store: Path, parameters: int, is_downloaded: bool) -> None:
    """Raise NoRoom if a target of a model with so many parameters cannot fit, and name one that could.

    Once the model is downloaded, the store may have its exports already, so each export checks the disk for itself.
    """
    if parameters < _FEWEST_PARAMETERS:
        return
    here = room_here(store, wants_gpu=target.runtime.gpu, wants_disk=not is_downloaded)
    lacks = here.lacks(needs_of(target, parameters))
    if not lacks:
        return
    names = (*_SMALLER_ON_GPU, *_SMALLER_ON_CPU) if target.runtime.gpu else _SMALLER_ON_CPU
    fitting = [name for name in names if not here.lacks(needs_of(builtin_target(name), parameters))]
    cure = f"The target {fitting[0]} would fit." if fitting else "No target would fit, so use a larger machine."
    size = f"{parameters / 1e9:.1f} billion parameters"
    raise NoRoom(f"With {size}, {target.name} needs at least {' and '.join(lacks)}. {cure}")


def needs_of(target: Target, parameters: int) -> Room:
    """Return the least that a target needs. Each link of its chain stays on the disk."""
    weights = _bytes_of(target, parameters)
    in_fp32 = parameters * BITS["fp32"] / 8
    of_reference = in_fp32 if would_be_streamed(int(in_fp32)) else 0
    return Room(
        # A GPU's weights pass through the host's memory as they are loaded.
        memory=weights + _HOST_OVERHEAD,
        gpu_memory=weights + _DEVICE_OVERHEAD if target.runtime.gpu else 0,
        disk=of_reference + sum(_bytes_of(link, parameters) for link in target.chain),
    )


def room_here(store: Path, wants_gpu: bool, wants_disk: bool) -> Room:
    """Return what this machine has free. What is not asked about, or is reported elsewhere if absent, is endless."""
    gpu_memory = cuda.device_memory() if wants_gpu else None
    disk = shutil.disk_usage(store).free if wants_disk else None
    return Room(hardware.free_memory(), gpu_memory or float("inf"), float("inf") if disk is None else disk)


def _bytes_of(target: Target, parameters: int) -> float:
    return parameters * BITS[target.precision.name] / 8
