"""What the source says of itself, and the inputs that its probes are made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.encoding.kinds import KINDS, Kind


@dataclass(frozen=True)
class Item:
    """One row of input: tokens, a file, or an image that is drawn from a seed."""

    label: str
    ids: tuple[int, ...] = ()
    # Where the second text of a pair begins; 0 if there is only one.
    second: int = 0
    # A file's name and digest. It is among the user's `inputs`, or else among our own recordings.
    file: str | None = None
    digest: str | None = None
    own: bool = False
    seed: int = 0
    transcript: str | None = None
    # The tokens that the decoder starts from. For speech they name the language.
    opening: tuple[int, ...] = ()

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> "Item":
        return cls(**{**values, "ids": tuple(values["ids"]), "opening": tuple(values["opening"])})

    def cut(self, length: int | None) -> "Item":
        """The last token stays, since it closes the text."""
        if length is None or len(self.ids) <= length:
            return self
        return replace(self, ids=(*self.ids[: length - 1], self.ids[-1]), second=self.second * (self.second < length))


@dataclass(frozen=True)
class Facts:
    task: str
    max_length: int | None
    parameters: int
    tied_parameters: int
    all_parameters: int
    matrix_sizes: list[int]
    # The encoder's inputs, and their sizes after the batch axis. Those of text are free, and empty here.
    shapes: dict[str, list[int]]
    # The size of its output after the batch axis, and that output's usual root mean square.
    output_shape: list[int]
    scale: float
    pad_id: int
    samples: list[Item]
    inputs: list[Item]
    # For text: how many ids there are, and tokens to make other texts of.
    source_vocabulary: int = 0
    special_ids: list[int] = field(default_factory=list)
    passage: list[int] = field(default_factory=list)
    scripts: list[Item] = field(default_factory=list)
    pairs: list[Item] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    pooling: str = "mean"
    # For a decoder: as a causal model's, with the tokens of each sample's text to force on it.
    vocabulary: int = 0
    stop_ids: list[int] = field(default_factory=list)
    cache: dict[str, tuple[int, int]] = field(default_factory=dict)
    replies: list[list[int]] = field(default_factory=list)
    # The mean and spread of each channel of the encoder's output, from which states are made up for the decoder alone.
    channels: list[list[float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Where the source and the user's inputs are now. These are not stored.
    checkpoint: Checkpoint | None = None
    inputs_path: Path | None = None

    @property
    def kind(self) -> Kind:
        return KINDS[self.task]

    @property
    def source(self) -> Checkpoint:
        assert self.checkpoint is not None
        return self.checkpoint

    @classmethod
    def read(cls, studied: Mapping[str, Any], checkpoint: Checkpoint, inputs: Path | None) -> "Facts":
        items = {name: list(map(Item.read, studied[name])) for name in ("samples", "inputs", "scripts", "pairs")}
        return cls(**{**studied, **items, "checkpoint": checkpoint, "inputs_path": inputs})
