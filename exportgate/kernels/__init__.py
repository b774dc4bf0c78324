"""Stand-ins for the parts of a model that no fixed graph can follow.

They change transformers for the whole process, so only a worker that traces uses them, and never the reference.
"""

import torch

from exportgate.kernels import experts, recurrence, recurrent_layers

_PATCHES = (
    experts.patch,
    recurrence.patch,
    recurrent_layers.patch,
)


def make_traceable(model: torch.nn.Module) -> None:
    for patch in _PATCHES:
        patch(model)
