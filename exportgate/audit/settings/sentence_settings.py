"""Reads what sentence-transformers does to a text before the model, and to its vector afterwards."""

from pathlib import Path

from exportgate.audit.settings.behaviour import Behaviour
from exportgate.sources.config_files import longest_input, read_json

_TRANSFORMER_CONFIG = "sentence_bert_config.json"
_MODEL_CONFIG = "config_sentence_transformers.json"
_MODULES = "modules.json"
_ALL_FILES = (_TRANSFORMER_CONFIG, _MODEL_CONFIG, _MODULES)


def sentence_behaviour(folder: Path, source: Path) -> Behaviour | None:
    """Return the settings that sentence-transformers has in effect for `folder`, which may be `source` itself.

    The result is None if only the source has that library's files. If the source has none, it is the settings that
    the folder's files change from the defaults.
    """
    found = _settings_by_file(folder, source)
    wanted = _settings_by_file(source, source)
    if not _has_any_file(source):
        return _changes_from_defaults(folder, found, defaults=wanted)
    if not _has_any_file(folder):
        return None
    settings = {**found[_TRANSFORMER_CONFIG], **found[_MODEL_CONFIG]}
    if (source / _MODULES).is_file():
        # Without it, the library takes the mean of the states, whatever the other files say.
        settings[f"having {_MODULES}"] = (folder / _MODULES).is_file()
    return settings


def _has_any_file(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _ALL_FILES)


def _changes_from_defaults(folder: Path, found: dict[str, Behaviour], defaults: dict[str, Behaviour]) -> Behaviour:
    """Return what the folder's files change. An export may add such files to a plain source, if they change nothing."""
    changes = {}
    for file, settings in found.items():
        if not (folder / file).is_file() and not (folder / _MODULES).is_file():
            continue
        for name, value in settings.items():
            if value != defaults[file][name]:
                changes[name] = value
    return changes


def _settings_by_file(folder: Path, source: Path) -> dict[str, Behaviour]:
    """Return the settings of both config files, with the library's defaults for whatever they leave out."""
    return {_TRANSFORMER_CONFIG: _transformer_settings(folder, source), _MODEL_CONFIG: _model_settings(folder)}


def _transformer_settings(folder: Path, source: Path) -> Behaviour:
    config = read_json(folder / _TRANSFORMER_CONFIG) or {}
    tokenizer_config = read_json(folder / "tokenizer_config.json") or {}
    limits = [limit for limit in (longest_input(source), tokenizer_config.get("model_max_length")) if limit]
    return {
        "max_seq_length": config.get("max_seq_length") or min(limits, default=None),
        "do_lower_case": bool(config.get("do_lower_case")),
    }


def _model_settings(folder: Path) -> Behaviour:
    config = read_json(folder / _MODEL_CONFIG) or {}
    prompts = {name: prompt for name, prompt in (config.get("prompts") or {}).items() if prompt}
    default_prompt_name = config.get("default_prompt_name")
    return {
        "prompts": prompts,
        "default_prompt_name": default_prompt_name if default_prompt_name in prompts else None,
        "similarity_fn_name": config.get("similarity_fn_name") or "cosine",
        "truncate_dim": config.get("truncate_dim"),
    }
