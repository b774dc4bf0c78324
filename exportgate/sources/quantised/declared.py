"""What a folder's config.json says of how its weights are stored."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exportgate.core.errors import GateError
from exportgate.sources.config_files import read_json

# compressed-tensors once used the second.
_KEYS = ("quantization_config", "compression_config")
Settings = Mapping[str, Any]


class Unreadable(Exception):
    """Why the weights cannot be unpacked, as a clause."""


def declared(folder: Path) -> Settings | None:
    """None if it says nothing, or cannot be read, which loading the model will explain."""
    try:
        config = read_json(folder / "config.json") or {}
    except GateError:
        return None
    places = [config, *(value for value in config.values() if isinstance(value, dict))]
    found = [place[key] for place in places for key in _KEYS if place.get(key)]
    if found and not isinstance(found[0], dict):
        raise refusal(folder, "its quantization_config is not a JSON object")
    return found[0] if found else None


def method_of(settings: Settings) -> str:
    """Early bitsandbytes checkpoints do not name theirs."""
    unnamed = "bitsandbytes" if settings.get("load_in_4bit") or settings.get("load_in_8bit") else None
    return str(settings.get("quant_method") or unnamed).lower()


def undeclared(config: Settings) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _KEYS}
    return {key: undeclared(value) if isinstance(value, dict) else value for key, value in kept.items()}


def refusal(folder: Path, cause: object) -> GateError:
    return GateError(
        f"{folder} is stored quantised, and cannot be dequantised: {cause}. Give the checkpoint that it was made from, "
        "or dequantise it with the library that wrote it and save that without a quantization_config."
    )
