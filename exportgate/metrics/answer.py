"""What a model says to a probe."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.files import replacing

FORMAT = 1
_ARRAYS = ("where", "sketch", "kept", "logits", "labels", "tokens")
_SCALARS = ("output", "least_scale", "text")


@dataclass(frozen=True)
class Answer:
    """Whole logits are too large to keep everywhere: every position keeps some columns, and some keep them all."""

    # The row and column of each real (unpadded) position, row by row.
    where: Array
    sketch: Array
    # Which of those positions have whole logits, and the token that follows each, or -1.
    kept: Array
    logits: Array
    labels: Array
    # What was generated, if the probe asks for that.
    tokens: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    # Other outputs by name, with a row for each position, or else for each row of the probe.
    extras: Mapping[str, Array] = field(default_factory=dict)
    # The name of the output that `sketch` is of.
    output: str = "logits"
    # Errors are relative to at least this. A classifier's few logits can all be near 0.
    least_scale: float = 0.0
    # What was generated, in words, where the driver has a tokenizer.
    text: str = ""

    def first(self, count: int) -> "Answer":
        """Of a generated answer, the first steps."""
        return replace(self, **{name: getattr(self, name)[:count] for name in _ARRAYS})

    def sketch_only(self) -> "Answer":
        return replace(self, kept=self.kept[:0], logits=self.logits[:0])

    def save(self, path: Path) -> None:
        arrays = {name: getattr(self, name) for name in (*_ARRAYS, *_SCALARS)} | {
            f"extra:{k}": v for k, v in self.extras.items()
        }
        with replacing(path) as temporary:
            np.savez(temporary, allow_pickle=False, format=FORMAT, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Answer":
        with np.load(path) as file:
            extras = {name.removeprefix("extra:"): file[name] for name in file if name.startswith("extra:")}
            scalars = {name: file[name].item() for name in _SCALARS}
            return cls(**{name: file[name] for name in _ARRAYS}, **scalars, extras=extras)
