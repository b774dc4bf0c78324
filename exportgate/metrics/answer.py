"""A model's outputs on one probe, and the file that holds them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.files import replacing

FORMAT = 1
# The fields of an Answer, by how they are stored.
_ARRAYS = ("where", "sketch", "kept", "logits", "labels", "tokens")
_SCALARS = ("output", "least_scale", "is_standardised", "text")
_EXTRA_PREFIX = "extra:"


@dataclass(frozen=True)
class Answer:
    """A model's outputs at each real (unpadded) position of a probe.

    Whole logits are too large to keep everywhere. So every position keeps some of the columns, which are called its
    sketch, and some positions keep them all.
    """

    # [positions, 2]: the row and column of each position, row by row.
    where: Array
    # [positions, some columns] of the main output.
    sketch: Array
    # [kept]: the indices of the positions that have whole logits.
    kept: Array
    # [kept, vocabulary]
    logits: Array
    # [kept]: the token that follows each of those positions, or -1 if none does.
    labels: Array
    # The tokens that were generated, if the probe asks for that. A last -1 says that the model stopped by itself.
    tokens: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    # Other outputs by name, with a row for each position, or else for each row of the probe. Those that hold integers,
    # such as labels, are either equal or not, and count apart from the errors.
    extras: Mapping[str, Array] = field(default_factory=dict)
    # The name of the main output.
    output: str = "logits"
    # Errors are relative to at least this, because a classifier's few logits can all be near 0.
    least_scale: float = 0.0
    # Whether all its float outputs are in standard units, as a module's are, so that `least_scale` holds for each.
    is_standardised: bool = False
    # What was generated, in words, where the model has a tokenizer.
    text: str = ""
    # Only for a model that gives its likeliest tokens alone: their ids. It then answers at the kept positions only,
    # and both `sketch` and `logits` are those tokens' log-probabilities.
    top_ids: Array | None = None

    @property
    def is_finite(self) -> bool:
        """Whether none of its outputs holds NaN or infinity."""
        return all(np.isfinite(values).all() for values in (self.sketch, self.logits, *self.extras.values()))

    def first(self, count: int) -> "Answer":
        """Return the first `count` steps of a generated answer."""
        shortened = {name: getattr(self, name)[:count] for name in _ARRAYS}
        return replace(self, **shortened)

    def sketch_only(self) -> "Answer":
        """Return a copy in which no position has whole logits."""
        return replace(self, kept=self.kept[:0], logits=self.logits[:0])

    def thinned(self, most: int | None) -> "Answer":
        """Return a copy in which at most so many positions, spread evenly, have whole logits. None keeps them all."""
        if most is None or most >= len(self.kept):
            return self
        return self.keeping(self.kept[np.linspace(len(self.kept) - 1, 0, most).astype(np.int64)])

    def keeping(self, positions: Array) -> "Answer":
        """Return a copy that has whole logits only at those of its positions which have these indices."""
        stays = np.isin(self.kept, positions)
        if stays.all():
            return self
        return replace(self, kept=self.kept[stays], logits=self.logits[stays], labels=self.labels[stays])

    def save(self, path: Path) -> None:
        """Write the answer to an .npz file."""
        arrays = {name: getattr(self, name) for name in (*_ARRAYS, *_SCALARS)}
        for name, values in self.extras.items():
            arrays[_EXTRA_PREFIX + name] = values
        with replacing(path) as temporary:
            np.savez(temporary, allow_pickle=False, format=FORMAT, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Answer":
        """Return the answer that `save` wrote to a file."""
        with np.load(path) as file:
            arrays = {name: file[name] for name in _ARRAYS}
            scalars = {name: file[name].item() for name in _SCALARS}
            extras = {name.removeprefix(_EXTRA_PREFIX): file[name] for name in file if name.startswith(_EXTRA_PREFIX)}
        return cls(**arrays, **scalars, extras=extras)
