"""Moves a loaded reference to the GPU, where it still computes in fp32. Its worker must not have been forked.

Unverified: it has run only on PyTorch's lazy device, which refuses a tensor that was left behind as a GPU does.
"""

import torch

from exportgate.core.errors import GateError, Refused, summarise
from exportgate.metrics.comparison import compare
from exportgate.models.pytorch.reference import ReferenceModel
from exportgate.pipelines.probe import Probe
from exportgate.runtimes import cuda

# A tenth of what an fp32 artifact may differ by, so that the reference's own error leaves it room.
_LARGEST_ERROR = 1e-4
# Beside its weights, a reference needs this share of them again and so many bytes, for activations and logits.
_SPARE_SHARE = 0.2
_SPARE_BYTES = 4e9


def require_room_on_gpu(parameters: int) -> None:
    """Raise a GateError unless PyTorch finds a GPU with room for a model in fp32."""
    if obstacle := cuda.pytorch_obstacle():
        raise GateError(obstacle)
    needed = (1 + _SPARE_SHARE) * 4 * parameters + _SPARE_BYTES
    free, _ = torch.cuda.mem_get_info()
    if needed > free:
        raise GateError(f"The source needs {needed / 1e9:.1f} GB in fp32, and the GPU has {free / 1e9:.1f} GB free.")


def move(reference: ReferenceModel, device: str, probe: Probe | None) -> None:
    """Move a reference to a device, on which every tensor of this process is made from now on.

    With a `probe`, it raises a GateError unless the answer there is that on the CPU.
    """
    on_cpu = reference.answer(probe) if probe else None
    # TF32 has the 10 bits of fp16, which is less than the limits of fp32 need.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    reference.model.to(device)
    torch.set_default_device(device)
    if probe is None or on_cpu is None:
        return

    # The old one remembers the images that it has encoded.
    reference.loop = reference.source.eager_model(reference.model)
    try:
        error = float(compare(reference.answer(probe), on_cpu).errors.max())
    except (Refused, RuntimeError) as cause:
        raise GateError(f"The source does not run on the GPU: {summarise(cause)}") from None
    if error > _LARGEST_ERROR:
        raise GateError(f"The source's answer on the GPU differs from that on the CPU by {error:.2g}.")
