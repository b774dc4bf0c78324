"""What an artifact was made from and checked with, and whether two such records are of the same thing."""

from collections.abc import Mapping
from typing import Any

from exportgate.sources.checkpoint import SAME_AS

# All that a later run needs in order to say what has changed. Baselines hold it, so it has no absolute path.
Provenance = dict[str, Any]
# The digests in a provenance that stand for the source.
SOURCE_PARTS = ("weights", "adapter", "config", "tokenizer", "modules")
# For a part that is a digest of files' bytes: the part that is a digest of what they hold.
_CONTENTS = {**SAME_AS, "tokenizer": "preprocessing"}


def is_same(old: Mapping[str, Any], new: Mapping[str, Any], part: str) -> bool:
    """Return whether a part of two provenances has the same bytes, or failing that, the same contents."""
    if old.get(part) == new.get(part):
        return True
    contents = _CONTENTS.get(part, part)
    return contents in old and bool(old[contents] == new.get(contents))


def is_same_source(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Return whether two provenances are of the same weights, settings and tokenizer."""
    return all(is_same(old, new, part) for part in SOURCE_PARTS)
