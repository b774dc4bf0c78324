"""Stand-ins for the parts of a model that no fixed graph can follow.

They change transformers for the whole process, so only a worker that traces uses them, and never the reference.
"""

import torch

from exportgate.kernels import dbrx, experts, masks, rope

_PATCHES = (experts.patch, dbrx.patch, masks.patch, rope.patch)


def make_traceable(model: torch.nn.Module) -> None:
    for patch in _PATCHES:
        patch(model)
