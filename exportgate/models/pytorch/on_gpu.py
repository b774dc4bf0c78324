"""Moves the reference to the GPU, where it still computes in fp32. This runs in a worker that has not been forked."""

from typing import TYPE_CHECKING

import torch

from exportgate.core.errors import GateError
from exportgate.models.pytorch.reference import ReferenceModel

if TYPE_CHECKING:
    from exportgate.models.source import SourceModel


def reference_on_gpu(source: "SourceModel", model: torch.nn.Module, taps: bool) -> ReferenceModel:
    """Return the reference of a loaded model, on the GPU. Every tensor that the worker makes from now on is there."""
    if not torch.cuda.is_available():
        cure = "Install a build of PyTorch with CUDA and check the driver with nvidia-smi, or leave out --gpu."
        raise GateError(f"PyTorch {torch.__version__} finds no GPU. {cure}")
    # TF32 has 10 bits of precision, which is less than the limits of fp32 need.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    try:
        model.to("cuda")
    except torch.OutOfMemoryError:
        gigabytes = 4 * source.facts.parameters.total / 1e9
        raise GateError(
            f"The source takes {gigabytes:.1f} GB in fp32, and the GPU has less. Leave out --gpu."
        ) from None
    torch.set_default_device("cuda")
    return ReferenceModel(source, model, taps)
