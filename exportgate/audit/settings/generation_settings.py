"""A folder's generation settings, as `generate` acts on them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exportgate.audit.settings.behaviour import Behaviour, Either
from exportgate.audit.settings.exempt import is_exempt
from exportgate.core.errors import GateError
from exportgate.sources.config_files import model_config, read_json

# Values that do what an absent setting does, beyond those that transformers lists as its defaults.
_NEUTRAL = {
    "min_new_tokens": 0,
    "min_p": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "renormalize_logits": False,
    "token_healing": False,
    "return_timestamps": False,
    "condition_on_prev_tokens": False,
}
# One value or several, in any order.
_SETS = ("forced_eos_token_id", "stop_strings", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids")


def end_tokens(folder: Path) -> tuple[int, ...] | None:
    """None if the folder has no settings at all."""
    if (stored := _stored(folder)) is None:
        return None
    ids = stored[1].get("eos_token_id")
    try:
        return tuple(sorted({int(id) for id in _listed(ids)}))
    except (TypeError, ValueError):
        raise GateError(f"eos_token_id is {ids!r}. Make it a token id, or a list of them.") from None


def generation_behaviour(folder: Path, source: Path, trust_remote_code: bool = False) -> Behaviour | None:
    """Sampling and beam settings count even while they are off: a caller who turns either on inherits them."""
    if (stored := _stored(folder)) is None:
        return None
    (file, values), ends = stored, list(end_tokens(folder) or ())
    original = _stored(source) or stored
    if file == "genai_config.json":
        # onnxruntime-genai has search defaults of its own, so only the end tokens can be compared.
        return dict.fromkeys(_effective(*original), ...) | {"eos_token_id": ends}
    found = _effective(file, values) | {"eos_token_id": ends}
    # Finished rows are filled with an end token where there is no pad, and decoding starts from the first token.
    for name, fallbacks in (("pad_token_id", ends), ("decoder_start_token_id", [found["bos_token_id"]])):
        if found[name] in (alike := (None, *fallbacks)):
            found[name] = Either(found[name], alike)
    if original[1].get("pad_token_id") is None and isinstance(found["pad_token_id"], int):
        from exportgate.sources.pretrained import load_tokenizer

        # A special token is left out of the text. An ordinary one would end every short row of a batch.
        if found["pad_token_id"] in getattr(load_tokenizer(folder, trust_remote_code), "all_special_ids", ()):
            found["pad_token_id"] = ...
    return found


def _effective(file: str, values: Mapping[str, Any]) -> dict[str, Any]:
    from transformers import GenerationConfig

    defaults = dict.fromkeys(vars(GenerationConfig())) | GenerationConfig._get_default_generation_params() | _NEUTRAL
    given = {name: value for name, value in values.items() if value not in (None, [], {})}
    if file == "config.json":
        if given.get("force_bos_token_to_be_generated"):
            given["forced_bos_token_id"] = given.get("bos_token_id")
        given = {name: value for name, value in given.items() if name in (*defaults, "forced_decoder_ids")}
    found = {name: value for name, value in (defaults | given).items() if not is_exempt(name)}
    found |= {name: _set(given[name]) for name in _SETS if name in given}
    found |= {f"{end}_length": ... for end in ("min", "max") if f"{end}_new_tokens" in given}
    for name in ("bos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id"):
        if isinstance(found[name], list) and len(found[name]) == 1:
            found[name] = found[name][0]
    if isinstance(found["sequence_bias"], list):
        found["sequence_bias"] = sorted(found["sequence_bias"], key=str)
    # Every other kind of cache holds the same numbers.
    quantised = found["cache_implementation"] == "quantized"
    return found | {"cache_implementation": ["quantized", given.get("cache_config")] if quantised else None}


def _stored(folder: Path) -> tuple[str, dict[str, Any]] | None:
    """The file that has the settings, and its values."""
    if (values := read_json(folder / "generation_config.json")) is not None:
        return "generation_config.json", values
    if (values := read_json(folder / "genai_config.json")) is not None:
        return "genai_config.json", values.get("model", {})
    return None if (values := model_config(folder)) is None else ("config.json", values)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _set(value: Any) -> list[Any]:
    members = {tuple(each) if isinstance(each, list) else each for each in _listed(value)}
    return sorted(members, key=lambda each: (0, each) if isinstance(each, int | float) else (1, str(each)))
