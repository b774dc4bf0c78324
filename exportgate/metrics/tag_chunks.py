"""Gathers a tag for each word into entities, by the rules of CoNLL's evaluation script."""

import re
from collections.abc import Sequence

# The tag of a word that is in no entity.
OUTSIDE = "O"
# B begins an entity, I is inside one, E or L ends one, and S or U is one by itself.
_PREFIXED = re.compile(r"([BIESLU])-(.+)")


def kind_of(tag: str) -> str:
    """Return a tag without its prefix: PER for B-PER."""
    return _split(tag)[1]


def chunks(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Return each entity's kind, with the indices of its first and last words."""
    found: list[tuple[str, int, int]] = []
    open_kind = None
    for index, tag in enumerate(tags):
        prefix, kind = _split(tag)
        if kind == OUTSIDE:
            open_kind = None
            continue
        if kind == open_kind and prefix in "IEL":
            _, first, _ = found[-1]
            found[-1] = (kind, first, index)
        else:
            found.append((kind, index, index))
        open_kind = kind if prefix in "BI" else None
    return found


def _split(tag: str) -> tuple[str, str]:
    """Return a tag's prefix and its kind. A tag with no prefix goes on with an entity of its kind, as I does."""
    prefixed = _PREFIXED.fullmatch(tag)
    return (prefixed[1], prefixed[2]) if prefixed else ("I", tag)
