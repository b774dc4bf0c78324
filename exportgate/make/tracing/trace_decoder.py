"""The stage of a causal decoder: one graph that serves the prompt and every later step."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from exportgate.core.errors import GateError
from exportgate.graphs.ports import PRESENT
from exportgate.make.patches import apply_common_patches, apply_state_patches
from exportgate.make.patches.tracing_cache import TracingCache
from exportgate.make.tracing.cache_ports import (
    EXTRA_PAST,
    decoder_axes,
    dynamic_caches,
    example_past,
    has_cache,
    split_inputs,
    total_length_axis,
)
from exportgate.make.tracing.traceable import (
    EXAMPLE_BATCH,
    FreeAxes,
    Traceable,
    TraceRequest,
    make_traceable,
    static_sizes,
)
from exportgate.pipelines.calling import (
    Output,
    Tensors,
    cached_tensors,
    decode,
    first_step,
    has_other_layers,
)
from exportgate.pipelines.facts import BATCH, LENGTH
from exportgate.pipelines.pipeline import EMBEDS

# The length of the call that shows which state a model has.
_DISCOVERY_LENGTH = 3


def decoder_stages(request: TraceRequest) -> dict[str, Traceable]:
    """Return the one stage of a decoder-only pipeline, by its role."""
    step, example = prepare_causal_step(request)
    decoder, _outputs = make_traceable(request.model, step, example, lambda port: causal_axes(request, port))
    return {"model": decoder}


@dataclass(frozen=True)
class CausalStep:
    """One step of a causal model, as a function from its graph's inputs to its graph's outputs."""

    # Which hidden state is an output, in a graph that is to be split from its head.
    hidden_layer: int | None
    # The number of layers of a model that is traced with a `TracingCache`; 0 if it has only keys and values.
    tracing_cache_layers: int

    def __call__(self, model: PreTrainedModel, inputs: Tensors) -> Tensors:
        """Return the logits, and then either the state after the step or the hidden states."""
        feeds, past = split_inputs(inputs)
        if "attention_mask" not in feeds:
            feeds["attention_mask"] = torch.ones_like(feeds["input_ids"])
        if self.tracing_cache_layers:
            output, present = self._with_tracing_cache(model, feeds, past)
        else:
            output, present = self._with_dynamic_cache(model, feeds, past)

        outputs = {"logits": output.logits}
        if self.hidden_layer is None:
            for name, tensor in present.items():
                outputs[PRESENT + name] = tensor
        else:
            outputs["hidden"] = output.hidden_states[self.hidden_layer].clone()
            outputs["full_hidden"] = output.hidden_states[-1]
        return outputs

    def _with_tracing_cache(self, model: PreTrainedModel, feeds: Tensors, past: Tensors) -> tuple[Output, Tensors]:
        tokens = feeds[EMBEDS] if EMBEDS in feeds else feeds["input_ids"]
        cache = TracingCache(past, feeds["attention_mask"], tokens.shape[1], self.tracing_cache_layers)
        with cache.activated():
            output = decode(model, feeds, cache, use_cache=True, hidden=self.hidden_layer is not None)
        return output, {name: cache.present[name] for name in past}

    def _with_dynamic_cache(self, model: PreTrainedModel, feeds: Tensors, past: Tensors) -> tuple[Output, Tensors]:
        cache = None
        if past:
            cache, _cross_attention = dynamic_caches(past)
        output = decode(model, feeds, cache, use_cache=cache is not None, hidden=self.hidden_layer is not None)
        return output, cached_tensors(cache)


def prepare_causal_step(request: TraceRequest) -> tuple[CausalStep, dict[str, torch.Tensor]]:
    """Apply the export patches that a causal model needs, and return its step with an example of the step's inputs."""
    model = request.model
    assert request.facts.decoder
    layers = request.facts.decoder.layers
    first = first_step(model)
    has_other_state = request.facts.decoder.replaces_state or has_other_layers(first.cache)
    apply_common_patches(model)
    if has_other_state:
        apply_state_patches(model)

    hidden_layer = None
    if "hidden" in request.traits.outputs:
        hidden_layer = _hidden_layer(layers, request.traits.layer)

    shape = request.traits.static_shape or (EXAMPLE_BATCH, request.length)
    batch, length = static_sizes(shape, (BATCH, LENGTH)).values()
    past_length = length + EXTRA_PAST if has_cache(request) else 0
    example = {"input_ids": torch.ones(batch, length, dtype=torch.long)}
    # A graph that is to be split takes only the tokens.
    if hidden_layer is None:
        example["attention_mask"] = torch.ones(batch, past_length + length, dtype=torch.long)
        example["position_ids"] = torch.arange(past_length, past_length + length).repeat(batch, 1)
    if has_cache(request):
        state = _patched_state(model, layers) if has_other_state else cached_tensors(first.cache)
        example |= example_past(state, batch, past_length)
    return CausalStep(hidden_layer, layers if has_other_state else 0), example


def causal_axes(request: TraceRequest, port: str) -> FreeAxes:
    """Return the free axes of one of a causal decoder's inputs or outputs."""
    if request.traits.static_shape:
        return {}
    if port == "attention_mask" and has_cache(request):
        return {0: BATCH, 1: total_length_axis(LENGTH)}
    return decoder_axes(port, LENGTH)


def _hidden_layer(layers: int, chosen: int | None) -> int:
    """Return the number of the hidden state to output: the `chosen` one, or else that of the last layer but one."""
    if not layers:
        raise GateError("Splitting needs a transformers model, which can return its hidden states. Use onnx-nocache.")
    if chosen is None:
        return layers - 1
    if not -layers - 1 <= chosen <= layers:
        raise GateError(f"layer = {chosen} is out of range. This model has hidden states 0 to {layers}.")
    return chosen


def _patched_state(model: PreTrainedModel, layers: int) -> Tensors:
    """Return the state that the patched model leaves after one call with no past, in the order of its layers."""
    ones = torch.ones(EXAMPLE_BATCH, _DISCOVERY_LENGTH, dtype=torch.long)
    cache = TracingCache({}, ones, _DISCOVERY_LENGTH, layers)
    with cache.activated():
        decode(model, {"input_ids": ones, "attention_mask": ones}, cache, use_cache=True)
    names = sorted(cache.present, key=lambda name: int(name.partition(".")[0]))
    return {name: cache.present[name] for name in names}
