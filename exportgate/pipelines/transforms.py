"""Functions that an export may have baked in after an output."""

import numpy as np

from exportgate.core.arrays import Array

TRANSFORMS = ("sigmoid", "softmax", "log_softmax", "l2")
# A runtime's sigmoid is right to about 1e-7, so its inverse is eased this far from 0 and 1.
_EASING = 1e-3
# Smaller probabilities are lost in fp32.
_LEAST = 1e-30


def transformed(name: str, values: Array) -> Array:
    """Along the last axis, in fp64."""
    values = values.astype(np.float64)
    if name == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -values)))
    if name == "l2":
        return np.asarray(values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), 1e-12))
    logs = values - values.max(-1, keepdims=True)
    logs -= np.log(np.exp(logs).sum(-1, keepdims=True))
    return np.asarray(np.exp(logs) if name == "softmax" else logs)


def as_logits(name: str, values: Array) -> Array:
    """Back on a scale where an error shows. Between probabilities near 0 or 1, a wrong logit would not."""
    with np.errstate(all="ignore"):
        if name == "sigmoid":
            return np.asarray(np.log(values + _EASING) - np.log(1 - values.astype(np.float64) + _EASING))
        if name == "softmax":
            # A negative probability must not pass for a small one.
            return np.asarray(np.log(np.where(values < 0, np.nan, np.maximum(values, _LEAST))))
    return np.maximum(values, np.log(_LEAST)) if name == "log_softmax" else values
