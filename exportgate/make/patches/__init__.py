"""Export patches: replacements for the parts of a transformers model that no fixed graph can follow.

A patch changes transformers for the whole process, so only a worker that makes an export applies one. The reference
never runs with a patch. Each of these files has a `patch(model)`, which leaves alone a model that it is not for:

- `experts.py`: mixture-of-experts layers.
- `masks.py`: models whose attention mask depends on their cache.
- `rope.py`: RoPE that is written with complex numbers.
- `recurrence.py`: the convolution and scans that hybrid models share.
- `recurrent_layers.py`: recurrent layers that only one model has.
- `indexers.py`: attention in which an indexer chooses the keys.
- `ngrams.py`: Qwen4's n-gram embedding.
- `vision.py`: vision encoders that loop over their images in Python.

`tracing_cache.py` holds the state that patched layers read and write. `model_parts.py` finds what a patch replaces.

A new patch is called from one of the two functions below. Only `vision.py` is not: `tracing/trace_vision_language.py`
applies it. Throughout, a *step* is one call of a decoder, and a *column* is a token or a padded place in a row.
"""

import torch

from exportgate.make.patches import experts, indexers, masks, ngrams, recurrence, recurrent_layers, rope


def apply_common_patches(model: torch.nn.Module) -> None:
    """Apply the patches that any model may need, whatever its cache holds."""
    experts.patch(model)
    masks.patch(model)
    rope.patch(model)


def apply_state_patches(model: torch.nn.Module) -> None:
    """Apply the patches for a model whose state is more than keys and values.

    The model can then be called only with a `TracingCache` that is active.
    """
    recurrence.patch(model)
    recurrent_layers.patch(model)
    indexers.patch(model)
    ngrams.patch(model)
