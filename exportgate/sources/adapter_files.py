"""What a PEFT adapter's folder says of itself, read without PEFT."""

from pathlib import Path
from typing import Any

from exportgate.core import libraries
from exportgate.core.errors import GateError
from exportgate.sources.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, has_model_weights
from exportgate.sources.config_files import read_json

# These add tokens or layers of their own as the model runs.
_NO_MERGE = ("PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING", "MULTITASK_PROMPT_TUNING", "ADAPTION_PROMPT", "CPT", "XLORA")
MERGEABLE = "Train one that changes weights, such as LoRA, DoRA or IA3."


def is_adapter(folder: Path) -> bool:
    """Beside a whole model, a config with no weights of its own is left over from a merge."""
    names = [file.name for file in folder.glob("*")]
    return ADAPTER_CONFIG in names and (any(name in names for name in ADAPTER_WEIGHTS) or not has_model_weights(names))


def adapter_weights(folder: Path) -> Path:
    if file := next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None):
        return file
    raise GateError(f"{folder} has no {ADAPTER_WEIGHTS[0]}. Give the folder that PEFT's save_pretrained wrote.")


def adapter_settings(folder: Path) -> dict[str, Any]:
    """Of an adapter that can be merged here."""
    if (settings := read_json(folder / ADAPTER_CONFIG)) is None:
        inner = next(folder.glob(f"*/{ADAPTER_CONFIG}"), None)
        cure = f"Did you mean {inner.parent}?" if inner else "Give the folder that PEFT's save_pretrained wrote."
        raise GateError(f"{folder} has no {ADAPTER_CONFIG}, so it is no adapter. {cure}")
    adapter_weights(folder)
    if (kind := settings.get("peft_type")) in _NO_MERGE or settings.get("num_virtual_tokens"):
        raise GateError(f"{folder} is a {kind} adapter, which cannot be merged into a model's weights. {MERGEABLE}")
    if absent := libraries.advice("An adapter", ["peft"], "peft"):
        raise GateError(absent)
    return settings


def base_of(folder: Path, settings: dict[str, Any]) -> tuple[str, Path]:
    """The base's name, and the folder that this is relative to: the working one, as for PEFT, or one near by."""
    if not isinstance(name := settings.get("base_model_name_or_path"), str) or not name.strip():
        raise GateError(f"{folder / ADAPTER_CONFIG} names no base. {name_the_base(folder)}")
    places = (Path.cwd(), folder, *folder.absolute().parents)
    return name, next((place for place in places if (place / name / "config.json").is_file()), places[0])


def name_the_base(adapter: object) -> str:
    return f"Give both, as --model=BASE --adapter={adapter}, or as `source` and `adapter` in models.toml."
