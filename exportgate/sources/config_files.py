"""Reads a folder's JSON files, without importing transformers."""

import json
from pathlib import Path
from typing import Any

from exportgate.core.errors import GateError
from exportgate.core.files import parsed

# RoBERTa and its kin have two more positions than they take tokens.
_RESERVED_POSITIONS = 2


def read_json(file: Path) -> dict[str, Any] | None:
    """Return the JSON object in a file, or None if there is no such file."""
    try:
        if not file.is_file():
            return None
        return dict(parsed(json.loads, file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise GateError(f"{file} is not a JSON object: {error}. Save it again.") from None


def model_config(folder: Path) -> dict[str, Any] | None:
    """Return config.json, with its gaps filled from its text model's or decoder's own config, or else None."""
    config = read_json(folder / "config.json")
    if config is None:
        return None
    nested = config.get("text_config") or config.get("decoder") or {}
    stated = {key: value for key, value in config.items() if value is not None}
    return {**nested, **stated}


def settings_in_use(folder: Path) -> set[str]:
    """Return the names of the settings that are on in config.json, or in a config inside it.

    One that is null, false or 0 is off: a dense Gemma 4 has `"num_experts": null`.
    """
    names = set()
    configs = [read_json(folder / "config.json") or {}]
    while configs:
        for name, value in configs.pop().items():
            if value:
                names.add(name)
            if isinstance(value, dict):
                configs.append(value)
    return names


def longest_input(folder: Path) -> int | None:
    """Return how many tokens the model has positions for, or None if its config does not say."""
    config = model_config(folder) or {}
    tokenizer_config = read_json(folder / "tokenizer_config.json") or {}
    key = "n_positions" if config.get("model_type") == "gpt2" else "max_position_embeddings"
    positions: int | None = config.get(key)
    if positions and tokenizer_config.get("model_max_length") == positions - _RESERVED_POSITIONS:
        return positions - _RESERVED_POSITIONS
    return positions
