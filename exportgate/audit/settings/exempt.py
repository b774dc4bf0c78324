"""The settings that are never compared, since none changes an answer. docs/settings.md lists the same."""

import re
from collections.abc import Mapping
from functools import cache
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


# In config.json, these say how the file or its weights were made.
_CONFIG_STAMPS = (
    "architectures",
    "auto_map",
    "dtype",
    "torch_dtype",
    "tie_word_embeddings",
    "quantization_config",
    "compression_config",
    "torchscript",
    "return_dict",
    "export_model_type",
    "unsloth_version",
)
# These are compared by what they do, as labels.
_LABELS = ("id2label", "label2id", "num_labels", "problem_type", "label_names", "sentence_transformers")
_ONLY_FOR_TRAINING = re.compile(
    r"dropout|_pdrop$|layerdrop|drop_path|^initializer_|^init_|^mask_(time|feature)_|spec_augment|loss|"
    r"gradient_checkpointing|_cost$"
)


def is_exempt_in_config(name: str) -> bool:
    """Return whether a key of config.json is never compared there."""
    if name == "model_type":
        # Loaders choose their code by it.
        return False
    if name.startswith("_") or name in (*EXEMPT, *_CONFIG_STAMPS, *_LABELS):
        return True
    return bool(_ONLY_FOR_TRAINING.search(name)) or name in _generation_keys()


@cache
def _generation_keys() -> frozenset[str]:
    """Return the generation settings that older releases keep in config.json, but for the special ids."""
    from transformers import GenerationConfig

    names = {*vars(GenerationConfig()), "forced_decoder_ids", "force_bos_token_to_be_generated"}
    return frozenset(names - {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"})
