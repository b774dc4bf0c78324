"""Reads from a model's config the lengths at which its behaviour changes, and the longest that it takes."""

from collections.abc import Iterator

from transformers import PreTrainedConfig, PreTrainedModel

from exportgate.pipelines import calling

# The names that configs give to the width of local attention, and to the longest length.
_WINDOW_KEYS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size", "sliding_window_size")
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "block_size")


def text_config(model: PreTrainedModel) -> PreTrainedConfig | None:
    """Return the part of a model's config that is about its text, or its decoder's. A plain module may have none."""
    config = getattr(model, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        return getattr(config, "decoder", None) or config
    if config is not None and hasattr(config, "get_text_config"):
        return config.get_text_config(decoder=True)
    return config


def first_size(config: PreTrainedConfig | None, *keys: str) -> int | None:
    """Return the value of the first of these keys that is a positive integer in a config, if any is."""
    for key in keys:
        value = getattr(config, key, None)
        if isinstance(value, int) and value > 0:
            return value
    return None


def causal_max_length(model: PreTrainedModel) -> int | None:
    """Return the most tokens that a causal model has positions for, if its config says."""
    return first_size(text_config(model), *_LENGTH_KEYS)


def encoder_max_length(model: PreTrainedModel) -> int | None:
    """Return the most tokens that a model with an encoder has positions for, if its config says."""
    positions = first_size(text_config(model), "max_position_embeddings", "max_target_positions")
    # RoBERTa and its like count positions from just after the id of their padding token.
    embeddings = getattr(model.base_model, "embeddings", None)
    padding_id: int | None = getattr(embeddings, "padding_idx", None)
    if positions is None or padding_id is None:
        return positions
    return positions - (padding_id + 1)


def boundaries(model: PreTrainedModel) -> tuple[tuple[int, str], ...]:
    """Return each length at which a decoder's behaviour changes, with the kind of change, in order."""
    config = text_config(model)
    if config is None:
        return ()
    return tuple(sorted({*_windows(config), *_rope_switches(config)}))


def recomputed_switch(model: PreTrainedModel) -> int | None:
    """Return the length past which `generate()` recomputes the cache. Without a RoPE switch that changes nothing."""
    if not calling.recomputes_cache(model):
        return None
    length = first_size(text_config(model), "original_max_position_embeddings")
    return length if (length, "RoPE switch") in boundaries(model) else None


def _windows(config: PreTrainedConfig) -> Iterator[tuple[int, str]]:
    layer_configs = list(getattr(config, "per_layer_config", None) or [])
    for layer_config in layer_configs or [config]:
        for key in _WINDOW_KEYS:
            size = first_size(layer_config, key)
            if size:
                yield size, "window"


def _rope_switches(config: PreTrainedConfig) -> Iterator[tuple[int, str]]:
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    # The parameters may be given for each type of layer.
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in [rope, *by_layer_type]:
        original_length = parameters.get("original_max_position_embeddings")
        if original_length:
            yield original_length, "RoPE switch"
        if parameters.get("rope_type") == "dynamic":
            # Past it, transformers' own answers depend on which lengths it has seen before, so probes stop here.
            yield config.max_position_embeddings, "dynamic RoPE switch"
