"""Reads and validates the folder of a PEFT adapter, without importing PEFT."""

from pathlib import Path
from typing import Any

from exportgate.core import libraries
from exportgate.core.errors import GateError
from exportgate.sources.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, has_model_weights
from exportgate.sources.config_files import read_json

# These add tokens or layers of their own as the model runs.
_UNMERGEABLE_TYPES = (
    "PROMPT_TUNING",
    "PREFIX_TUNING",
    "P_TUNING",
    "MULTITASK_PROMPT_TUNING",
    "ADAPTION_PROMPT",
    "CPT",
    "XLORA",
)
MERGEABLE_ADVICE = "Train one that changes weights, such as LoRA, DoRA or IA3."


def is_adapter(folder: Path) -> bool:
    """Return whether the folder holds an adapter."""
    names = [file.name for file in folder.glob("*")]
    if ADAPTER_CONFIG not in names:
        return False
    if any(name in names for name in ADAPTER_WEIGHTS):
        return True
    # Beside a whole model, a config with no weights of its own is left over from a merge.
    return not has_model_weights(names)


def adapter_weights(folder: Path) -> Path:
    """Return the file that holds the adapter's tensors, and raise if there is none."""
    for name in ADAPTER_WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    raise GateError(f"{folder} has no {ADAPTER_WEIGHTS[0]}. Give the folder that PEFT's save_pretrained wrote.")


def adapter_settings(folder: Path) -> dict[str, Any]:
    """Return the contents of adapter_config.json, and raise unless the adapter can be merged on this machine."""
    settings = read_json(folder / ADAPTER_CONFIG)
    if settings is None:
        nested = next(folder.glob(f"*/{ADAPTER_CONFIG}"), None)
        cure = f"Did you mean {nested.parent}?" if nested else "Give the folder that PEFT's save_pretrained wrote."
        raise GateError(f"{folder} has no {ADAPTER_CONFIG}, so it is no adapter. {cure}")
    adapter_weights(folder)
    peft_type = settings.get("peft_type")
    if peft_type in _UNMERGEABLE_TYPES or settings.get("num_virtual_tokens"):
        raise GateError(
            f"{folder} is a {peft_type} adapter, which cannot be merged into a model's weights. {MERGEABLE_ADVICE}"
        )
    install_advice = libraries.advice("An adapter", ["peft"], "peft")
    if install_advice:
        raise GateError(install_advice)
    return settings


def base_of(folder: Path, settings: dict[str, Any]) -> tuple[str, Path]:
    """Return the name of the adapter's base, and the folder that the name is relative to if it is a path.

    The working folder is tried first, as PEFT does, then the adapter's folder and those above it.
    """
    name = settings.get("base_model_name_or_path")
    if not isinstance(name, str) or not name.strip():
        raise GateError(f"{folder / ADAPTER_CONFIG} names no base. {name_the_base(folder)}")
    for start in (Path.cwd(), folder, *folder.absolute().parents):
        if (start / name / "config.json").is_file():
            return name, start
    return name, Path.cwd()


def name_the_base(adapter: object) -> str:
    """Return the sentence that tells the user how to name an adapter's base."""
    return f"Give both, as --model=BASE --adapter={adapter}, or as `source` and `adapter` in models.toml."
