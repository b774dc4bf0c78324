"""A miniature's sizes, by the names that config classes give to their fields."""

from typing import Any

from exportgate.miniatures.tokenizer import VOCABULARY

WIDTH = 64
MLP_WIDTH = 96
HEADS = 4
HEAD_WIDTH = 16
POSITIONS = 2048
# The lengths at which a model's behaviour changes. They are short, so that short probes pass them.
WINDOW = 24
ROPE_SWITCH = 96
# How many tokens a scan takes at a time, and how many keys an indexer chooses.
SCAN_CHUNK = 16
INDEXED_KEYS = 12


def all_set_to(value: Any, names: str) -> dict[str, Any]:
    """Return `value` for each of the `names`, which are separated by spaces."""
    return dict.fromkeys(names.split(), value)


# The fields that hold a number of layers.
DEPTH_FIELDS = ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth"]

_WIDTHS = {
    **all_set_to(VOCABULARY, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    **all_set_to(WIDTH, "hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim"),
    **all_set_to(WIDTH, "output_proj_dims input_embedding_size output_embedding_size out_hidden_size"),
    **all_set_to(WIDTH, "lru_width attention_hidden_size position_embedding_size"),
    **all_set_to(MLP_WIDTH, "intermediate_size ffn_dim n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim"),
    **all_set_to(MLP_WIDTH, "ffn_hidden_size dim_ff intermediate_size_mlp"),
    **all_set_to(MLP_WIDTH, "dense_intermediate_size prefix_dense_intermediate_size"),
    **all_set_to(HEAD_WIDTH, "hidden_size_per_layer_input"),
    **all_set_to(8, "laurel_rank adapter_rank hc_lowrank loop_gate_rank"),
}
_ATTENTION = {
    **all_set_to(HEADS, "num_attention_heads n_head n_heads num_heads attention_heads"),
    **all_set_to(HEADS, "decoder_attention_heads encoder_attention_heads swa_num_attention_heads"),
    **all_set_to(2, "num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads"),
    **all_set_to(HEAD_WIDTH, "head_dim kv_channels v_head_dim qk_nope_head_dim dim_head swa_head_dim"),
    **all_set_to(8, "rotary_dim qk_rope_head_dim d_rel"),
    **all_set_to(32, "kv_lora_rank q_lora_rank"),
    **all_set_to(HEAD_WIDTH + 8, "query_pre_attn_scalar"),
    **all_set_to(1, "max_window_layers"),
    # Real caps, of 30 and 50, would never be reached by so small a model.
    **all_set_to(2.0, "attn_logit_softcapping final_logit_softcapping logits_soft_cap"),
}
_LENGTHS = {
    **all_set_to(POSITIONS, "max_position_embeddings n_positions max_seq_len max_target_positions"),
    **all_set_to(WINDOW, "sliding_window window_size attention_chunk_size attention_window_size sliding_window_size"),
    **all_set_to(ROPE_SWITCH, "original_max_position_embeddings rel_extent log_scaling_n_floor"),
}
_EXPERT_LAYERS = {
    **all_set_to(32, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size"),
    **all_set_to(32, "shared_expert_intermediate_size shared_experts_intermediate_size"),
    **all_set_to(32, "moe_shared_expert_intermediate_size"),
    **all_set_to(1, "n_group n_groups num_group topk_group"),
    **all_set_to(1, "first_k_dense_replace num_dense_layers moe_layer_start_index"),
    **all_set_to(HEAD_WIDTH, "router_hidden_size"),
}
# These differ from one another, so that a state with two axes swapped does not fit.
_RECURRENT_LAYERS = {
    **all_set_to(2 * WIDTH // HEAD_WIDTH, "mamba_n_heads mamba_num_heads"),
    **all_set_to(HEAD_WIDTH, "mamba_d_head mamba_head_dim linear_key_head_dim linear_head_dim"),
    **all_set_to(12, "mamba_d_state ssm_state_size state_size linear_value_head_dim"),
    **all_set_to(2 * WIDTH, "mamba_d_ssm"),
    **all_set_to(2, "linear_num_key_heads mamba_n_groups mamba_ngroups"),
    **all_set_to(HEADS, "linear_num_value_heads linear_num_heads"),
    **all_set_to(8, "mamba_dt_rank time_step_rank"),
    **all_set_to(SCAN_CHUNK, "mamba_chunk_size"),
}
# These replace a field's default, unless that is None or 0, which turn a feature off or derive the value. The few
# exceptions are `_SIZED_WHEN_NONE` in `config.py`.
FIELD_SIZES = _WIDTHS | _ATTENTION | _LENGTHS | _EXPERT_LAYERS | _RECURRENT_LAYERS

# These replace a default of None too, since some classes have no usable one.
EXPERT_COUNTS = {
    **all_set_to(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **all_set_to(2, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts"),
}
