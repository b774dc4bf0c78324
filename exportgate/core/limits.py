"""What an artifact cannot be asked to do."""

from dataclasses import dataclass
from typing import Literal

Padding = Literal["any", "left", "right", "none"]


@dataclass(frozen=True)
class Limits:
    """Read from a signature, or declared by the user. Probes stay inside them."""

    padding: Padding = "any"
    max_batch: int | None = None
    max_length: int | None = None
    cache: bool = True
    # Whether several tokens may follow a cache in one step: always, only in one unpadded row, or never.
    chunks: Literal["any", "alone", "none"] = "any"
    reorder: bool = True
    static: bool = False
    # Whether a text may have two segments, which token_type_ids tell apart.
    pairs: bool = True

    def within(self, other: "Limits") -> "Limits":
        """What both allow."""
        paddings = {self.padding, other.padding} - {"any"}
        return Limits(
            padding="none" if len(paddings) > 1 else next(iter(paddings), "any"),
            max_batch=min(filter(None, (self.max_batch, other.max_batch)), default=None),
            max_length=min(filter(None, (self.max_length, other.max_length)), default=None),
            cache=self.cache and other.cache,
            chunks=max(self.chunks, other.chunks, key=["any", "alone", "none"].index),
            reorder=self.reorder and other.reorder,
            static=self.static or other.static,
            pairs=self.pairs and other.pairs,
        )

    def notes(self) -> list[str]:
        stated = {
            "no cache": not self.cache,
            "no beam search": not self.reorder,
            "fixed shape": self.static,
            "no sentence pairs": not self.pairs,
            "no padding": self.padding == "none",
            f"{self.padding} padding only": self.padding in ("left", "right"),
            f"batch up to {self.max_batch}": self.max_batch is not None,
            f"length up to {self.max_length}": self.max_length is not None,
            "one token per cached step": self.cache and self.chunks == "none",
            "one token per cached step in a batch": self.cache and self.chunks == "alone",
        }
        return [note for note, applies in stated.items() if applies]
