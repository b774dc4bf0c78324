"""One way to call any causal language model in PyTorch, whichever arguments its forward takes."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import cache_utils

from exportgate.core.errors import GateError
from exportgate.sources import loading
from exportgate.sources.checkpoint import Checkpoint

# transformers 5.27 renames `past_key_values` to `cache`; models with code of their own keep the older names.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer, cache_utils.DummyLayer)


@dataclass(frozen=True)
class Output:
    logits: torch.Tensor
    cache: Any
    hidden_states: Any


def load_model(checkpoint: Checkpoint) -> Any:
    if not checkpoint.model_class:
        config = loading.load_config(checkpoint)
        classes = config.architectures or []
        own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
        causal = own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        # An encoder loads as a causal model too, but goes on reading in both directions.
        encoder = getattr(config, "is_decoder", True) is False and not any("CausalLM" in name for name in classes)
        if not causal or config.is_encoder_decoder or encoder:
            kind = classes[0] if classes else config.model_type
            raise GateError(f"{kind} is not a causal language model. Remove `task`, or name the one that it has.")
    return loading.load_model(checkpoint, "AutoModelForCausalLM")


def call(model: Any, ids: torch.Tensor, cache: Any = None, **offered: Any) -> Output:
    """Pass the model those of `offered` that it takes."""
    accepted = set(inspect.signature(model.forward).parameters)
    if isinstance(model, transformers.PreTrainedModel) and "kwargs" in accepted:
        accepted |= {"output_hidden_states", "use_cache"}
    arguments = {name: value for name, value in offered.items() if name in accepted and value is not None}
    cache_name = next((name for name in _CACHE_NAMES if name in accepted), None)
    if cache_name and cache is not None:
        arguments[cache_name] = cache
    result = model(ids, **arguments)
    if isinstance(result, torch.Tensor | tuple):
        return Output(result if isinstance(result, torch.Tensor) else result[0], None, None)
    values = result if isinstance(result, dict) else vars(result)
    kept = next((values[name] for name in _CACHE_NAMES if values.get(name) is not None), None)
    return Output(values["logits"], kept if cache_name else None, values.get("hidden_states"))


def cached_tensors(cache: Any) -> dict[str, torch.Tensor]:
    """Keys and values by names such as "0.key". Empty if the cache holds anything else."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
    if not all(type(layer) in _PLAIN_LAYERS for layer in layers):
        return {}
    return {
        f"{index}.{part}": tensor
        for index, layer in enumerate(layers)
        if getattr(layer, "keys", None) is not None
        for part, tensor in (("key", layer.keys), ("value", layer.values))
    }


@torch.no_grad()
def first_call(model: Any) -> Output:
    """A short call, which shows the width of the logits and the kind of cache."""
    ids = torch.tensor([[1, 2]])
    return call(model, ids, attention_mask=torch.ones_like(ids), use_cache=True)
