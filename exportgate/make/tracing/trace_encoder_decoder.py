"""The stages of an encoder-decoder pipeline.

With a cache, cross-attention's keys and values are a graph of their own between the two, so that no layer is in two
graphs. Without one, the decoder takes the encoder's states.
"""

from functools import partial

import torch
from transformers import EncoderDecoderCache, PreTrainedModel

from exportgate.graphs.ports import PRESENT, is_cross
from exportgate.make.patches import apply_common_patches
from exportgate.make.tracing.cache_ports import (
    EXTRA_PAST,
    decoder_axes,
    dynamic_caches,
    example_past,
    has_cache,
    split_inputs,
)
from exportgate.make.tracing.trace_encoder import encoder_stage
from exportgate.make.tracing.traceable import EXAMPLE_BATCH, FreeAxes, Traceable, TraceRequest, make_traceable
from exportgate.pipelines.calling import Tensors, cached_tensors, decode, first_step
from exportgate.pipelines.facts import BATCH, EncoderFacts


def encoder_decoder_stages(request: TraceRequest) -> dict[str, Traceable]:
    """Return the encoder, cross-attention's keys and values if there is a cache, and the decoder, by their roles."""
    model = request.model
    assert request.facts.encoder
    free_axes = partial(_free_axes, request.facts.encoder)
    apply_common_patches(model)
    encoder, states = encoder_stage(request)
    stages = {"encoder": encoder}

    example = {"input_ids": torch.ones(EXAMPLE_BATCH, request.length, dtype=torch.long)}
    if "attention_mask" in encoder.example:
        example["encoder_attention_mask"] = encoder.example["attention_mask"].clone()
    if has_cache(request):
        stages["cross"], _ = make_traceable(model, _cross_attention, {"encoder_hidden_states": states}, free_axes)
        state = cached_tensors(first_step(model, states).cache, cross=True)
        example |= example_past(state, EXAMPLE_BATCH, request.length + EXTRA_PAST)
        step = partial(_cached_step, states.shape[-1])
        stages["model"], _ = make_traceable(model, step, example, free_axes)
    else:
        example["encoder_hidden_states"] = states
        stages["model"], _ = make_traceable(model, _uncached_step, example, free_axes)
    return stages


def _free_axes(encoder: EncoderFacts, port: str) -> FreeAxes:
    """Return the free axes of a port of the decoder, or of the graph for cross-attention."""
    if is_cross(port):
        encoder_axis = 2
    elif port.startswith("encoder_"):
        encoder_axis = 1
    else:
        return decoder_axes(port, "decoder_sequence_length")
    # An encoder of images or recordings always gives as many states.
    if not encoder.reads_tokens:
        return {0: BATCH}
    return {0: BATCH, encoder_axis: "encoder_sequence_length"}


def _cross_attention(model: PreTrainedModel, inputs: Tensors) -> Tensors:
    """Return cross-attention's keys and values. The decoder takes a step, and the tracer drops all the rest of it."""
    cache = EncoderDecoderCache(*dynamic_caches({}))
    ids = torch.ones(inputs["encoder_hidden_states"].shape[0], 1, dtype=torch.long)
    decode(model, {"input_ids": ids, **inputs}, cache, use_cache=True)
    return {port: tensor for port, tensor in _present(cache).items() if is_cross(port)}


def _cached_step(states_width: int, model: PreTrainedModel, inputs: Tensors) -> Tensors:
    """Return the logits, and self-attention's keys and values after the step."""
    feeds, past = split_inputs(inputs)
    # With its keys and values in the cache, cross-attention reads only the shape of the encoder's states.
    keys = past["0.encoder.key"]
    feeds["encoder_hidden_states"] = torch.zeros(keys.shape[0], keys.shape[2], states_width)
    cache = EncoderDecoderCache(*dynamic_caches(past))
    output = decode(model, feeds, cache, use_cache=True)
    grown = {port: tensor for port, tensor in _present(cache).items() if not is_cross(port)}
    return {"logits": output.logits, **grown}


def _uncached_step(model: PreTrainedModel, inputs: Tensors) -> Tensors:
    return {"logits": decode(model, inputs, None, use_cache=False).logits}


def _present(cache: EncoderDecoderCache) -> Tensors:
    """Return the cache's tensors by the names of their output ports."""
    return {PRESENT + name: tensor for name, tensor in cached_tensors(cache, cross=True).items()}
