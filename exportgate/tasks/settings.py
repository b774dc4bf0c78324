"""What a folder's tokenizer and generation settings do, in a form that can be compared."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from exportgate.core.digests import value_digest
from exportgate.core.errors import GateError
from exportgate.tasks import texts

# The settings that change what is generated, and what transformers does where one is absent.
_DEFAULTS = {
    "bos_token_id": None,
    "decoder_start_token_id": None,
    "forced_bos_token_id": None,
    "begin_suppress_tokens": None,
    "max_new_tokens": None,
    "min_new_tokens": None,
    "do_sample": False,
    "num_beams": 1,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": None,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "suppress_tokens": None,
    "bad_words_ids": None,
}


def generation_behaviour(folder: Path) -> dict[str, Any] | None:
    if (values := _read(folder / "generation_config.json")) is None:
        if (builder := _read(folder / "genai_config.json")) is not None:
            # onnxruntime-genai has search defaults of its own, so only the end tokens can be compared.
            return {"eos_token_id": _ids(builder.get("model", {}).get("eos_token_id")), **dict.fromkeys(_DEFAULTS, ...)}
        if (config := _read(folder / "config.json")) is None:
            return None
        values = {
            **(config.get("text_config") or config.get("decoder") or {}),
            **{key: value for key, value in config.items() if value is not None},
        }
    found = {key: default if values.get(key) is None else values[key] for key, default in _DEFAULTS.items()}
    return {"eos_token_id": _ids(values.get("eos_token_id")), **found}


def end_tokens(folder: Path) -> tuple[int, ...] | None:
    """None if the folder has no settings at all."""
    settings = generation_behaviour(folder)
    return None if settings is None else tuple(settings["eos_token_id"])


def tokenizer_behaviour(folder: Path, trust_remote_code: bool) -> dict[str, Any] | None:
    from exportgate.sources.loading import load_tokenizer

    tokenizer = load_tokenizer(folder, trust_remote_code)
    if tokenizer is None:
        return None
    samples = [texts.PASSAGE, *texts.SCRIPTS, " ".join(sorted(tokenizer.get_added_vocab()))]
    encoded = {text: tokenizer(text)["input_ids"] for text in samples}
    # An export may add a padding token where the source has none.
    padding = {} if tokenizer.pad_token_id is None else {"the padding token": tokenizer.pad_token_id}
    return {
        "the vocabulary": f"{len(tokenizer)} tokens with digest {value_digest(tokenizer.get_vocab())[:8]}",
        "the first and last token": [tokenizer.bos_token_id, tokenizer.eos_token_id],
        **padding,
        "the ids of a pair of texts": dict(tokenizer(*texts.OPENINGS)),
        "the chat template's output": _chat(tokenizer, texts.CONVERSATION[1:], prompt=True),
        "its output with a system message": _chat(tokenizer, texts.CONVERSATION[:-1], prompt=False),
        **{f"the ids of {text[:24]!r}": ids for text, ids in encoded.items()},
        **{f"decoding {text[:24]!r}": tokenizer.decode(ids, skip_special_tokens=True) for text, ids in encoded.items()},
    }


def _chat(tokenizer: Any, messages: Sequence[dict[str, str]], prompt: bool) -> str | None:
    try:
        return str(tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=prompt))
    except Exception:
        # There is no template, or it refuses these roles. That too must be the same on both sides.
        return None


def _read(file: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else None
    except (ValueError, TypeError) as error:
        raise GateError(f"{file} is not a JSON object: {error}. Save it again.") from None


def _ids(value: Any) -> list[int]:
    try:
        return sorted({int(id) for id in (value if isinstance(value, list) else [] if value is None else [value])})
    except (TypeError, ValueError):
        raise GateError(f"eos_token_id is {value!r}. Make it a token id, or a list of them.") from None
