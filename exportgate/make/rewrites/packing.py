"""Weight matrices rounded to integers and packed into bytes, in the form that the ONNX and OpenVINO writers take."""

import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from exportgate.core.arrays import Array, in_row_order
from exportgate.core.precision import Format
from exportgate.core.threads import map_in_threads

# The usual number of a row's weights that share one scale.
GROUP = 32
_WIDER_GROUPS = (128, 64)
# Rounding makes several copies of what it works on, so a matrix is taken in parts that fit the processor's cache.
_VALUES_AT_ONCE = 2**18
_FEWEST_ROWS_AT_ONCE = 32
# The smallest and the largest power of two that fp16 holds.
_SMALLEST_FP16_SCALE = 2.0**-24
_LARGEST_FP16_SCALE = 2.0**15
_FINGERPRINT_LENGTH = 24


@dataclass(frozen=True)
class Rounded:
    """A matrix in a storage format. Each weight is (its integer - its group's zero point) * its group's scale.

    A stack of experts' matrices has the experts as one more axis, in front.
    """

    format: Format
    # Bytes [rows, groups, a group's bytes], with the first of two integers in the low bits. Floats stay as they are.
    data: Array
    # [rows, groups].
    scales: Array
    # [rows, groups]. None means that each zero point is half the range.
    zeros: Array | None = None


# Takes a matrix [outputs, inputs], or a stack of them, and returns it in the format in which it is to be stored.
Rounder = Callable[[Array], Rounded]


@dataclass(frozen=True, eq=False)
class WeightSlot:
    """A weight in a graph, and the formats that the graph's writer can store it in."""

    name: str
    # [outputs, inputs], however the graph holds it. A stack has its experts in front.
    rows: Array
    # In that order: the weight of a linear layer, of an embedding, of a layer's experts, or of a convolution.
    kind: Literal["product", "table", "stack", "kernel"]
    formats: tuple[Format, ...]
    # Weights that have the same value here run as one operator, if they also have one format.
    together: Hashable = None
    # The size of one stored scale.
    scale_bytes: int = 2

    def bytes(self, format: Format) -> float:
        """Return the size of the weight in a format, with its scales and zero points."""
        width: int = self.rows.shape[-1]
        row_count = self.rows.size // width
        group = format.group or width
        bytes_per_group = group * format.bits / 8
        if format.integer:
            bytes_per_group += self.scale_bytes
        if format.bits == 4 and self.kind != "stack":
            # A zero point takes 4 bits. Experts have none.
            bytes_per_group += 0.5
        return row_count * math.ceil(width / group) * bytes_per_group


def grouped_formats(width: int) -> list[Format]:
    """Return the integer formats that suit rows of this width, smallest first.

    A row is padded to whole groups of 32, and never to wider ones.
    """
    groups = [group for group in _WIDER_GROUPS if width % group == 0]
    groups.append(GROUP)
    four_bits = [Format(4, group) for group in groups]
    eight_bits = [Format(8, group) for group in groups[-2:]]
    return four_bits + eight_bits


def fingerprint(rows: Array) -> str:
    """Return a digest of a matrix's values, however they lie in memory.

    Exporters rename weights, so this is how a graph's weight is matched with the checkpoint's.
    """
    words = np.asarray(rows, np.float32).view(np.uint32)
    # In 32 bits, an even number of sign bits would cancel, and a matrix would be taken for its negative.
    row_sums = np.add.reduce(words, -1, np.uint64)
    column_sums = np.add.reduce(words, -2, np.uint64)
    return hashlib.sha256(row_sums.tobytes() + column_sums.tobytes()).hexdigest()[:_FINGERPRINT_LENGTH]


def nibbles(integers: Array) -> Array:
    """Return 4-bit integers packed two to a byte along the last axis, which is padded to an even length."""
    if integers.shape[-1] % 2:
        padding = [(0, 0)] * integers.ndim
        padding[-1] = (0, 1)
        integers = np.pad(integers, padding)
    low = integers[..., 0::2]
    high = integers[..., 1::2]
    return np.asarray(low | high << 4)


def round_to_nearest(rows: Array, format: Format, half_scales: bool = False) -> Rounded:
    """Return a matrix or a stack with each weight at its nearest step. With `half_scales`, the scales are fp16."""
    if not format.integer:
        return Rounded(format, rows, np.zeros(0))
    if rows.ndim > 2:
        return stacked([round_to_nearest(matrix, format, half_scales) for matrix in rows])
    count = max(_FEWEST_ROWS_AT_ONCE, _VALUES_AT_ONCE // rows.shape[1])
    parts = [rows[start : start + count] for start in range(0, len(rows), count)]
    return joined(map_in_threads(partial(_round_rows, format=format, half_scales=half_scales), parts))


def joined(parts: Sequence[Rounded]) -> Rounded:
    """Return one matrix that has the rows of all the parts, which must be of one format."""
    data = np.concatenate([part.data for part in parts])
    scales = np.concatenate([part.scales for part in parts])
    zeros = None
    if any(part.zeros is not None for part in parts):
        zeros = np.concatenate([_zero_points(part) for part in parts])
    return Rounded(parts[0].format, data, scales, zeros)


def stacked(parts: Sequence[Rounded]) -> Rounded:
    """Return experts' matrices as one stack."""
    assert all(part.zeros is None for part in parts), "experts are rounded around zero"
    data = np.stack([part.data for part in parts])
    scales = np.stack([part.scales for part in parts])
    return Rounded(parts[0].format, data, scales)


def in_fp16(scales: Array) -> Array:
    """Return scales in fp16, clipped so that none becomes 0 or infinite."""
    magnitudes = np.clip(np.abs(scales), _SMALLEST_FP16_SCALE, _LARGEST_FP16_SCALE)
    return np.asarray(np.copysign(magnitudes, scales), np.float16)


def _zero_points(matrix: Rounded) -> Array:
    if matrix.zeros is not None:
        return matrix.zeros
    half_range = 2 ** (matrix.format.bits - 1)
    return np.full(matrix.scales.shape, half_range, np.uint8)


def _round_rows(rows: Array, format: Format, half_scales: bool) -> Rounded:
    half_range = 2 ** (format.bits - 1)
    width = rows.shape[1]
    group = format.group or width
    padded = np.pad(in_row_order(rows), ((0, 0), (0, -width % group)))
    blocks = padded.reshape(len(rows), -1, group).astype(np.float32)

    # The range has one more step below zero than above, so the largest value is sent there, whatever its sign.
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    scales = np.where(peaks == 0, 1, peaks / -half_range).astype(np.float32)
    scales = in_fp16(scales) if half_scales else scales.astype(rows.dtype)

    signed = np.clip(np.rint(blocks / scales.astype(np.float32)), -half_range, half_range - 1)
    integers = (signed + half_range).astype(np.uint8)
    data = integers if format.bits == 8 else nibbles(integers)
    return Rounded(format, data, scales[..., 0])
