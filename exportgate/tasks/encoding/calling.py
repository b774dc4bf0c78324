"""One way to call these models in PyTorch: the encoder, and the decoder on the encoder's states."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from exportgate.core.errors import GateError
from exportgate.sources import loading
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.encoding.kinds import Kind
from exportgate.tasks.text_generation.calling import cached_tensors


def load_model(kind: Kind, checkpoint: Checkpoint) -> Any:
    config = loading.load_config(checkpoint)
    auto_class = kind.auto_class
    if kind.head == "none" and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        # For T5 and its like, this is the encoder without the decoder.
        auto_class = "AutoModelForTextEncoding"
    own_code = checkpoint.model_class or auto_class in (getattr(config, "auto_map", None) or {})
    if not own_code and type(config) not in getattr(transformers, auto_class)._model_mapping:
        raise GateError(f"{config.model_type} has no model for the task {kind.name}. Remove `task`, or name another.")
    # Only a classifier reads the pooler, and many checkpoints have none.
    pooler = {"none": ("pooler.",), "decoder": ("encoder.pooler.",), "classifier": ()}[kind.head]
    model = loading.load_model(checkpoint, auto_class, unused=pooler)
    if model.main_input_name != kind.inputs[0] or (kind.head == "decoder" and not config.is_encoder_decoder):
        raise GateError(f"{type(model).__name__} is not supported: {kind.name} needs an encoder of {kind.inputs[0]}.")
    if pooler and getattr(encoder_of(kind, model), "pooler", None) is not None:
        encoder_of(kind, model).pooler = None
    return model


def encoder_of(kind: Kind, model: Any) -> Any:
    return model.get_encoder() if kind.head == "decoder" else model


def encoder_inputs(kind: Kind, model: Any) -> list[str]:
    """A model with one kind of segment takes token_type_ids only to add the same vector to every token."""
    accepted = inspect.signature(encoder_of(kind, model).forward).parameters
    segments = getattr(model.config, "type_vocab_size", 0) > 1
    return [name for name in kind.inputs if name in accepted and (segments or name != "token_type_ids")]


def encode(kind: Kind, model: Any, feeds: Mapping[str, torch.Tensor]) -> torch.Tensor:
    output: torch.Tensor = encoder_of(kind, model)(**feeds, return_dict=True)[kind.output]
    return output


def decode(model: Any, ids: torch.Tensor, states: torch.Tensor, mask: Any, cache: Any, use_cache: bool) -> Any:
    masks = {} if mask is None else {"attention_mask": mask}
    encoded = BaseModelOutput(last_hidden_state=states)
    return model(encoder_outputs=encoded, decoder_input_ids=ids, cache=cache, use_cache=use_cache, **masks)


def decoder_cache(cache: Any) -> dict[str, torch.Tensor]:
    """Keys and values by names such as "0.decoder.key" and, for cross-attention, "0.encoder.key"."""
    sides = {"decoder": cache.self_attention_cache, "encoder": cache.cross_attention_cache}
    return {
        name.replace(".", f".{side}."): tensor
        for side, part in sides.items()
        for name, tensor in cached_tensors(part).items()
    }


def input_shape(kind: Kind, model: Any) -> tuple[int, ...]:
    """Of one image or recording, going by the config."""
    config = encoder_of(kind, model).config
    if kind.reads == "speech":
        if not hasattr(config, "num_mel_bins"):
            raise GateError(f"{config.model_type} is not supported: only speech models built as Whisper is are.")
        return config.num_mel_bins, 2 * config.max_source_positions
    size = getattr(config, "image_size", None) or 224
    return getattr(config, "num_channels", 3), *(size if isinstance(size, list | tuple) else (size, size))
