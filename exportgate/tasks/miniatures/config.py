"""Shrinks any config class by the names of its fields, and keeps every kind of layer."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import transformers

from exportgate.tasks.miniatures.tokenizer import BOS, EOS, PAD, PLACEHOLDERS, VOCABULARY

WIDTH, HEADS, HEAD, WINDOW, SWITCH, POSITIONS = 64, 4, 16, 24, 96, 2048


def _each(value: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


_LAYERS = ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth"]
# These replace a field's default, unless that is None or 0, which turn a feature off or derive the value.
_SIZES = {
    **_each(VOCABULARY, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    **_each(WIDTH, "hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim output_proj_dims"),
    **_each(WIDTH, "input_embedding_size output_embedding_size out_hidden_size lru_width attention_hidden_size"),
    **_each(96, "intermediate_size ffn_dim n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff"),
    **_each(96, "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size"),
    **_each(
        32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"
    ),
    **_each(32, "moe_shared_expert_intermediate_size shared_experts_intermediate_size kv_lora_rank q_lora_rank"),
    **_each(HEADS, "num_attention_heads n_head n_heads num_heads attention_heads"),
    **_each(HEADS, "decoder_attention_heads encoder_attention_heads"),
    **_each(2, "num_key_value_heads num_kv_heads kv_n_heads"),
    **_each(HEAD, "head_dim kv_channels v_head_dim qk_nope_head_dim dim_head hidden_size_per_layer_input"),
    **_each(8, "rotary_dim qk_rope_head_dim laurel_rank"),
    **_each(POSITIONS, "max_position_embeddings n_positions max_seq_len max_target_positions"),
    **_each(WINDOW, "sliding_window window_size attention_chunk_size attention_window_size sliding_window_size"),
    **_each(SWITCH, "original_max_position_embeddings"),
    **_each(1, "n_group topk_group first_k_dense_replace num_dense_layers max_window_layers moe_layer_start_index"),
    **_each(1, "n_groups num_group"),
    **_each(64, "position_embedding_size"),
    # Real caps, of 30 and 50, would never be reached by so small a model.
    **_each(2.0, "attn_logit_softcapping final_logit_softcapping logits_soft_cap"),
    **_each(HEAD + 8, "query_pre_attn_scalar"),
}
# These have no usable default in some classes.
_EXPERTS = {
    **_each(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(2, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts"),
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": SWITCH,
    "short_factor": [1 + index / 16 for index in range(HEAD // 2)],
    "long_factor": [1.5 + index for index in range(HEAD // 2)],
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 2 * HEAD,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 2.0,
}
# What released checkpoints of a type use, and its class's defaults do not.
_AS_RELEASED: dict[str, dict[str, Any]] = {
    "phi3": {"rope_parameters": _LONGROPE},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_text": _GEMMA4,
    "gemma3n_text": {key: _GEMMA4[key] for key in ("num_hidden_layers", "layer_types", "num_kv_shared_layers")}
    | {"intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "llama": {"num_key_value_heads": 2},
    "qwen2": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen3": {"num_key_value_heads": 2},
}

_ALTERNATING = {"attn_layer_period": 2, "attn_layer_offset": 1}
# What a class needs before it can be small, and that the names of its fields do not tell.
_NEEDED: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    },
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": _ALTERNATING | {"expert_layer_period": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": HEAD + 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 2 * WIDTH // HEAD},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def miniature_config(model_type: str, layers: int | None = None, sizes: Mapping[str, Any] | None = None) -> Any:
    """`sizes` go before ours, in whichever of their fields the class has."""
    released = _AS_RELEASED.get(model_type, {})
    parts = {name: value for name, value in released.items() if name.endswith("_config")}
    return _shrink(transformers.CONFIG_MAPPING[model_type](**parts), itertools.count(PLACEHOLDERS), layers, sizes or {})


def _shrink(default: Any, placeholders: Iterator[int], layers: int | None, sizes: Mapping[str, Any]) -> Any:
    declared = {field.name: field.default for field in dataclasses.fields(default)}
    values = {name: vars(default).get(name) for name in declared}
    depth = next((values[name] for name in _LAYERS if isinstance(values.get(name), int)), None)
    per_layer = {name: value for name, value in values.items() if isinstance(value, list) and len(value) == depth}
    kept = list(range(layers)) if layers else _one_of_each_kind(list(per_layer.values()))
    small: dict[str, Any] = {name: [value[index] for index in kept] for name, value in per_layer.items()}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            small[name] = _shrink(value, placeholders, layers, sizes)
        elif name in _LAYERS:
            small[name] = len(kept)
        elif name in _EXPERTS and (value != 0):
            small[name] = _EXPERTS[name]
        elif name in _SIZES and (value or (name in ("head_dim", "num_key_value_heads") and value is None)):
            small[name] = [_SIZES[name]] * len(kept) if name in per_layer else _SIZES[name]
        elif name in ("pad_token_id", "eos_token_id", "bos_token_id", "decoder_start_token_id"):
            small[name] = {"pad_token_id": PAD, "eos_token_id": EOS}.get(name, BOS)
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            small[name] = next(placeholders)
    # A class that has as many key heads as query heads may have no code for sharing them.
    if "num_key_value_heads" in small and values["num_key_value_heads"] in (None, values.get("num_attention_heads")):
        small["num_key_value_heads"] = HEADS
    if "qk_rope_head_dim" in small:
        small.pop("head_dim", None)
    if "is_decoder" in declared:
        small["is_decoder"] = True
    special = _AS_RELEASED.get(default.model_type, {}) | _NEEDED.get(default.model_type, {})
    given = {name: value for name, value in sizes.items() if name in declared}
    return type(default)(**{**small, **special, **given, **_parts(small)})


def _parts(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if isinstance(value, transformers.PreTrainedConfig)}


def _one_of_each_kind(per_layer: list[list[Any]]) -> list[int]:
    """The first layer of each kind, and at least two layers."""
    first: dict[str, int] = {}
    for index, kind in enumerate(zip(*per_layer, strict=True)):
        first.setdefault(repr(kind), index)
    kept = sorted(first.values())[:6]
    return kept if len(kept) > 1 else [0, min(1, len(per_layer[0]) - 1) if per_layer else 1]
