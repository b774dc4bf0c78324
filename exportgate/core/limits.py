"""What an artifact cannot be asked to do."""

from dataclasses import dataclass
from typing import Literal

Padding = Literal["any", "left", "right", "none"]
Chunks = Literal["any", "alone", "none"]
_CHUNKS_BY_STRICTNESS: tuple[Chunks, ...] = ("any", "alone", "none")


@dataclass(frozen=True)
class Limits:
    """The inputs that an artifact takes, as its signature shows or the user declares. Probes stay inside them."""

    # The sides on which the rows of a batch may be padded.
    padding: Padding = "any"
    max_batch: int | None = None
    max_length: int | None = None
    # Whether it carries a cache from one step to the next.
    cache: bool = True
    # Whether several tokens may follow a cache in one step: always, only in one unpadded row, or never.
    chunks: Chunks = "any"
    # Whether the cache's rows may be reordered between steps, as beam search does.
    reorder: bool = True
    # Whether its inputs have one fixed shape.
    static: bool = False
    # Whether a text may have two segments, which token_type_ids tell apart.
    pairs: bool = True
    # For a graph of one size where the source takes any: that size, by the name of each axis, such as "height".
    # Inputs are padded up to it.
    fixed_axes: tuple[tuple[str, int], ...] = ()
    # The largest image or recording that then fits, in pixels or samples. A side of 0 is free.
    max_size: tuple[int, ...] = ()
    # How many ids it has, if it lacks the last rows of the source's embedding, which stand for no token.
    vocabulary: int | None = None
    # Ids that no text holds, and that the source would treat specially there: its padding, or a place for an image.
    unfed_ids: tuple[int, ...] = ()

    def within(self, other: "Limits") -> "Limits":
        """Return the limits that allow only what both of these do."""
        return Limits(
            padding=_common_padding(self.padding, other.padding),
            max_batch=_smaller(self.max_batch, other.max_batch),
            max_length=_smaller(self.max_length, other.max_length),
            cache=self.cache and other.cache,
            chunks=max(self.chunks, other.chunks, key=_CHUNKS_BY_STRICTNESS.index),
            reorder=self.reorder and other.reorder,
            static=self.static or other.static,
            pairs=self.pairs and other.pairs,
            fixed_axes=self.fixed_axes or other.fixed_axes,
            max_size=self.max_size or other.max_size,
            vocabulary=_smaller(self.vocabulary, other.vocabulary),
            unfed_ids=self.unfed_ids or other.unfed_ids,
        )

    def notes(self) -> list[str]:
        """Return each limit in a few words, for the reports."""
        notes = []
        if not self.cache:
            notes.append("no cache")
        if not self.reorder:
            notes.append("no beam search")
        if self.static:
            notes.append("fixed shape")
        for axis, size in self.fixed_axes:
            notes.append(f"{axis} fixed at {size}")
        if not self.pairs:
            notes.append("no sentence pairs")
        if self.padding == "none":
            notes.append("no padding")
        if self.padding in ("left", "right"):
            notes.append(f"{self.padding} padding only")
        if self.max_batch is not None:
            notes.append(f"batch up to {self.max_batch}")
        if self.max_length is not None:
            notes.append(f"length up to {self.max_length}")
        if self.vocabulary is not None:
            notes.append(f"only the first {self.vocabulary:,} token ids")
        if self.unfed_ids:
            notes.append("no placeholder token inside a text")
        if self.cache and self.chunks == "none":
            notes.append("one token per cached step")
        if self.cache and self.chunks == "alone":
            notes.append("one token per cached step in a batch")
        return notes


def _common_padding(one: Padding, other: Padding) -> Padding:
    if one == "any":
        return other
    if other in ("any", one):
        return one
    return "none"


def _smaller(one: int | None, other: int | None) -> int | None:
    return min((limit for limit in (one, other) if limit), default=None)
