"""Functions that an export may have baked in after an output."""

import numpy as np

from exportgate.core.arrays import Array

TRANSFORMS = ("sigmoid", "softmax", "log_softmax", "l2")
# A runtime's sigmoid is right to about 1e-7, so this is added to p and to 1 - p before their logs are taken.
_EASING = 1e-3
# Smaller probabilities are lost in fp32.
_LEAST_PROBABILITY = 1e-30
# The epsilon of torch.nn.functional.normalize.
_LEAST_NORM = 1e-12


def transformed(name: str, values: Array) -> Array:
    """Return the values after one of TRANSFORMS, worked out along the last axis in fp64."""
    values = values.astype(np.float64)
    if name == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -values)))
    if name == "l2":
        norms = np.linalg.norm(values, axis=-1, keepdims=True)
        return np.asarray(values / np.maximum(norms, _LEAST_NORM))
    shifted = values - values.max(-1, keepdims=True)
    log_probabilities = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    if name == "softmax":
        return np.asarray(np.exp(log_probabilities))
    return np.asarray(log_probabilities)


def as_logits(name: str, values: Array) -> Array:
    """Return the output of one of TRANSFORMS on the scale of logits, since probabilities near 0 or 1 hide errors."""
    with np.errstate(all="ignore"):
        if name == "sigmoid":
            return np.asarray(np.log(values + _EASING) - np.log(1 - values.astype(np.float64) + _EASING))
        if name == "softmax":
            # A negative probability must not pass for a small one.
            floored = np.where(values < 0, np.nan, np.maximum(values, _LEAST_PROBABILITY))
            return np.asarray(np.log(floored))
    if name == "log_softmax":
        return np.asarray(np.maximum(values, np.log(_LEAST_PROBABILITY)))
    return values
