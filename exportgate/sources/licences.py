"""Reads the licence that a checkpoint's model card states."""

import re
from pathlib import Path

from exportgate.core.errors import GateError
from exportgate.core.files import read_text

_MODEL_CARD = "README.md"
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)


def licence_in(folder: Path) -> str | None:
    """Return the licence in the folder's model card, as the hub names it (such as apache-2.0), or else None."""
    import yaml

    try:
        match = _FRONT_MATTER.match(read_text(folder / _MODEL_CARD))
        if not match:
            return None
        front_matter = yaml.safe_load(match[1])
    except (GateError, yaml.YAMLError, RecursionError):
        return None
    return licence_of(front_matter)


def licence_of(front_matter: object) -> str | None:
    """Return the licence in a model card's parsed front matter, or else None. Several are joined by commas."""
    if not isinstance(front_matter, dict):
        return None
    licence = front_matter.get("license_name") or front_matter.get("license")
    if not licence:
        return None
    if isinstance(licence, list):
        return ", ".join(map(str, licence))
    return str(licence)
