"""A weight matrix in mapped memory, which is dequantised a block at a time, and how tensors become such matrices."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from exportgate.audit.weights.raw_tensor import ELEMENT_TYPES, RawTensor, decode
from exportgate.audit.weights.scale_grid import ALL, ScaleGrid, Selection, selected_indices
from exportgate.core.arrays import Array
from exportgate.core.precision import Activations

# Shorter lines say too little to be told apart.
SHORTEST_LINE = 16
# A float's step as a share of its value. That of fp32 allows for a few operations of constant folding.
_RELATIVE_STEP = {"f64": 2.0**-20, "f32": 2.0**-20, "f16": 2.0**-10, "bf16": 2.0**-7}
# Converters flush fp16's subnormals to zero, and an integer's scale may have been such a subnormal.
_LEAST_FLOAT_STEP = {"f64": 1e-15, "f32": 1e-15, "bf16": 1e-15, "f16": 2.0**-14}
_LEAST_INTEGER_STEP = 1e-5
# A quantiser scales each group to reach the largest code that it uses, so a corner with one whole group shows that
# code. A group with more values than this is most of the matrix, which is then read in blocks of rows.
_LARGEST_GROUP_READ_AT_ONCE = 2**16
_CORNER_ROWS = 16
_CORNER_COLUMNS = 256
_ROWS_PER_BLOCK = 256


@dataclass(frozen=True, eq=False)
class WeightMatrix:
    """One matrix of a checkpoint or of an artifact. Two are equal only if they are the same object."""

    name: str
    # A key of `ELEMENT_TYPES`.
    dtype: str
    shape: tuple[int, int]
    # Its rows as they are stored. They may be padded, or have several values to a byte.
    data: Array
    # A quantised matrix's values are (code - zero) * scale.
    scale: ScaleGrid | None = None
    zero: ScaleGrid | None = None
    # Its place in a stack of matrices, such as the experts of one layer.
    layer: int | None = None
    # Whether the graph looks rows up in it, as in an embedding.
    is_lookup_table: bool = False
    # Whether calibration is known to have shaped it, and so may have strained a few of its rows alone.
    may_be_strained: bool = False

    @property
    def size(self) -> int:
        """The number of its values."""
        return self.shape[0] * self.shape[1]

    @property
    def bits(self) -> int:
        """The bits that each value is stored in."""
        return ELEMENT_TYPES[self.dtype].bits

    @property
    def precision(self) -> str:
        """The name of its format, such as "fp16" or "int4"."""
        if self.scale:
            return f"int{self.bits}"
        return {"f16": "fp16", "bf16": "bf16"}.get(self.dtype, "fp32")

    @property
    def activation_block(self) -> int:
        """How many activations may share a scale in a product with it, which is how many of its own values do."""
        return max(self.scale.group) if self.scale else 0

    @property
    def line_axes(self) -> list[int]:
        """The axes whose lines are long enough to be recognised."""
        return [axis for axis in (0, 1) if self.line_length(axis) >= SHORTEST_LINE]

    def line_length(self, axis: int) -> int:
        """Return the number of values in one row, or for axis 1 in one column."""
        return self.shape[1 - axis]

    def read(self, rows: Selection = ALL, columns: Selection = ALL) -> Array:
        """Return these rows and columns as a new array of fp32."""
        values = self._centred_codes(rows, columns)
        if self.scale:
            values *= self.scale.for_block(self.shape, rows, columns)
        return values

    def read_with_steps(self, rows: Selection = ALL, columns: Selection = ALL) -> tuple[Array, Array]:
        """Return what `read` does, and for each value the distance to the next that its format could hold."""
        values = self._centred_codes(rows, columns)
        if not self.scale:
            return values, np.abs(values) * _RELATIVE_STEP[self.dtype] + _LEAST_FLOAT_STEP[self.dtype]
        scales = self.scale.for_block(self.shape, rows, columns)
        values *= scales
        steps = self._integer_steps(scales)
        if self._has_placeholder_scales:
            steps = np.where((scales == 1) & (values == 0), _LEAST_INTEGER_STEP, steps)
        return values, np.broadcast_to(steps, values.shape)

    def lines(self, axis: int, lines: Selection = ALL, positions: Selection = ALL) -> Array:
        """Return some rows, or for axis 1 some columns, with one line in each row of the result."""
        if axis == 0:
            return self.read(lines, positions)
        return self.read(positions, lines).T

    def lines_with_steps(self, axis: int, lines: Selection, positions: Selection = ALL) -> tuple[Array, Array]:
        """Return what `lines` does, and the step of each value."""
        if axis == 0:
            return self.read_with_steps(lines, positions)
        values, steps = self.read_with_steps(positions, lines)
        return values.T, steps.T

    @property
    def has_one_step_per_group(self) -> bool:
        """Whether the scales alone give every step, so that `squared_step_sums` can be used."""
        return self.scale is not None and not self._has_placeholder_scales

    def squared_step_sums(self, axis: int, lines: Selection) -> tuple[Array, Array]:
        """Return the sum of the squared steps in each of these lines, and the sum over them at each position."""
        assert self.scale
        squares = np.square(self._integer_steps(self.scale.for_lines(self.shape, axis, lines)))
        group_at_position = np.arange(self.line_length(axis)) // self.scale.group[1 - axis]
        values_in_group = np.bincount(group_at_position, minlength=squares.shape[1]).astype(np.float32)
        return squares @ values_in_group, squares.sum(axis=0)[group_at_position]

    def _integer_steps(self, scales: Array) -> Array:
        """Return the step that each scale gives, which is the scale itself unless most codes are unused."""
        return np.asarray(np.abs(scales) * self._share_of_codes_used + _LEAST_INTEGER_STEP)

    def _centred_codes(self, rows: Selection, columns: Selection) -> Array:
        """Return the stored numbers in fp32, less their zero points but not yet scaled."""
        if self.bits >= 8:
            without_padding = self.data[:, : self.shape[1]]
            codes = decode(without_padding[rows, columns], self.dtype)
        else:
            codes = self._unpacked_codes(rows, columns)
        if self.zero:
            codes -= self.zero.for_block(self.shape, rows, columns)
        return codes

    def _unpacked_codes(self, rows: Selection, columns: Selection) -> Array:
        """Return codes of fewer than 8 bits, decoding only the bytes that span these columns."""
        values_per_byte = 8 // self.bits
        wanted = selected_indices(columns, self.shape[1])
        first_byte = int(wanted.min()) // values_per_byte
        last_byte = int(wanted.max()) // values_per_byte
        codes = decode(self.data[rows, first_byte : last_byte + 1], self.dtype)
        wanted = wanted - first_byte * values_per_byte
        if isinstance(columns, slice):
            return codes[:, wanted[0] : wanted[-1] + 1]
        return codes[:, wanted]

    @cached_property
    def _has_placeholder_scales(self) -> bool:
        """Whether any scale is 1. Quantisers give that to a group of zeros, and it must not excuse a lost row."""
        return bool(self.scale and (self.scale.values == 1).any())

    @cached_property
    def _share_of_codes_used(self) -> float:
        """The factor that shrinks each step, so that scales which leave most codes unused do not excuse their error.

        One spare bit is usual (ONNX Runtime's `reduce_range`), so it is 1 if the codes span half of their range.
        """
        half_of_largest_code = 2 ** (self.bits - 2)
        largest_used = self._largest_code()
        if largest_used == 0:
            return 1.0
        return min(1.0, largest_used / half_of_largest_code)

    def _largest_code(self) -> float:
        """Return the largest distance of a code from its zero point, going by at least one whole group."""
        assert self.scale
        group_height, group_width = self.scale.group
        if group_height * group_width <= _LARGEST_GROUP_READ_AT_ONCE:
            rows = slice(0, max(group_height, _CORNER_ROWS))
            columns = slice(0, max(group_width, _CORNER_COLUMNS))
            return float(np.abs(self._centred_codes(rows, columns)).max())
        blocks = consecutive_slices(self.shape[0], _ROWS_PER_BLOCK)
        return max(float(np.abs(self._centred_codes(rows, ALL)).max()) for rows in blocks)


@dataclass(frozen=True)
class UnreadWeights:
    """A file or a quantised tensor that could not be read."""

    name: str
    # About how many values it has. A file counts as one, since nothing is known of it.
    size: int = 1


@dataclass(frozen=True)
class WeightInventory:
    """The matrices that an artifact's graphs or a checkpoint's files hold."""

    matrices: tuple[WeightMatrix, ...]
    unread: tuple[UnreadWeights, ...]
    # How the graphs round activations. None if a twin cannot follow that, as where scales come from calibration.
    activations: Activations | None
    # Whether the graphs compute with any floats of 16 bits.
    has_half_floats: bool = False


def consecutive_slices(count: int, size: int) -> list[slice]:
    """Return slices of at most `size` that together cover `count` indices."""
    return [slice(start, start + size) for start in range(0, count, size)]


def matrix_axes_by_line_length(sources: Iterable[WeightMatrix]) -> dict[int, list[tuple[WeightMatrix, int]]]:
    """Return each matrix with each axis along which it can be recognised, grouped by the length of those lines."""
    by_length: dict[int, list[tuple[WeightMatrix, int]]] = {}
    for source in sources:
        for axis in source.line_axes:
            by_length.setdefault(source.line_length(axis), []).append((source, axis))
    return by_length


def matrices(
    tensor: RawTensor, scale: ScaleGrid | None = None, zero: ScaleGrid | None = None, is_lookup_table: bool = False
) -> Iterator[WeightMatrix]:
    """Yield the matrices in a tensor, and none for a vector or a tiny tensor.

    A stack gives one for each layer. A convolution's kernel gives one that has a row for each output channel.
    """
    shape = tensor.shape
    if len(shape) < 2 or max(shape) < SHORTEST_LINE or min(shape) == 0:
        return
    data = _bytes_by_row(tensor) if tensor.is_packed else tensor.data
    if _is_stack(shape):
        for index in range(shape[0]):
            layer = RawTensor(tensor.name, tensor.dtype, shape[1:], data[index])
            layer_scale = scale.of_layer(index) if scale else None
            layer_zero = zero.of_layer(index) if zero else None
            for matrix in matrices(layer, layer_scale, layer_zero, is_lookup_table):
                yield replace(matrix, layer=index) if shape[0] > 1 else matrix
        return
    if len(shape) > 2:
        scale = scale.flattened(shape) if scale else None
        zero = zero.flattened(shape) if zero else None
    flat_shape = (shape[0], math.prod(shape[1:]))
    rows = data.reshape(shape[0], -1)
    yield WeightMatrix(tensor.name, tensor.dtype, flat_shape, rows, scale, zero, is_lookup_table=is_lookup_table)


def _is_stack(shape: tuple[int, ...]) -> bool:
    """Return whether a tensor's first axis counts matrices, or has length 1 and so can be dropped."""
    if len(shape) > 2 and shape[0] == 1:
        return True
    return len(shape) == 3 and min(shape[1:]) >= SHORTEST_LINE


def _bytes_by_row(tensor: RawTensor) -> Array:
    """Return a packed tensor's bytes in its own shape, but for a shorter last axis."""
    leading_axes = tensor.shape[:-1]
    # Rows that may be joined into one must not end in padding, at 4 bits or at 2.
    may_join_padding = len(tensor.shape) > 2 and tensor.shape[-1] % 4
    if tensor.data.size % math.prod(leading_axes) or may_join_padding:
        raise ValueError("its rows do not start at whole bytes")
    return tensor.data.reshape(*leading_axes, -1)
