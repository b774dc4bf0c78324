"""Reads what a folder's config.json says of how its weights are quantised."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exportgate.core.errors import GateError
from exportgate.sources.config_files import read_json

# Older versions of compressed-tensors wrote the second.
_CONFIG_KEYS = ("quantization_config", "compression_config")
# The contents of a quantization_config.
Settings = Mapping[str, Any]


class UnpackingError(Exception):
    """The weights cannot be unpacked. The message says why, as a clause."""


def declared(folder: Path) -> Settings | None:
    """Return the folder's quantization_config, or that of one of its sub-models, or None if there is none."""
    try:
        config = read_json(folder / "config.json") or {}
    except GateError:
        # Loading the model will explain a config that cannot be read.
        return None
    sub_configs = [value for value in config.values() if isinstance(value, dict)]
    for section in (config, *sub_configs):
        for key in _CONFIG_KEYS:
            settings = section.get(key)
            if not settings:
                continue
            if not isinstance(settings, dict):
                raise cannot_dequantise(folder, "its quantization_config is not a JSON object")
            return settings
    return None


def method_of(settings: Settings) -> str:
    """Return the quant_method in lower case, or "none" if it cannot be told."""
    method = settings.get("quant_method")
    if method:
        return str(method).lower()
    # Early bitsandbytes checkpoints do not name their method.
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return "none"


def without_quantization_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's config with no quantization_config at any depth."""
    kept = {}
    for key, value in config.items():
        if key not in _CONFIG_KEYS:
            kept[key] = without_quantization_config(value) if isinstance(value, dict) else value
    return kept


def cannot_dequantise(folder: Path, cause: object) -> GateError:
    """Return the error to raise for a quantised checkpoint that cannot be read. `cause` is a clause."""
    return GateError(
        f"{folder} is stored quantised, and cannot be dequantised: {cause}. Give the checkpoint that it was made from, "
        "or dequantise it with the library that wrote it and save that without a quantization_config."
    )


def shards_in(folder: Path) -> list[Path]:
    """Return the safetensors files that transformers would load from a folder, even any that are absent."""
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    index = read_json(folder / "model.safetensors.index.json") or {}
    indexed = sorted({str(name) for name in index.get("weight_map", {}).values()})
    return [folder / name for name in indexed] or sorted(folder.glob("*.safetensors"))
