"""What running a user's own module on its samples shows: its ports, the sizes that it takes, and its outputs' scale."""

from dataclasses import dataclass

import numpy as np

from exportgate.core.arrays import Array

# The name of the axis that counts rows.
BATCH = "batch_size"
# What a masked value becomes in standard units.
_MASKED = -4.0


@dataclass(frozen=True)
class TensorFacts:
    """An input or an output of a module."""

    # The name of a numpy type.
    dtype: str
    # A free axis has its name, and any other its size.
    axes: tuple[int | str, ...]

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def free(self) -> dict[int, str]:
        """The name of each free axis, by its number."""
        return {axis: size for axis, size in enumerate(self.axes) if isinstance(size, str)}

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.axes))}]"


@dataclass(frozen=True)
class OutputScale:
    """How a float output is put into standard units, in which an error of 1 is as large as its spread over the samples.

    A price and a probability can then be held to the same limits.
    """

    # One value for the whole output, or one for each of its columns.
    centre: tuple[float, ...]
    spread: tuple[float, ...]
    # For an output in which some places are masked with -inf or the like: values below this are those.
    masked_below: float | None = None
    # Whether the columns are the first axis of a row, as in [batch, 84, boxes]. If not, they are the last.
    columns_lead: bool = False

    def standardised(self, rows: Array) -> Array:
        """Return an output [row, value] in standard units."""
        centres, spreads = self.by_value(rows.shape[-1])
        with np.errstate(all="ignore"):
            values = (rows.astype(np.float64) - centres) / spreads
            if self.masked_below is not None:
                values[rows < self.masked_below] = _MASKED
            return np.asarray(values, np.float32)

    def restored(self, standardised: Array) -> Array:
        """Return values in the output's own units again."""
        centres, spreads = self.by_value(standardised.shape[-1])
        return np.asarray(standardised * spreads + centres)

    def by_value(self, width: int) -> tuple[Array, Array]:
        """Return the centre and the spread for each value of a flat row of this width."""
        times = width // len(self.spread)
        if self.columns_lead:
            return np.repeat(self.centre, times), np.repeat(self.spread, times)
        return np.tile(self.centre, times), np.tile(self.spread, times)


@dataclass(frozen=True)
class FreeAxis:
    """A size beside the batch that may differ from call to call. Several inputs may share it."""

    # Its name in a graph, such as "events_1", and in a message, such as "axis 1 of events".
    name: str
    in_words: str
    # Its size in the samples.
    usual: int
    # The sizes that were tried and that the module takes, in ascending order.
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class ModuleFacts:
    """All that is known of a user's own module. Its inputs are in the order of its forward's arguments."""

    inputs: dict[str, TensorFacts]
    outputs: dict[str, TensorFacts]
    # For each float output.
    scales: dict[str, OutputScale]
    free_axes: tuple[FreeAxis, ...] = ()
    # How many values one row of the samples has, in its inputs and its outputs together.
    row_values: int = 0
    # Whether a row's outputs depend on the other rows of its batch.
    mixes_rows: bool = False
    # The inputs that no output depends on, which an exporter may therefore drop.
    unused_inputs: tuple[str, ...] = ()

    @property
    def usual_size(self) -> tuple[int, ...]:
        """The size of each free axis in the samples."""
        return tuple(axis.usual for axis in self.free_axes)

    def sizes_by_name(self, size: tuple[int, ...]) -> dict[str, int]:
        """Return a size for each free axis, by the axis's name."""
        return {axis.name: side for axis, side in zip(self.free_axes, size, strict=True)}
