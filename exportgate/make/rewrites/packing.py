"""Rounded matrices, in the form that the ONNX and the OpenVINO writers both take."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.precision import Format

GROUP = 32
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Rounded:
    """Each weight is (its integer - its group's zero) * its group's scale. A stack has its experts as a first axis."""

    format: Format
    # Bytes [rows, groups, a group's bytes], with the first of two integers in the low bits. Floats stay as they are.
    data: Array
    # [rows, groups]. With no zeros, each is half the range.
    scales: Array
    zeros: Array | None = None


# Gives the form in which a matrix [outputs, inputs], or a stack of them, is to be stored.
Store = Callable[[Array], Rounded]


@dataclass(frozen=True, eq=False)
class Slot:
    """A weight in a graph, and the formats that its writer can store it in."""

    name: str
    rows: Array
    kind: Literal["product", "table", "stack", "kernel"]
    formats: tuple[Format, ...]
    # Slots that have the same run as one operator, if they have one format.
    together: Hashable = None
    scale_bytes: int = 2

    def bytes(self, format: Format) -> float:
        width = self.rows.shape[-1]
        count, group = self.rows.size // width, format.group or width
        beside = self.scale_bytes + 0.5 * (format.bits == 4 and self.kind != "stack") if format.integer else 0
        return float(count * -(-width // group) * (group * format.bits / 8 + beside))


def grouped_formats(width: int) -> list[Format]:
    """The smallest first. A row is padded to whole groups of 32, and never to wider ones."""
    groups = [group for group in (128, 64) if width % group == 0] + [GROUP]
    return [*(Format(4, group) for group in groups), *(Format(8, group) for group in groups[-2:])]


def fingerprint(rows: Array) -> str:
    """The same for the same values, however they lie in memory. Exporters rename weights, so they are known by this."""
    words = np.asarray(rows, np.float32).view(np.uint32)
    sums = (np.add.reduce(words, axis, np.uint32).tobytes() for axis in (-1, -2))
    return hashlib.sha256(b"".join(sums)).hexdigest()[:24]


def nibbles(steps: Array) -> Array:
    """Two to a byte along the last axis, which is padded to an even length."""
    steps = np.pad(steps, [(0, 0)] * (steps.ndim - 1) + [(0, 1)]) if steps.shape[-1] % 2 else steps
    return np.asarray(steps[..., 0::2] | steps[..., 1::2] << 4)


def plainly(rows: Array, format: Format, half_scales: bool = False) -> Rounded:
    """Each weight to the nearest step."""
    if not format.integer:
        return Rounded(format, rows, np.zeros(0))
    if rows.ndim > 2:
        return stacked([plainly(matrix, format, half_scales) for matrix in rows])
    pieces = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
    return joined([_plain(piece, format, half_scales) for piece in pieces])


def joined(parts: Sequence[Rounded]) -> Rounded:
    """Their rows, one after another."""
    first, zeros = parts[0], None
    if any(part.zeros is not None for part in parts):
        half = 2 ** (first.format.bits - 1)
        zeros = np.concatenate([np.full(p.scales.shape, half, "u1") if p.zeros is None else p.zeros for p in parts])
    data, scales = np.concatenate([part.data for part in parts]), np.concatenate([part.scales for part in parts])
    return Rounded(first.format, data, scales, zeros)


def stacked(parts: Sequence[Rounded]) -> Rounded:
    assert all(part.zeros is None for part in parts), "experts are rounded around zero"
    return Rounded(parts[0].format, np.stack([part.data for part in parts]), np.stack([part.scales for part in parts]))


def in_fp16(scales: Array) -> Array:
    """None becomes 0 or infinite."""
    return np.asarray(np.copysign(np.clip(np.abs(scales), 2.0**-24, 2.0**15), scales), np.float16)


def _plain(rows: Array, format: Format, half_scales: bool) -> Rounded:
    half, group = 2 ** (format.bits - 1), format.group or rows.shape[1]
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % group))).reshape(len(rows), -1, group).astype(np.float32)
    # The range has one more step below zero than above, so the largest value is sent there, whatever its sign.
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    scales = np.where(peak == 0, 1, peak / -half).astype(np.float32)
    scales = in_fp16(scales) if half_scales else scales.astype(rows.dtype)
    steps = (np.clip(np.rint(blocks / scales.astype(np.float32)), -half, half - 1) + half).astype(np.uint8)
    return Rounded(format, steps if format.bits == 8 else nibbles(steps), scales[..., 0])
