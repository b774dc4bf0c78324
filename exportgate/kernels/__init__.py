"""Stand-ins for the parts of a model that no fixed graph can follow.

They change transformers for the whole process, so only a worker that traces uses them, and never the reference.
"""

import torch

from exportgate.kernels import dbrx, experts, indexers, masks, ngrams, recurrence, recurrent_layers, rope

_PATCHES = (dbrx, experts, masks, rope, recurrence, recurrent_layers, indexers, ngrams)


def make_traceable(model: torch.nn.Module) -> None:
    for module in _PATCHES:
        module.patch(model)
