"""Each stage in PyTorch, whichever arguments a model's forward takes. The reference and the tracer both call these."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import Cache, PreTrainedModel, cache_utils
from transformers.modeling_outputs import BaseModelOutput

from exportgate.graphs.ports import CONV, RECURRENT, slot
from exportgate.pipelines.pipeline import Pipeline

Tensors = Mapping[str, torch.Tensor]
# A stage, from its ports' inputs to their outputs.
Function = Callable[[PreTrainedModel, Tensors], Tensors]
# transformers 5.27 renames `past_key_values` to `cache`; models with code of their own keep the older names.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_RWKV_CACHE_NAMES = ("state",)
# Recurrent models that keep their state outside the layers of a cache.
_OWN_STATE = ("minimax", "recurrent_gemma", "rwkv", "xlstm")
_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer, cache_utils.DummyLayer)


@dataclass(frozen=True)
class Output:
    """What one step of a decoder gives."""

    logits: torch.Tensor
    cache: Cache | None = None
    hidden_states: tuple[torch.Tensor, ...] = ()


def encoder_of(pipeline: Pipeline, model: PreTrainedModel) -> PreTrainedModel:
    """Return the part of a model that the pipeline's encoder stage runs."""
    return model.get_encoder() if pipeline.decoder else model


def encoder_inputs(pipeline: Pipeline, model: PreTrainedModel) -> list[str]:
    """Return those of the encoder stage's inputs that this model reads."""
    assert pipeline.encoder
    accepted = set(inspect.signature(encoder_of(pipeline, model).forward).parameters)
    if getattr(model.config, "type_vocab_size", 0) <= 1:
        # A model with one kind of segment takes token_type_ids only to add the same vector to every token.
        accepted.discard("token_type_ids")
    return [name for name in pipeline.encoder.inputs if name in accepted]


def encode_all(pipeline: Pipeline, model: PreTrainedModel, feeds: Tensors) -> Tensors:
    """Run the encoder, and return all its outputs."""
    outputs: Tensors = encoder_of(pipeline, model)(**feeds, return_dict=True)
    return outputs


def encode(pipeline: Pipeline, model: PreTrainedModel, feeds: Tensors) -> torch.Tensor:
    """Run the encoder, and return its main output."""
    return encode_all(pipeline, model, feeds)[pipeline.stages[0].output]


def ignored_inputs(model: PreTrainedModel) -> tuple[str, ...]:
    """Return the inputs that `decode` cannot pass to a causal model, so that no check rests on them."""
    accepted = _accepted_arguments(model)
    return tuple(name for name in ("attention_mask", "position_ids") if name not in accepted)


def decode(
    model: PreTrainedModel, feeds: Tensors, cache: Cache | None, use_cache: bool, hidden: bool = False
) -> Output:
    """Run one step of a decoder. `feeds` have the names of its ports, and `hidden` asks for every layer's states."""
    if feeds.get("encoder_hidden_states") is not None:
        return _decode_after_encoder(model, feeds, cache, use_cache)
    return _decode_causal(model, feeds, cache, use_cache, hidden)


@torch.no_grad()
def first_step(model: PreTrainedModel, states: torch.Tensor | None = None) -> Output:
    """Return the output of a short call, which shows the width of the logits and the kind of cache."""
    ids = torch.tensor([[1, 2]])
    feeds = {"input_ids": ids}
    if states is None:
        feeds["attention_mask"] = torch.ones_like(ids)
    else:
        feeds["encoder_hidden_states"] = states[:1]
    return decode(model, feeds, None, use_cache=True)


def replaces_state(model: PreTrainedModel, first: Output) -> bool:
    """Return whether a model has convolution or recurrent state, given its `first_step`."""
    if _model_type(model) in _OWN_STATE:
        return True
    return any(hasattr(layer, "conv_states") for layer in _layers(first.cache))


def recomputes_cache(model: PreTrainedModel) -> bool:
    """Return whether the model's `generate()` drops its cache when a sequence grows past the RoPE switch.

    In transformers 5.27 phi3, phimoe and phi4_multimodal do, as do copies of their code in checkpoints. Any other
    model with LongRoPE goes on with the keys that it has.
    """
    prepare = getattr(type(model), "prepare_inputs_for_generation", None)
    if prepare is None:
        return False
    return "original_max_position_embeddings" in inspect.unwrap(prepare).__code__.co_names


def has_other_layers(cache: Cache | None) -> bool:
    """Return whether some layers of a cache hold more than keys and values."""
    return any(type(layer) not in _PLAIN_LAYERS for layer in _layers(cache))


def cached_tensors(cache: Cache | None, cross: bool = False) -> dict[str, torch.Tensor]:
    """Return a cache's tensors by names such as "0.key" and "1.conv_state".

    With `cross`, it is an encoder-decoder's cache, and the names are such as "0.decoder.key" and "0.encoder.key".
    """
    if cross and cache is not None:
        return _of_side("decoder", cache.self_attention_cache) | _of_side("encoder", cache.cross_attention_cache)
    found: dict[str, torch.Tensor | None] = {}
    for index, layer in enumerate(_layers(cache)):
        found[slot(index, "key")] = getattr(layer, "keys", None)
        found[slot(index, "value")] = getattr(layer, "values", None)
        for kind in (CONV, RECURRENT):
            for number, state in getattr(layer, f"{kind}s", {}).items():
                found[slot(index, kind, number)] = state
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _decode_after_encoder(model: PreTrainedModel, feeds: Tensors, cache: Cache | None, use_cache: bool) -> Output:
    masks = {}
    if "encoder_attention_mask" in feeds:
        masks["attention_mask"] = feeds["encoder_attention_mask"]
    result = model(
        encoder_outputs=BaseModelOutput(last_hidden_state=feeds["encoder_hidden_states"]),
        decoder_input_ids=feeds.get("input_ids"),
        cache=cache,
        use_cache=use_cache,
        **masks,
    )
    return Output(result.logits, result.cache)


def _decode_causal(
    model: PreTrainedModel, feeds: Tensors, cache: Cache | None, use_cache: bool, hidden: bool
) -> Output:
    accepted = _accepted_arguments(model)
    cache_names = _RWKV_CACHE_NAMES if _model_type(model) == "rwkv" else _CACHE_NAMES
    cache_argument = next((name for name in cache_names if name in accepted), "")
    # RecurrentGemma fills a cache that it is given, and returns none.
    fills_in_place = _model_type(model) == "recurrent_gemma" and use_cache
    if fills_in_place and cache is None:
        cache = transformers.DynamicCache(config=model.config)

    offered: dict[str, Any] = {**feeds, "use_cache": use_cache, "output_hidden_states": hidden, cache_argument: cache}
    # The ids go by position, since a model with code of its own may have another name for them.
    ids = offered.pop("input_ids", None)
    result = model(ids, **{name: value for name, value in offered.items() if name in accepted and value is not None})

    if isinstance(result, torch.Tensor):
        return Output(result)
    if isinstance(result, tuple):
        return Output(result[0])
    outputs = result if isinstance(result, dict) else vars(result)
    caches = [outputs[name] for name in cache_names if outputs.get(name) is not None]
    if fills_in_place:
        caches.append(cache)
    next_cache = caches[0] if caches and cache_argument else None
    return Output(outputs["logits"], next_cache, outputs.get("hidden_states") or ())


def _of_side(side: str, cache: Cache) -> dict[str, torch.Tensor]:
    """Return a cache's tensors with "decoder" or "encoder" after the layer's number in each name."""
    return {name.replace(".", f".{side}."): tensor for name, tensor in cached_tensors(cache).items()}


def _model_type(model: PreTrainedModel) -> str | None:
    """Return the type in the model's config. A plain module may have no config."""
    return getattr(getattr(model, "config", None), "model_type", None)


def _layers(cache: Cache | None) -> list[object]:
    own_cache = getattr(cache, "self_attention_cache", cache)
    return getattr(own_cache, "layers", [])


def _accepted_arguments(model: PreTrainedModel) -> set[str]:
    names = set(inspect.signature(model.forward).parameters)
    if isinstance(model, transformers.PreTrainedModel) and "kwargs" in names:
        # transformers' models read these from their keyword arguments.
        names |= {"output_hidden_states", "use_cache"}
    return names
