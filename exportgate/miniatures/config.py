"""Shrinks any config class by the names of its fields, and keeps every kind of layer."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import transformers

from exportgate.miniatures.sizes import DEPTH_FIELDS, EXPERT_COUNTS, FIELD_SIZES, HEADS
from exportgate.miniatures.tokenizer import BOS, EOS, FIRST_PLACEHOLDER, PAD
from exportgate.miniatures.type_settings import AS_RELEASED, NEEDED

_TOKEN_IDS = {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS, "decoder_start_token_id": BOS}
# These get a size even where their default is None.
_SIZED_WHEN_NONE = ("head_dim", "num_key_value_heads")
_MOST_LAYERS = 6


def miniature_config(model_type: str, layers: int | None = None, sizes: Mapping[str, Any] | None = None) -> Any:
    """Return a small config of this type. With no number of `layers`, it has one layer of each kind.

    `sizes` take precedence over ours, in whichever of those fields the class and its sub-configs have.
    """
    # Some classes have a sub-config, such as that of a vision encoder, only if they are asked for one.
    released = AS_RELEASED.get(model_type, {})
    sub_configs = {name: value for name, value in released.items() if name.endswith("_config")}
    default = transformers.CONFIG_MAPPING[model_type](**sub_configs)
    return _ConfigShrinker(layers, sizes or {}).shrink(default)


class _ConfigShrinker:
    """Shrinks one config with its sub-configs, which must not give the same id to two placeholder tokens."""

    def __init__(self, layers: int | None, sizes: Mapping[str, Any]) -> None:
        self._layers = layers
        self._sizes = sizes
        self._placeholder_ids = itertools.count(FIRST_PLACEHOLDER)

    def shrink(self, default: Any) -> Any:
        """Return a small config of the same class as `default`."""
        defaults = _field_values(default)
        small = self._small_values(defaults)
        _reconcile(small, defaults)

        type_settings = AS_RELEASED.get(default.model_type, {}) | NEEDED.get(default.model_type, {})
        settings = small | type_settings
        for name, value in self._sizes.items():
            if name in defaults:
                settings[name] = value
        # An empty sub-config among a type's settings only asks for one, so the one that was shrunk stays.
        for name, value in small.items():
            if isinstance(value, transformers.PreTrainedConfig) and not type_settings.get(name):
                settings[name] = value
        return type(default)(**settings)

    def _small_values(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return a new value for each field whose name or value tells what it is."""
        per_layer = _per_layer_lists(defaults)
        kept_layers = list(range(self._layers)) if self._layers else _one_of_each_kind(list(per_layer.values()))
        small: dict[str, Any] = {}
        for name, entries in per_layer.items():
            small[name] = [entries[layer] for layer in kept_layers]

        for name, value in defaults.items():
            if isinstance(value, transformers.PreTrainedConfig):
                small[name] = self.shrink(value)
            elif name in DEPTH_FIELDS:
                small[name] = len(kept_layers)
            elif name in EXPERT_COUNTS and value != 0:
                small[name] = EXPERT_COUNTS[name]
            elif _takes_size(name, value) and name in per_layer:
                small[name] = [FIELD_SIZES[name]] * len(kept_layers)
            elif _takes_size(name, value):
                small[name] = FIELD_SIZES[name]
            elif name in _TOKEN_IDS:
                small[name] = _TOKEN_IDS[name]
            elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
                small[name] = next(self._placeholder_ids)
        return small


def _field_values(config: Any) -> dict[str, Any]:
    """Return the value of each field that the config's class declares. Some are stored under another name."""
    stored = vars(config)
    values = {}
    for field in dataclasses.fields(config):
        if field.name in stored:
            values[field.name] = stored[field.name]
        else:
            values[field.name] = stored.get(config.attribute_map.get(field.name, field.name))
    return values


def _per_layer_lists(defaults: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return the fields that have an entry for each layer, such as `layer_types`."""
    depths = [defaults[name] for name in DEPTH_FIELDS if isinstance(defaults.get(name), int)]
    if not depths:
        return {}
    return {name: value for name, value in defaults.items() if isinstance(value, list) and len(value) == depths[0]}


def _one_of_each_kind(per_layer: list[list[Any]]) -> list[int]:
    """Return the numbers of the layers to keep: the first of each kind, and at least two.

    `per_layer` has the config's lists with an entry for each layer. Layers are of one kind if all their entries match.
    """
    first_of_kind: dict[str, int] = {}
    for layer, kind in enumerate(zip(*per_layer, strict=True)):
        first_of_kind.setdefault(repr(kind), layer)
    kept = sorted(first_of_kind.values())[:_MOST_LAYERS]
    if len(kept) > 1:
        return kept
    if not per_layer:
        return [0, 1]
    last_layer = len(per_layer[0]) - 1
    return [0, min(1, last_layer)]


def _takes_size(name: str, default: Any) -> bool:
    """Return whether a field is to get its size from `FIELD_SIZES`."""
    if name not in FIELD_SIZES:
        return False
    if default is None:
        return name in _SIZED_WHEN_NONE
    return bool(default)


def _reconcile(small: dict[str, Any], defaults: Mapping[str, Any]) -> None:
    """Correct those of the `small` values that depend on other fields."""
    # A class that has as many key heads as query heads may have no code for sharing them.
    if "num_key_value_heads" in small:
        shares_key_heads = defaults["num_key_value_heads"] not in (None, defaults.get("num_attention_heads"))
        if not shares_key_heads:
            small["num_key_value_heads"] = HEADS
    # In latent attention, the class works out the width of a head from its parts.
    if "qk_rope_head_dim" in small:
        small.pop("head_dim", None)
    # A class like BERT's is causal only with this. `encoders.py` turns it off again for an encoder.
    if "is_decoder" in defaults:
        small["is_decoder"] = True
