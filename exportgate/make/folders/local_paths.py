"""Takes the paths of the machine that saved a checkpoint out of an artifact's settings, which are published."""

import json
from pathlib import Path
from typing import Any

from exportgate.core.files import read_text, write_text

_SETTINGS = ("config.json", "tokenizer_config.json")


def remove_local_paths(folder: Path) -> None:
    """Rewrite each settings file that holds an absolute path. Any other stays as it is, byte for byte."""
    for name in _SETTINGS:
        for file in folder.rglob(name):
            _clean_file(file)


def _clean_file(file: Path) -> None:
    # Python's own JSON keeps the Infinity that some configs hold, as Mamba-2's does.
    text = read_text(file)
    original = json.loads(text)
    cleaned = json.loads(text, object_hook=_without_paths)
    if json.dumps(cleaned) != json.dumps(original):
        write_text(file, json.dumps(cleaned, indent=2, ensure_ascii=False) + "\n")


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in settings.items():
        is_absolute = isinstance(value, str) and Path(value).is_absolute()
        # transformers 4 saves where a model was loaded from, and where its tokenizer's files were. Loading sets both.
        if not (is_absolute and key.endswith(("name_or_path", "_file"))):
            kept[key] = value
    return kept
