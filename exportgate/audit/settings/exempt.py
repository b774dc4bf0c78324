"""The settings that are never compared, since none changes an answer. docs/settings.md lists the same."""

_STAMPS = ("transformers_version", "trust_remote_code", "attn_implementation", "processor_class", "model_type")
_SPEED = (
    "use_cache",
    "cache_config",
    "max_cache_len",
    "compile_config",
    "disable_compile",
    "continuous_batching_config",
    "prefill_chunk_size",
    "low_memory",
)
_EXTRA_OUTPUTS = (
    "return_dict_in_generate",
    "output_attentions",
    "output_hidden_states",
    "output_scores",
    "output_logits",
)
# The model verifies every drafted token.
_DRAFTING = (
    "use_mtp",
    "speculation_type",
    "is_assistant",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
    "assistant_early_exit",
    "assistant_lookbehind",
    "target_lookbehind",
    "prompt_lookup_num_tokens",
    "max_matching_ngram_size",
)
EXEMPT = frozenset((*_STAMPS, *_SPEED, *_EXTRA_OUTPUTS, *_DRAFTING))


def is_exempt(name: str) -> bool:
    """A name with a leading underscore is a library's note to itself."""
    return name in EXEMPT or name.startswith("_")
