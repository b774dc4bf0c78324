"""Where each PyTorch module's output is in a graph of ours, which lets a diagnosis name the module."""

import json
from collections.abc import Mapping
from pathlib import Path

from exportgate.core.files import write_json

FORMAT = 1
FILE = "module_outputs.json"


def write_modules(folder: Path, graphs: Mapping[str, Mapping[str, str]]) -> None:
    """Write the name of each module's output, by its graph's file name and then by the module's name."""
    write_json(folder / FILE, {"format": FORMAT, "graphs": graphs})


def read_modules(folder: Path) -> dict[str, dict[str, str]]:
    """Return what `write_modules` wrote in a folder, which is nothing for a folder that was made elsewhere."""
    try:
        return dict(json.loads((folder / FILE).read_bytes())["graphs"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def modules_of(file: Path) -> dict[str, str]:
    """Return the name of each module's output in one graph, by the module's name."""
    return read_modules(file.parent).get(file.name, {})
