"""The scales or zero points of a quantised tensor, and which of its values each one applies to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from exportgate.core.arrays import Array

# Some of a matrix's rows, or some of its columns: a slice with no step, or an array of indices.
Selection = slice | Array
ALL = slice(None)


def selected_indices(selection: Selection, size: int) -> Array:
    """Return the indices that a selection takes from an axis of this size."""
    if isinstance(selection, slice):
        return np.arange(*selection.indices(size))
    return selection


@dataclass(frozen=True, eq=False)
class ScaleGrid:
    """Scales or zero points, with as many axes as the tensor that they belong to."""

    values: Array
    # For each axis, how many of the tensor's values share one of these.
    group: tuple[int, ...]

    @classmethod
    def for_tensor(cls, values: Array, shape: Sequence[int], axis: int = -1, block: int = 0) -> "ScaleGrid":
        """Return the grid for a tensor of this shape.

        A vector of values runs along `axis`. Anything else broadcasts, or has one value for each `block` along `axis`.
        """
        rank = len(shape)
        if values.ndim == 1 or values.size == 1:
            vector_shape = [1] * rank
            vector_shape[axis % rank] = -1
            values = values.reshape(vector_shape)
        values = values.reshape((1,) * (rank - values.ndim) + values.shape)
        group = [size // count for size, count in zip(shape, values.shape, strict=True)]
        group[axis] = block or group[axis]
        for size, count, group_size in zip(shape, values.shape, group, strict=True):
            if count * group_size < size:
                raise ValueError("too few scales")
        return cls(values, tuple(group))

    def of_layer(self, index: int) -> "ScaleGrid":
        """Return the grid for one index along the tensor's first axis."""
        return ScaleGrid(self.values[index // self.group[0]], self.group[1:])

    def flattened(self, shape: Sequence[int]) -> "ScaleGrid":
        """Return the grid for a convolution's kernel of this shape, once that has one row for each output channel."""
        return ScaleGrid(self.values.reshape(len(self.values), 1), (self.group[0], math.prod(shape[1:])))

    def for_block(self, shape: tuple[int, int], rows: Selection, columns: Selection) -> Array:
        """Return an array that broadcasts against these rows and columns of a matrix of this shape."""
        group_height, group_width = self.group
        values = self.values
        if len(values) > 1:
            values = values[selected_indices(rows, shape[0]) // group_height]
        if values.shape[1] == 1:
            return values
        if not isinstance(columns, slice):
            return values.take(columns // group_width, axis=1)
        # Repeating the groups that a slice touches is several times faster than looking up each column.
        start, end, _ = columns.indices(shape[1])
        first_group, skipped = divmod(start, group_width)
        touched = values[:, first_group : math.ceil(end / group_width)]
        return touched.repeat(group_width, axis=1)[:, skipped : skipped + end - start]

    def for_lines(self, shape: tuple[int, int], axis: int, lines: Selection) -> Array:
        """Return a row for each of these lines of a matrix, with one value for each group along the line."""
        by_line = self.values.T if axis else self.values
        groups = selected_indices(lines, shape[axis]) // self.group[axis]
        return by_line.take(groups, axis=0)
