"""The settings that are never compared, since none changes an answer. docs/settings.md lists the same."""

from collections.abc import Mapping
from typing import Any

# These say how the file was made.
_STAMPS = ("transformers_version", "trust_remote_code", "attn_implementation", "processor_class", "model_type")
# These change only speed or memory.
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
# These add outputs beside the tokens.
_EXTRA_OUTPUTS = (
    "return_dict_in_generate",
    "output_attentions",
    "output_hidden_states",
    "output_scores",
    "output_logits",
)
# These are for speculative decoding, in which the model verifies every drafted token.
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


def without_exempt(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that are compared. A name with a leading underscore is a library's note to itself."""
    return {name: value for name, value in settings.items() if name not in EXEMPT and not name.startswith("_")}
