"""Each stage in PyTorch, whichever arguments a model's forward takes. The reference and the tracer both call these."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass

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
# Recurrent models that keep their state outside the layers of a cache.
_OWN_STATE = ("minimax", "recurrent_gemma", "rwkv", "xlstm")
_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer, cache_utils.DummyLayer)


@dataclass(frozen=True)
class Output:
    logits: torch.Tensor
    cache: Cache | None = None
    hidden_states: tuple[torch.Tensor, ...] = ()


def encoder_of(pipeline: Pipeline, model: PreTrainedModel) -> PreTrainedModel:
    return model.get_encoder() if pipeline.decoder else model


def encoder_inputs(pipeline: Pipeline, model: PreTrainedModel) -> list[str]:
    """A model with one kind of segment takes token_type_ids only to add the same vector to every token."""
    assert pipeline.encoder
    accepted = inspect.signature(encoder_of(pipeline, model).forward).parameters
    segments = getattr(model.config, "type_vocab_size", 0) > 1
    return [name for name in pipeline.encoder.inputs if name in accepted and (segments or name != "token_type_ids")]


def encode_all(pipeline: Pipeline, model: PreTrainedModel, feeds: Tensors) -> Tensors:
    outputs: Tensors = encoder_of(pipeline, model)(**feeds, return_dict=True)
    return outputs


def encode(pipeline: Pipeline, model: PreTrainedModel, feeds: Tensors) -> torch.Tensor:
    return encode_all(pipeline, model, feeds)[pipeline.stages[0].output]


def ignored_inputs(model: PreTrainedModel) -> tuple[str, ...]:
    """Those that `decode` cannot pass to a causal model. They are among its facts, so that no check rests on them."""
    return tuple(name for name in ("attention_mask", "position_ids") if name not in _accepted(model))


def decode(
    model: PreTrainedModel, feeds: Tensors, cache: Cache | None, use_cache: bool, hidden: bool = False
) -> Output:
    """One step. `feeds` have the names of a decoder's ports."""
    ids = feeds.get("input_ids")
    if (states := feeds.get("encoder_hidden_states")) is not None:
        masks = {"attention_mask": feeds["encoder_attention_mask"]} if "encoder_attention_mask" in feeds else {}
        encoded = BaseModelOutput(last_hidden_state=states)
        result = model(encoder_outputs=encoded, decoder_input_ids=ids, cache=cache, use_cache=use_cache, **masks)
        return Output(result.logits, result.cache)
    accepted = _accepted(model)
    # RWKV has a name of its own for its cache, and RecurrentGemma fills one that it is given but returns none.
    kind = getattr(getattr(model, "config", None), "model_type", None)
    names, silent = ("state",) if kind == "rwkv" else _CACHE_NAMES, kind == "recurrent_gemma" and use_cache
    cache_name = next((name for name in names if name in accepted), "")
    cache = transformers.DynamicCache(config=model.config) if silent and cache is None else cache
    offered = {**feeds, "input_ids": None, "use_cache": use_cache, "output_hidden_states": hidden, cache_name: cache}
    result = model(ids, **{name: value for name, value in offered.items() if name in accepted and value is not None})
    if isinstance(result, torch.Tensor | tuple):
        return Output(result if isinstance(result, torch.Tensor) else result[0])
    values = result if isinstance(result, dict) else vars(result)
    kept = next((values[name] for name in names if values.get(name) is not None), cache if silent else None)
    return Output(values["logits"], kept if cache_name else None, values.get("hidden_states") or ())


@torch.no_grad()
def first_step(model: PreTrainedModel, states: torch.Tensor | None = None) -> Output:
    """A short call, which shows the width of the logits and the kind of cache."""
    ids = torch.tensor([[1, 2]])
    feeds = {"attention_mask": torch.ones_like(ids)} if states is None else {"encoder_hidden_states": states[:1]}
    return decode(model, {"input_ids": ids, **feeds}, None, use_cache=True)


def replaces_state(model: PreTrainedModel) -> bool:
    """Whether it has convolution or recurrent state."""
    own = getattr(getattr(model, "config", None), "model_type", None) in _OWN_STATE
    return own or any(hasattr(layer, "conv_states") for layer in _layers(first_step(model).cache))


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
    """Whether some hold more than keys and values."""
    return any(type(layer) not in _PLAIN_LAYERS for layer in _layers(cache))


def cached_tensors(cache: Cache | None, cross: bool = False) -> dict[str, torch.Tensor]:
    """By names such as "0.key" and "1.conv_state"; with `cross`, "0.decoder.key" and "0.encoder.key"."""
    if cross and cache is not None:
        sides = {".decoder.": cache.self_attention_cache, ".encoder.": cache.cross_attention_cache}
        return {k.replace(".", side): v for side, part in sides.items() for k, v in cached_tensors(part).items()}
    found: dict[str, torch.Tensor | None] = {}
    for index, layer in enumerate(_layers(cache)):
        found |= {slot(index, part): getattr(layer, f"{part}s", None) for part in ("key", "value")}
        for kind in (CONV, RECURRENT):
            found |= {slot(index, kind, number): each for number, each in getattr(layer, f"{kind}s", {}).items()}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _layers(cache: Cache | None) -> list[object]:
    return getattr(getattr(cache, "self_attention_cache", cache), "layers", [])


def _accepted(model: PreTrainedModel) -> set[str]:
    names = set(inspect.signature(model.forward).parameters)
    passed_on = isinstance(model, transformers.PreTrainedModel) and "kwargs" in names
    return names | {"output_hidden_states", "use_cache"} if passed_on else names
