"""Describes the same tokenizer in other words, where a serving library would misread the source's settings."""

from pathlib import Path
from typing import Any

from exportgate.core.files import write_json
from exportgate.sources.config_files import read_json


def respell_tokenizer_config(folder: Path, tokenizer: Any, is_causal: bool) -> None:
    """Rewrite a folder's tokenizer_config.json if it needs that. `tokenizer` is the folder's, loaded, or None."""
    file = folder / "tokenizer_config.json"
    original = read_json(file) or {}
    config = dict(original)

    # With no class named, as in GPT-2's folder, onnxruntime-genai takes the vocabulary for another kind.
    if is_causal and tokenizer and not config.get("tokenizer_class"):
        config["tokenizer_class"] = type(tokenizer).__name__

    # optimum runs on transformers 4, which does not know these two spellings of release 5's.
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")

    # onnxruntime-genai adds an end token to every prompt if the post-processor so much as lists one.
    if is_causal and _post_processor_lists_end_token(folder, tokenizer):
        ids = tokenizer("a b")["input_ids"]
        config["add_bos_token"] = ids[0] == tokenizer.bos_token_id
        config["add_eos_token"] = ids[-1] == tokenizer.eos_token_id

    if config != original:
        write_json(file, config)


def _post_processor_lists_end_token(folder: Path, tokenizer: Any) -> bool:
    definition = read_json(folder / "tokenizer.json") or {}
    post_processor = definition.get("post_processor")
    return bool(post_processor) and repr(tokenizer.eos_token) in str(post_processor)
