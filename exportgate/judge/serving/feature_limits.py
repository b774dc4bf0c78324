"""Holds what a client makes of an image or a recording against what the source's processor makes of it."""

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.measure import Measure, Metric
from exportgate.models.base import Features

_LARGEST = Metric("feature_error")
_MEAN = Metric("mean_feature_error")
# In levels of 255. Pillow and torchvision each round to a level after resizing along each of the two axes.
_IMAGE_LIMITS = {_LARGEST: 2.5, _MEAN: 0.5}
# In the features' own units. An FFT in fp32 is least exact in the bins that are far quieter than the loudest.
_SOUND_LIMITS = {_LARGEST: 5e-3, _MEAN: 1e-4}


def image_measures(served: Features, expected: Array, level: float) -> list[Measure]:
    """Return the errors in an image's features, with their limits.

    `level` is how far the source's features move when every pixel is one level brighter.
    """
    errors = np.abs(served.values - expected) / level
    return _measures(errors, _IMAGE_LIMITS, "in levels of 255; what rounding in a resize explains")


def sound_measures(served: Features, expected: Array) -> list[Measure]:
    """Return the errors in a recording's features, with their limits."""
    return _measures(np.abs(served.values - expected), _SOUND_LIMITS, "what an FFT in fp32 explains")


def _measures(errors: Array, limits: dict[Metric, float], basis: str) -> list[Measure]:
    values = {_LARGEST: errors.max(), _MEAN: errors.mean()}
    return [Measure(metric, float(values[metric]), limit, basis) for metric, limit in limits.items()]
