"""From what a user types for a model to its source."""

import os
import re
from pathlib import Path
from typing import Any

from exportgate.matrix.schema import Source

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def resolve_path(text: str, base: Path) -> Path:
    """Return the path that a user typed, with ~ expanded. A relative one is taken from `base`."""
    # Path.expanduser raises for a user that does not exist. This leaves the path, which is then reported as absent.
    return base / os.path.expanduser(text)  # noqa: PTH111


def locate(text: str, base: Path, **details: Any) -> Source:
    """Return a source that is a folder, if there is one or the text can be nothing else, and otherwise a hub id.

    `details` are the source's other fields.
    """
    path = resolve_path(text, base)
    if path.exists() or not _HUB_ID.fullmatch(text):
        return Source(folder=path, **details)
    return Source(hub_id=text, **details)


def locate_adapter(text: str, base: Path) -> Source:
    """Return an adapter's source. It is found as a model's is, but a hub id may end in @REVISION."""
    repository, _, revision = text.partition("@")
    if revision and _HUB_ID.fullmatch(repository) and not resolve_path(text, base).exists():
        return Source(hub_id=repository, revision=revision)
    return locate(text, base)
