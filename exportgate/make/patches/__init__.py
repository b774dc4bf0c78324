"""Stand-ins for the parts of a model that no fixed graph can follow.

They change transformers for the whole process, so only a worker that traces uses them, and never the reference.
"""

import torch

from exportgate.make.patches import experts, indexers, masks, ngrams, recurrence, recurrent_layers, rope

_FOR_ALL = (experts, masks, rope)
# These read the step's state and mask from `carried.current()`.
_FOR_STATE = (recurrence, recurrent_layers, indexers, ngrams)


def make_traceable(model: torch.nn.Module, carrying: bool) -> None:
    """It is `carrying` if its state is more than keys and values."""
    for module in _FOR_ALL + _FOR_STATE * carrying:
        module.patch(model)
