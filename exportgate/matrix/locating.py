"""From what a user types for a model to its source."""

import os
import re
from pathlib import Path
from typing import Any

from exportgate.matrix.schema import Source

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_ON_THE_HUB = "hf://"
# What people name the folders that they save models in.
_USUAL_FOLDERS = (
    *("adapter", "adapters", "checkpoint", "checkpoints", "ckpt", "model", "models", "saved_model", "saved_models"),
    *("artifacts", "data", "out", "output", "outputs", "results", "runs", "weights"),
)


def resolve_path(text: str, base: Path) -> Path:
    """Return the path that a user typed, with ~ expanded. A relative one is taken from `base`."""
    # Path.expanduser raises for a user that does not exist. This leaves the path, which is then reported as absent.
    return base / os.path.expanduser(text)  # noqa: PTH111


def locate(text: str, base: Path, **details: Any) -> Source:
    """Return the folder or the hub id that a text stands for. `details` are the source's other fields."""
    if text.startswith(_ON_THE_HUB):
        return Source(hub_id=text.removeprefix(_ON_THE_HUB), **details)
    path = resolve_path(text, base)
    if path.exists() or not _HUB_ID.fullmatch(text):
        return Source(folder=path, **details)
    # A checkpoint that a fresh clone lacks must not be sought on the hub, where a stranger may own its name.
    first_part, slash, _ = text.partition("/")
    looks_local = first_part.lower() in _USUAL_FOLDERS or (bool(slash) and path.parent.is_dir())
    if looks_local and not details.get("revision"):
        return Source(folder=path, **details)
    return Source(hub_id=text, **details)


def locate_adapter(text: str, base: Path) -> Source:
    """Return an adapter's source. It is found as a model's is, but a hub id may end in @REVISION."""
    repository, _, revision = text.partition("@")
    if revision and _HUB_ID.fullmatch(repository) and not resolve_path(text, base).exists():
        return Source(hub_id=repository, revision=revision)
    return locate(text, base)
