"""modules.json: where each PyTorch module's output is in a graph of ours, which lets a diagnosis name the module."""

import json
from collections.abc import Mapping
from pathlib import Path

from exportgate.content import write_json

FORMAT = 1
FILE = "modules.json"


def write_modules(folder: Path, outputs: Mapping[str, str]) -> None:
    write_json(folder / FILE, {"format": FORMAT, "outputs": outputs})


def read_modules(folder: Path) -> dict[str, str]:
    """Empty for a folder made elsewhere, where a file of this name may be something else."""
    try:
        return dict(json.loads((folder / FILE).read_bytes())["outputs"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}
