"""Reads a folder's generation settings, as `generate` acts on them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportgate.audit.settings.behaviour import NOT_COMPARED, AnyOf, Behaviour
from exportgate.audit.settings.exempt import without_exempt
from exportgate.core.errors import GateError
from exportgate.sources.config_files import model_config, read_json

# The files that may hold the settings, in the order in which they are looked for.
_GENERATION_CONFIG = "generation_config.json"
GENAI_CONFIG = "genai_config.json"
_MODEL_CONFIG = "config.json"
# Values that do what an absent setting does, beyond those that transformers lists as its defaults.
_NEUTRAL_VALUES = {
    "min_new_tokens": 0,
    "min_p": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "renormalize_logits": False,
    "token_healing": False,
    "return_timestamps": False,
    "condition_on_prev_tokens": False,
}
# These take one value or several, in any order.
_SET_SETTINGS = ("forced_eos_token_id", "stop_strings", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids")
# These take an id, or a list of one id.
_SINGLE_ID_SETTINGS = ("bos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id")


@dataclass(frozen=True)
class _SettingsFile:
    """The file that holds a folder's generation settings, with its values as they are written."""

    name: str
    values: Mapping[str, Any]


def end_tokens(folder: Path) -> tuple[int, ...] | None:
    """Return the sorted ids of the tokens that end generation, or None if the folder has no settings at all."""
    file = _find_settings(folder)
    if file is None:
        return None
    return token_ids(file.values.get("eos_token_id"))


def token_ids(stated: Any) -> tuple[int, ...]:
    """Return the sorted ids in a value of `eos_token_id`, which is one id, a list of them, or None."""
    try:
        return tuple(sorted({int(token_id) for token_id in _as_list(stated)}))
    except (TypeError, ValueError):
        raise GateError(f"eos_token_id is {stated!r}. Make it a token id, or a list of them.") from None


def generation_behaviour(folder: Path, source: Path, trust_remote_code: bool = False) -> Behaviour | None:
    """Return the value that each generation setting has in effect, or None if the folder has no settings at all.

    Sampling and beam settings count even while they are off: a caller who turns either on inherits them.
    """
    file = _find_settings(folder)
    if file is None:
        return None
    end_ids = list(end_tokens(folder) or ())
    source_file = _find_settings(source) or file
    if file.name == GENAI_CONFIG:
        # The rest of that file is compared in genai_config.py.
        skipped = dict.fromkeys(_effective_settings(source_file), NOT_COMPARED)
        return {**skipped, "eos_token_id": end_ids}

    settings = _effective_settings(file)
    settings["eos_token_id"] = end_ids
    # With no pad, finished rows are filled with an end token. With no start token, decoding starts from BOS.
    settings["pad_token_id"] = _with_fallbacks(settings["pad_token_id"], end_ids)
    settings["decoder_start_token_id"] = _with_fallbacks(settings["decoder_start_token_id"], [settings["bos_token_id"]])
    pad_id = settings["pad_token_id"]
    adds_a_pad = source_file.values.get("pad_token_id") is None and isinstance(pad_id, int)
    # A special token is left out of the text. An ordinary one would end every short row of a batch.
    if adds_a_pad and _is_special_token(pad_id, folder, trust_remote_code):
        settings["pad_token_id"] = NOT_COMPARED
    return settings


def _find_settings(folder: Path) -> _SettingsFile | None:
    values = read_json(folder / _GENERATION_CONFIG)
    if values is not None:
        return _SettingsFile(_GENERATION_CONFIG, values)
    values = read_json(folder / GENAI_CONFIG)
    if values is not None:
        return _SettingsFile(GENAI_CONFIG, values.get("model", {}))
    values = model_config(folder)
    if values is not None:
        return _SettingsFile(_MODEL_CONFIG, values)
    return None


def _with_fallbacks(token_id: object, fallbacks: list[Any]) -> object:
    """Return a token id, marked as interchangeable with None and with its fallbacks if it is one of those."""
    equivalent = (None, *fallbacks)
    if token_id in equivalent:
        return AnyOf(token_id, equivalent)
    return token_id


def _is_special_token(token_id: int, folder: Path, trust_remote_code: bool) -> bool:
    from exportgate.sources.pretrained import load_tokenizer

    tokenizer = load_tokenizer(folder, trust_remote_code)
    return token_id in getattr(tokenizer, "all_special_ids", ())


def _effective_settings(file: _SettingsFile) -> dict[str, Any]:
    """Return the file's settings over transformers' defaults, with one spelling for each value."""
    defaults = _default_settings()
    stated = {name: value for name, value in file.values.items() if value not in (None, [], {})}
    if file.name == _MODEL_CONFIG:
        # Older checkpoints keep their generation settings among the model's own.
        if stated.get("force_bos_token_to_be_generated"):
            stated["forced_bos_token_id"] = stated.get("bos_token_id")
        stated = {name: value for name, value in stated.items() if name in defaults or name == "forced_decoder_ids"}

    settings = without_exempt(defaults | stated)
    _normalise_spellings(settings, stated)
    # A number of new tokens overrides the total length.
    if "min_new_tokens" in stated:
        settings["min_length"] = NOT_COMPARED
    if "max_new_tokens" in stated:
        settings["max_length"] = NOT_COMPARED
    if settings["cache_implementation"] == "quantized":
        settings["cache_implementation"] = ["quantized", stated.get("cache_config")]
    else:
        # Every other kind of cache holds the same numbers.
        settings["cache_implementation"] = None
    return settings


def _default_settings() -> dict[str, Any]:
    from transformers import GenerationConfig

    defaults: dict[str, Any] = dict.fromkeys(vars(GenerationConfig()))
    defaults |= GenerationConfig._get_default_generation_params()
    return defaults | _NEUTRAL_VALUES


def _normalise_spellings(settings: dict[str, Any], stated: Mapping[str, Any]) -> None:
    """Rewrite the settings whose value can be written in several ways, so that equal values compare equal."""
    for name in _SET_SETTINGS:
        if name in stated:
            settings[name] = _as_sorted_set(stated[name])
    for name in _SINGLE_ID_SETTINGS:
        if isinstance(settings[name], list) and len(settings[name]) == 1:
            settings[name] = settings[name][0]
    if isinstance(settings["sequence_bias"], list):
        settings["sequence_bias"] = sorted(settings["sequence_bias"], key=str)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    if value is None:
        return []
    return [value]


def _as_sorted_set(value: Any) -> list[Any]:
    """Return the distinct members of a setting: the numbers in order, and then the rest in order of their text."""
    members = {tuple(member) if isinstance(member, list) else member for member in _as_list(value)}
    numbers = {member for member in members if isinstance(member, int | float)}
    return [*sorted(numbers), *sorted(members - numbers, key=str)]
