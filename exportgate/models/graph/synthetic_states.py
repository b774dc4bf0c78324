"""Stands in for an encoder's output, so that the decoder after it can be checked alone."""

import numpy as np

from exportgate.core.arrays import Array
from exportgate.models.graph.loaded_graphs import Feeds
from exportgate.pipelines.facts import EncoderFacts
from exportgate.pipelines.items import content_seed
from exportgate.pipelines.probe import Probe

# Brings the sum of two standard normal draws back to a spread of 1.
_TWO_DRAWS_SCALE = 0.5**0.5


def synthetic_states(facts: EncoderFacts, probe: Probe, feeds: Feeds) -> Array:
    """Return random states [batch, positions, channels] with the mean and spread of the real encoder's channels.

    Each row is seeded by its item, so both sides of a comparison get the same.
    """
    mean, spread = np.array(facts.channels, np.float32)
    channels = len(mean)
    if "attention_mask" in feeds:
        real = feeds["attention_mask"] > 0
    else:
        real = np.ones((probe.batch, facts.output_shape[0]), bool)

    # What is under the padding is far from zero too, so that a decoder which reads it goes wrong.
    states = np.tile(mean + spread, (*real.shape, 1))
    for row, item in enumerate(probe.items):
        generator = np.random.RandomState(content_seed(item))
        noise = generator.standard_normal((real[row].sum(), channels))
        # One shift for the whole row, or attention would average the noise away and all sources look alike.
        shift = generator.standard_normal(channels)
        states[row, real[row]] = mean + spread * (noise + shift) * _TWO_DRAWS_SCALE
    return states
