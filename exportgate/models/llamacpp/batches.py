"""Turns padded rows into the engine's batches, which have no padding, and their results back into rows."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from exportgate.core.arrays import Array
from exportgate.llamacpp.engine import Batch, ContextOptions, EngineContext


def without_padding(ids: Array, positions: Array, real: Array, sequences: Array, wanted: Array) -> Batch:
    """Return the `real` tokens of some rows, row after row. `sequences` has the engine's number for each row."""
    rows, _ = np.nonzero(real)
    return Batch(ids[real], positions[real], sequences[rows], wanted[real])


def by_position(real: Array, wanted: Array, output_of: Callable[[int], Array], width: int) -> Array:
    """Return the output of each `wanted` token of a batch as [rows, columns, width], with zeros everywhere else."""
    outputs = np.zeros((*real.shape, width), np.float32)
    for index, (row, column) in enumerate(np.argwhere(real)):
        if wanted[row, column]:
            outputs[row, column] = output_of(index)
    return outputs


def layers_by_position(context: EngineContext, real: Array) -> dict[str, Array]:
    """Return each layer's output for the latest batch, under the name that the engine gives it.

    The engine may take the tokens of several rows in another order, so there are none unless the batch has one row.
    """
    if real.any(axis=1).sum() != 1:
        return {}
    outputs = {}
    for layer, values in context.layer_outputs().items():
        if values.size % real.sum() == 0:
            by_token = values.reshape(real.sum(), -1)
            outputs[layer_name(layer)] = by_position(real, real, by_token.__getitem__, by_token.shape[1])
    return outputs


def layer_name(layer: int) -> str:
    """Return the engine's name for the output of a layer."""
    return f"l_out-{layer}"


def context_size(tokens: int, least: int) -> int:
    """Return the size of a context with room for so many tokens. It is a power of two, so few sizes ever occur."""
    return int(2 ** math.ceil(math.log2(max(tokens, least))))


def settings_of(options: ContextOptions) -> Mapping[str, str]:
    """Return what takes effect under these options, as `Session.settings` gives it."""
    return {
        "device": "cpu",
        "cache": "fp32" if options.exact else "fp16",
        "flash_attention": "off" if options.exact else "auto",
    }
