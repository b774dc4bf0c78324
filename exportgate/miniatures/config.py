"""Shrinks any config class by the names of its fields, and keeps every kind of layer."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import transformers

from exportgate.miniatures.tokenizer import BOS, EOS, PAD, PLACEHOLDERS, VOCABULARY

WIDTH, HEADS, HEAD, WINDOW, SWITCH, POSITIONS = 64, 4, 16, 24, 96, 2048
# How many tokens a scan takes at a time, and how many keys an indexer chooses. Short probes must pass both.
_CHUNK, _CHOSEN = 16, 12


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
    # Recurrent layers. The sizes differ from one another, so that a state with two axes swapped does not fit.
    **_each(2 * WIDTH // HEAD, "mamba_n_heads mamba_num_heads"),
    **_each(HEAD, "mamba_d_head mamba_head_dim linear_key_head_dim linear_head_dim"),
    **_each(12, "mamba_d_state ssm_state_size state_size linear_value_head_dim"),
    **_each(2 * WIDTH, "mamba_d_ssm"),
    **_each(2, "linear_num_key_heads mamba_n_groups mamba_ngroups"),
    **_each(HEADS, "linear_num_value_heads linear_num_heads swa_num_attention_heads"),
    **_each(8, "mamba_dt_rank time_step_rank adapter_rank hc_lowrank loop_gate_rank d_rel"),
    **_each(_CHUNK, "mamba_chunk_size"),
    **_each(2, "swa_num_key_value_heads"),
    **_each(HEAD, "swa_head_dim router_hidden_size"),
    **_each(SWITCH, "rel_extent log_scaling_n_floor"),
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


def _layers(*kinds: str, field: str = "layer_types") -> dict[str, Any]:
    return {"num_hidden_layers": len(kinds), field: list(kinds)}


_ALTERNATING = {"attn_layer_period": 2, "attn_layer_offset": 1}
# A key scores exactly 0 when no head likes it. With few heads, keys would often tie for the last place.
_INDEXER = {"index_topk": _CHOSEN, "index_n_heads": 16, "index_head_dim": HEAD}
_BLOCK_INDEXER = {
    "indexer_budget": _CHOSEN,
    "indexer_compress_ratio": 4,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": HEAD,
}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 32, "heads_per_ngram": 2, "ngram_vocab_size_base": 200}
_NGRAMS |= {"split_ngram_parts": 2}
_SHARED_BLOCK = _layers("linear_attention", "hybrid", "hybrid", field="layers_block_type")
_SLIDING_LATENT = {
    **_each(2, "swa_num_attention_heads swa_num_key_value_heads"),
    **_each(24, "swa_q_lora_rank swa_kv_lora_rank swa_head_dim"),
    **_each(HEAD, "swa_qk_nope_head_dim swa_v_head_dim"),
}
# What a class needs before it can be small, and that the names of its fields do not tell.
_NEEDED: dict[str, dict[str, Any]] = {
    "axk2": _INDEXER,
    "bailing_hybrid": {"head_dim": HEAD},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 200, "local_attention_window_len": WINDOW},
    **_each({"hidden_size_global": WIDTH}, "blt_local_encoder blt_local_decoder"),
    "cohere_compass_text": _layers("sliding_attention", "full_attention")
    | {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]},
            "full_attention": None,
        }
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 2.0}},
    "deepseek_v32": _INDEXER,
    "deepseek_v4": _INDEXER
    | _layers("heavily_compressed_attention", "compressed_sparse_attention")
    | {
        "mlp_layer_types": ["hash_moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        # It chooses among groups of four tokens.
        "index_topk": _CHOSEN // 4,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
        "o_groups": 2,
        "o_lora_rank": HEAD,
    },
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": WIDTH, "adapter_out_dim": WIDTH, "downsample_hidden_size": 8},
    "dots3_note_text": _INDEXER
    | _SLIDING_LATENT
    | _layers("indexed_attention", "sliding_attention")
    | {"mlp_layer_types": ["dense", "sparse"], "head_dim": 32},
    "dots3_note_vision_encoder": {"adapter_in_dim": WIDTH, "adapter_out_dim": WIDTH},
    "emu3": {"vocabulary_map": {"<image>": PLACEHOLDERS}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "codebook_size": 16},
    "glm_moe_dsa": _INDEXER | {"indexer_types": ["full", "shared"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "attention_multiplier": 1 / 8},
    # Its embedding is scaled by one over the spread of its weights, and each layer is run several times.
    "hrm_text": {"embedding_scale": 6.0, "num_hidden_layers": 1, "L_cycles": 2},
    "hy_v4": _INDEXER,
    "inkling2_loop_text": _layers("hybrid_sliding", "hybrid_sliding", "hybrid", "hybrid")
    | {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3, "loop_num_passes": 2},
    "inkling_text": {"logits_mup_width_multiplier": 2.0},
    "jamba": _ALTERNATING | {"expert_layer_period": 2},
    "kolibri1_1": _layers("sliding_attention", "indexed_attention", "indexed_attention")
    | {
        "kv_source_layers": [0, 1, 1],
        "index_layers": [1],
        "index_topk": _CHOSEN // 2,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
        "index_pool_size": 2 * _CHOSEN,
        "index_compression": 4,
        "index_num_heads": 2,
        "mlp_only_layers": [0],
        "mlp_only_intermediate_size": 96,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": _layers("chunked_attention", "full_attention")
    | {"no_rope_layers": [1, 0], "moe_layers": [1], "floor_scale": SWITCH},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": HEAD + 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 2 * WIDTH // HEAD, "n_groups": 2, "chunk_size": _CHUNK},
    "minimax": {"block_size": _CHUNK},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "mllama_vision_model": {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 2 * WIDTH}
    | {"image_size": 28},
    "nemotron_h": {"n_groups": 2, "chunk_size": _CHUNK},
    "olmo_hybrid": {"linear_num_key_heads": HEADS},
    # Each call builds a mask of the longest length, in a Python loop.
    "prophetnet": _each(2, "num_encoder_layers num_decoder_layers")
    | _each(HEADS, "num_encoder_attention_heads num_decoder_attention_heads")
    | {"max_position_embeddings": 256},
    "qwen4_exp_text": _BLOCK_INDEXER | _NGRAMS,
    "qwen4_moe_text": _BLOCK_INDEXER | _NGRAMS,
    "qwen4_text": _BLOCK_INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "attn_layers": ["local", "lsh"],
        "attention_head_size": HEAD,
        "feed_forward_size": 96,
        "axial_pos_shape": [32, POSITIONS // 32],
        "axial_pos_embds_dim": [HEAD, WIDTH - HEAD],
        **_each(_CHUNK, "local_attn_chunk_length lsh_attn_chunk_length"),
    },
    "roformer": {"tie_word_embeddings": False},
    # Its cache rounds the width of keys up to a multiple of 64, and its layers do not.
    "xlstm": {"hidden_size": 2 * WIDTH, "embedding_dim": 2 * WIDTH, "num_blocks": 2, "chunk_size": _CHUNK},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_BLOCK | {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * HEAD},
    "zamba2": _SHARED_BLOCK | {"chunk_size": _CHUNK, "use_shared_attention_adapter": True, "use_mem_rope": True},
    "zaya": {"num_experts_per_tok": 1, "sliding_window": WINDOW, "tie_word_embeddings": False}
    | _layers("hybrid_sliding", "hybrid"),
}


def miniature_config(model_type: str, layers: int | None = None, sizes: Mapping[str, Any] | None = None) -> Any:
    """`sizes` go before ours, in whichever of their fields the class has."""
    released = _AS_RELEASED.get(model_type, {})
    parts = {name: value for name, value in released.items() if name.endswith("_config")}
    return _shrink(transformers.CONFIG_MAPPING[model_type](**parts), itertools.count(PLACEHOLDERS), layers, sizes or {})


def _shrink(default: Any, placeholders: Iterator[int], layers: int | None, sizes: Mapping[str, Any]) -> Any:
    declared = {field.name: field.default for field in dataclasses.fields(default)}
    stored = vars(default)
    values = {name: stored.get(name, stored.get(default.attribute_map.get(name, name))) for name in declared}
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
    parts = {name: part for name, part in _parts(small).items() if not special.get(name)}
    return type(default)(**{**small, **special, **given, **parts})


def _parts(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if isinstance(value, transformers.PreTrainedConfig)}


def _one_of_each_kind(per_layer: list[list[Any]]) -> list[int]:
    """The first layer of each kind, and at least two layers."""
    first: dict[str, int] = {}
    for index, kind in enumerate(zip(*per_layer, strict=True)):
        first.setdefault(repr(kind), index)
    kept = sorted(first.values())[:6]
    return kept if len(kept) > 1 else [0, min(1, len(per_layer[0]) - 1) if per_layer else 1]
