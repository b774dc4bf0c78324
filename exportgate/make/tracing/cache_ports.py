"""A decoder's cache as the ports of its graph: their examples, their free axes, and the way from them to a cache."""

import torch
import transformers

from exportgate.core.errors import GateError
from exportgate.graphs.ports import PAST, PRESENT, is_cross, is_replaced
from exportgate.make.tracing.traceable import FreeAxes, TraceRequest
from exportgate.pipelines.calling import Tensors
from exportgate.pipelines.facts import BATCH

# How much longer an example's past is than its step, so that torch.export does not take the two lengths to be one.
EXTRA_PAST = 2


def has_cache(request: TraceRequest) -> bool:
    """Return whether the decoder's graph is to have ports for a cache."""
    assert request.facts.decoder
    return bool(request.traits.cache and not request.traits.static_shape and request.facts.decoder.incremental)


def example_past(state: Tensors, batch: int, past_length: int) -> dict[str, torch.Tensor]:
    """Return zeros for each input of a cache. `state` is what some step left there, by names such as "0.key"."""
    if not state:
        raise GateError(
            "This model keeps its state in a way of its own, so it has no graph with a cache. Use onnx-nocache."
        )
    example = {}
    for name, tensor in state.items():
        port = PAST + name
        shape = [batch, *tensor.shape[1:]]
        if not is_cross(port) and not is_replaced(name):
            shape[2] = past_length
        example[port] = tensor.new_zeros(*shape)
    return example


def decoder_axes(port: str, length_axis: str) -> FreeAxes:
    """Return the free axes of a port that holds the step's tokens or the decoder's own state."""
    if not port.startswith((PAST, PRESENT)):
        return {0: BATCH, 1: length_axis}
    if is_replaced(port):
        return {0: BATCH}
    if port.startswith(PAST):
        return {0: BATCH, 2: f"past_{length_axis}"}
    return {0: BATCH, 2: total_length_axis(length_axis)}


def total_length_axis(length_axis: str) -> str:
    """Return the name of an axis that covers the past and the step."""
    return f"past_{length_axis} + {length_axis}"


def split_inputs(inputs: Tensors) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """Return the inputs of the step itself, and the past by names such as "0.key"."""
    feeds = {}
    past = {}
    for name, tensor in inputs.items():
        if name.startswith(PAST):
            past[name.removeprefix(PAST)] = tensor
        else:
            feeds[name] = tensor
    return feeds, past


def dynamic_caches(past: Tensors) -> tuple[transformers.DynamicCache, transformers.DynamicCache]:
    """Return the keys and values of `past` as transformers' caches, for self-attention and for cross-attention.

    A cache that is made without a config keeps every column in every layer, so one graph serves any length.
    """
    self_attention = transformers.DynamicCache()
    cross_attention = transformers.DynamicCache()
    for name, keys in past.items():
        if not name.endswith(".key"):
            continue
        values = past[name.removesuffix("key") + "value"]
        layer = int(name.partition(".")[0])
        if is_cross(PAST + name):
            cross_attention.update(keys, values, layer)
            # update() has joined them to an empty tensor, which would be a copy in every step.
            cross_attention.layers[layer].keys = keys
            cross_attention.layers[layer].values = values
        else:
            self_attention.update(keys, values, layer)
    return self_attention, cross_attention
