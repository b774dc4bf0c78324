"""The settings that single model types get on top of the sizes in `sizes.py`. Each table is by `model_type`."""

from typing import Any

from exportgate.miniatures.sizes import (
    HEAD_WIDTH,
    HEADS,
    INDEXED_KEYS,
    MLP_WIDTH,
    POSITIONS,
    ROPE_SWITCH,
    SCAN_CHUNK,
    WIDTH,
    WINDOW,
    all_set_to,
)
from exportgate.miniatures.tokenizer import FIRST_PLACEHOLDER


def _with_layers(*kinds: str, field: str = "layer_types") -> dict[str, Any]:
    """Return the settings of a model that has exactly these kinds of layer, in this order."""
    return {"num_hidden_layers": len(kinds), field: list(kinds)}


_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": ROPE_SWITCH,
    "short_factor": [1 + index / 16 for index in range(HEAD_WIDTH // 2)],
    "long_factor": [1.5 + index for index in range(HEAD_WIDTH // 2)],
}
# With these settings, a model's last two layers read the caches of its first two.
_SHARED_CACHES = {
    **_with_layers("sliding_attention", "full_attention", "sliding_attention", "full_attention"),
    "num_kv_shared_layers": 2,
}
# What released checkpoints of a type use, and its class's defaults do not.
AS_RELEASED: dict[str, dict[str, Any]] = {
    "phi3": {"rope_parameters": _LONGROPE},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_text": {
        **_SHARED_CACHES,
        "global_head_dim": 2 * HEAD_WIDTH,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 2.0,
    },
    "gemma3n_text": {
        **_SHARED_CACHES,
        "intermediate_size": MLP_WIDTH,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "llama": {"num_key_value_heads": 2},
    "qwen2": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen3": {"num_key_value_heads": 2},
}


# For attention in which an indexer chooses the keys. It scores a key exactly 0 when no head's score is positive, so
# with few heads, keys would often tie for the last place.
_INDEXER = {"index_topk": INDEXED_KEYS, "index_n_heads": 16, "index_head_dim": HEAD_WIDTH}
_BLOCK_INDEXER = {
    "indexer_budget": INDEXED_KEYS,
    "indexer_compress_ratio": 4,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": HEAD_WIDTH,
}
_NGRAMS = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 32,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 2,
}
_SHARED_BLOCK = _with_layers("linear_attention", "hybrid", "hybrid", field="layers_block_type")
_SLIDING_LATENT = {
    **all_set_to(2, "swa_num_attention_heads swa_num_key_value_heads"),
    **all_set_to(24, "swa_q_lora_rank swa_kv_lora_rank swa_head_dim"),
    **all_set_to(HEAD_WIDTH, "swa_qk_nope_head_dim swa_v_head_dim"),
}
# What a class needs before it can be small, and that the names of its fields do not tell.
NEEDED: dict[str, dict[str, Any]] = {
    "axk2": _INDEXER,
    "bailing_hybrid": {"head_dim": HEAD_WIDTH},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 200, "local_attention_window_len": WINDOW},
    "blt_local_decoder": {"hidden_size_global": WIDTH},
    "blt_local_encoder": {"hidden_size_global": WIDTH},
    "cohere_compass_text": {
        **_with_layers("sliding_attention", "full_attention"),
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]},
            "full_attention": None,
        },
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 2.0}},
    "deepseek_v32": _INDEXER,
    "deepseek_v4": {
        **_INDEXER,
        **_with_layers("heavily_compressed_attention", "compressed_sparse_attention"),
        "mlp_layer_types": ["hash_moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        # It chooses among groups of four tokens.
        "index_topk": INDEXED_KEYS // 4,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
        "o_groups": 2,
        "o_lora_rank": HEAD_WIDTH,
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
    "dots3_note_text": {
        **_INDEXER,
        **_SLIDING_LATENT,
        **_with_layers("indexed_attention", "sliding_attention"),
        "mlp_layer_types": ["dense", "sparse"],
        "head_dim": 32,
    },
    "dots3_note_vision_encoder": {"adapter_in_dim": WIDTH, "adapter_out_dim": WIDTH},
    "emu3": {"vocabulary_map": {"<image>": FIRST_PLACEHOLDER}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "codebook_size": 16},
    "glm_moe_dsa": _INDEXER | {"indexer_types": ["full", "shared"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "attention_multiplier": 1 / 8},
    # Its embedding is scaled by one over the spread of its weights, and each layer is run several times.
    "hrm_text": {"embedding_scale": 6.0, "num_hidden_layers": 1, "L_cycles": 2},
    "hy_v4": _INDEXER,
    "inkling2_loop_text": {
        **_with_layers("hybrid_sliding", "hybrid_sliding", "hybrid", "hybrid"),
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "loop_num_passes": 2,
    },
    "inkling_text": {"logits_mup_width_multiplier": 2.0},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 2},
    "kolibri1_1": {
        **_with_layers("sliding_attention", "indexed_attention", "indexed_attention"),
        "kv_source_layers": [0, 1, 1],
        "index_layers": [1],
        "index_topk": INDEXED_KEYS // 2,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
        "index_pool_size": 2 * INDEXED_KEYS,
        "index_compression": 4,
        "index_num_heads": 2,
        "mlp_only_layers": [0],
        "mlp_only_intermediate_size": MLP_WIDTH,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {
        **_with_layers("chunked_attention", "full_attention"),
        "no_rope_layers": [1, 0],
        "moe_layers": [1],
        "floor_scale": ROPE_SWITCH,
    },
    "longcat_flash": {"head_dim": 8, "qk_head_dim": HEAD_WIDTH + 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 2 * WIDTH // HEAD_WIDTH, "n_groups": 2, "chunk_size": SCAN_CHUNK},
    "minimax": {"block_size": SCAN_CHUNK},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "mllama_vision_model": {
        "num_global_layers": 1,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 2 * WIDTH,
        "image_size": 28,
    },
    "nemotron_h": {"n_groups": 2, "chunk_size": SCAN_CHUNK},
    "olmo_hybrid": {"linear_num_key_heads": HEADS},
    "prophetnet": {
        **all_set_to(2, "num_encoder_layers num_decoder_layers"),
        **all_set_to(HEADS, "num_encoder_attention_heads num_decoder_attention_heads"),
        # Each call builds a mask of the longest length, in a Python loop.
        "max_position_embeddings": 256,
    },
    "qwen4_exp_text": _BLOCK_INDEXER | _NGRAMS,
    "qwen4_moe_text": _BLOCK_INDEXER | _NGRAMS,
    "qwen4_text": _BLOCK_INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "attn_layers": ["local", "lsh"],
        "attention_head_size": HEAD_WIDTH,
        "feed_forward_size": MLP_WIDTH,
        "axial_pos_shape": [32, POSITIONS // 32],
        "axial_pos_embds_dim": [HEAD_WIDTH, WIDTH - HEAD_WIDTH],
        **all_set_to(SCAN_CHUNK, "local_attn_chunk_length lsh_attn_chunk_length"),
    },
    "roformer": {"tie_word_embeddings": False},
    # Its cache rounds the width of keys up to a multiple of 64, and its layers do not.
    "xlstm": {"hidden_size": 2 * WIDTH, "embedding_dim": 2 * WIDTH, "num_blocks": 2, "chunk_size": SCAN_CHUNK},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_BLOCK | {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * HEAD_WIDTH},
    "zamba2": _SHARED_BLOCK | {"chunk_size": SCAN_CHUNK, "use_shared_attention_adapter": True, "use_mem_rope": True},
    "zaya": {
        "num_experts_per_tok": 1,
        "sliding_window": WINDOW,
        "tie_word_embeddings": False,
        **_with_layers("hybrid_sliding", "hybrid"),
    },
}
