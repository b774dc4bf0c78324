"""What an artifact was made from and checked with, and whether two such records are of the same thing."""

from collections.abc import Mapping
from typing import Any

from exportgate.sources.checkpoint import SAME_AS

# All that a later run needs in order to say what has changed. Baselines hold it, so it has no absolute path.
Provenance = dict[str, Any]
# The digests in a provenance that stand for the source.
SOURCE_PARTS = ("weights", "adapter", "config", "tokenizer", "modules")
_GRAPH_PARTS = ("structure", "chain", "options")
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


def has_same_graphs(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Return whether two exports have the same operators and matrices, from the same config and options.

    That is what a retrain leaves. Where neither shows its operators, only the config and the options are compared.
    """
    return is_same(old, new, "config") and all(old.get(part) == new.get(part) for part in _GRAPH_PARTS)
