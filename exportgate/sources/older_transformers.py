"""Rewrites a checkpoint's settings as transformers 4 spells them.

optimum runs on transformers 4, which would misread the settings of version 5 without a word.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportgate.core.errors import GateError
from exportgate.sources.config_files import read_json

TOKENIZER_CONFIG = "tokenizer_config.json"


@dataclass(frozen=True)
class _OldRopeKeys:
    """The keys under which transformers 4 reads one architecture's RoPE settings."""

    theta: str = "rope_theta"
    # The theta of layers with a sliding window.
    sliding_theta: str = "rope_local_base_freq"
    # The share of each head that is rotated.
    rotary_share: str = "partial_rotary_factor"


_NEOX_KEYS = _OldRopeKeys(theta="rotary_emb_base", sliding_theta="", rotary_share="rotary_pct")
_MODERNBERT_KEYS = _OldRopeKeys(theta="global_rope_theta", sliding_theta="local_rope_theta")
_UNUSUAL_ROPE_KEYS = {
    "gpt_neox": _NEOX_KEYS,
    "gpt_neox_japanese": _NEOX_KEYS,
    "modernbert": _MODERNBERT_KEYS,
    "modernbert-decoder": _MODERNBERT_KEYS,
}


@contextmanager
def respelled(source: Path, within: Path) -> Iterator[Path]:
    """Yield a temporary folder under `within` that transformers 4 reads as version 5 reads `source`.

    Its two configs are written anew, and its other files are links.
    """
    rewriters = {"config.json": older_config, TOKENIZER_CONFIG: _older_tokenizer_config}
    with tempfile.TemporaryDirectory(dir=within) as folder:
        for file in source.iterdir():
            copy = Path(folder, file.name)
            if file.name in rewriters:
                rewritten = rewriters[file.name](read_json(file) or {})
                copy.write_text(json.dumps(rewritten, indent=2))
            else:
                _link_or_copy(file, copy)
        yield Path(folder)


def _link_or_copy(original: Path, copy: Path) -> None:
    try:
        copy.symlink_to(original.resolve(), original.is_dir())
    except OSError:
        if original.is_dir():
            shutil.copytree(original, copy)
        else:
            shutil.copy(original, copy)


def older_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a model's config with the old keys beside the new, so that both versions read the same."""
    older = dict(config)
    for key, value in config.items():
        if isinstance(value, dict) and "model_type" in value:
            older[key] = older_config(value)
    # In transformers 4, T5 scales its output only where it has a tied head.
    if config.get("scale_decoder_outputs") is False:
        older["tie_word_embeddings"] = False
    if config.get("rope_parameters"):
        old_rope = _old_rope_settings(config)
        _require_same_rope(config, old_rope)
        older |= old_rope
    return older


def _old_rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the keys and values with which transformers 4 says what the config's rope_parameters say."""
    parameters = config["rope_parameters"]
    model_type = config.get("model_type", "")
    keys = _UNUSUAL_ROPE_KEYS.get(model_type, _OldRopeKeys())
    # Once theta and the rotary share are taken out, this is the old rope_scaling.
    scaling = dict(parameters.get("full_attention") or parameters)
    settings = {}
    settings[keys.theta] = scaling.pop("rope_theta", None)
    settings[keys.rotary_share] = scaling.pop("partial_rotary_factor", None)
    if parameters.get("sliding_attention"):
        settings[keys.sliding_theta] = parameters["sliding_attention"].get("rope_theta")

    rope_type = scaling.get("rope_type", scaling.get("type", "default"))
    if rope_type != "default" and model_type == "phi3":
        # Phi-3's rope_scaling takes exactly these three keys, and the original length beside them.
        settings["rope_scaling"] = {
            "type": rope_type,
            "short_factor": scaling["short_factor"],
            "long_factor": scaling["long_factor"],
        }
        settings["original_max_position_embeddings"] = scaling.get("original_max_position_embeddings")
    elif rope_type != "default":
        settings["rope_scaling"] = scaling
    # A rope_scaling that is there already is what version 5 reads too.
    if config.get("rope_scaling"):
        settings.pop("rope_scaling", None)
    return {key: value for key, value in settings.items() if value is not None}


def _require_same_rope(config: dict[str, Any], old_rope: dict[str, Any]) -> None:
    """Raise unless the old keys alone mean what rope_parameters means. Version 5 reads both, so it can tell."""
    import transformers

    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return
    config_class = transformers.CONFIG_MAPPING[config["model_type"]]
    old_config = config | old_rope
    del old_config["rope_parameters"]
    wanted = _rope_as_loaded(config_class, config)
    try:
        is_same = _rope_as_loaded(config_class, old_config) == wanted
    except (KeyError, TypeError, ValueError):
        is_same = False
    if not is_same:
        raise GateError(
            f"optimum does not support {config['model_type']} with these rope_parameters, "
            "which transformers 4 cannot express. Use the target onnx."
        )


def _rope_as_loaded(config_class: Any, config: dict[str, Any]) -> object:
    """Return the rope_parameters that transformers 5 makes of a config."""
    # `from_dict` changes the values that it is given.
    copy = json.loads(json.dumps(config))
    return _without_redundant_keys(config_class.from_dict(copy).rope_parameters)


def _without_redundant_keys(parameters: object) -> object:
    """Return RoPE parameters without `type`, which repeats `rope_type`, and without a rotary share of 1."""
    if not isinstance(parameters, dict):
        return parameters
    kept = {}
    for key, value in parameters.items():
        if key == "type" or (key == "partial_rotary_factor" and value == 1):
            continue
        kept[key] = _without_redundant_keys(value)
    return kept


def _older_tokenizer_config(config: dict[str, Any]) -> dict[str, Any]:
    older = dict(config)
    if older.get("tokenizer_class") == "TokenizersBackend":
        older["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(older.get("extra_special_tokens"), list):
        older["additional_special_tokens"] = older.pop("extra_special_tokens")
    return older
