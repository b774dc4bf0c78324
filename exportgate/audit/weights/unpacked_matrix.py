"""A matrix of quantised safetensors once it is unpacked, in the form in which its rounding can be measured."""

from dataclasses import dataclass

import numpy as np

from exportgate.audit.weights.matrix import WeightMatrix
from exportgate.audit.weights.scale_grid import ScaleGrid, Selection
from exportgate.core.arrays import Array

# fp8's e4m3 has 3 bits of mantissa, and its least step is this share of its largest value.
_FP8_RELATIVE_STEP = 2.0**-3.5
_FP8_LEAST_STEP = 2.0**-9 / 448
# The usual gap between the 16 values of nf4 and fp4, as a share of the largest value of a block.
_FOUR_BIT_STEP = 0.16
_FOUR_BIT_BLOCK = 32
_LEAST_STEP = 1e-30


@dataclass(frozen=True, eq=False)
class UnpackedMatrix(WeightMatrix):
    """Its `data` are its values in steps, and its `scale` has the step of each value."""

    stored_bits: int = 8
    # Whether it was stored as integers, as opposed to small floats, whose steps are only estimated.
    is_integer: bool = True

    @classmethod
    def of(cls, name: str, values: Array, steps: Array | None, bits: int) -> "UnpackedMatrix":
        """Return a matrix that was stored in so many bits. `steps` are its scales if it was stored as integers."""
        is_integer = steps is not None
        steps = np.maximum(_float_steps(values, bits) if steps is None else np.abs(steps), _LEAST_STEP)
        rows, columns = values.shape
        grid = ScaleGrid(steps, (1, 1))
        return cls(name, "f32", (rows, columns), values / steps, grid, stored_bits=bits, is_integer=is_integer)

    @property
    def bits(self) -> int:
        return self.stored_bits

    @property
    def precision(self) -> str:
        return f"int{self.bits}" if self.is_integer else f"fp{self.bits}"

    @property
    def has_one_step_per_group(self) -> bool:
        # Each value has a step of its own, so there is no sum to save.
        return False

    def _centred_codes(self, rows: Selection, columns: Selection) -> Array:
        return np.array(self.data[rows][:, columns])

    def _integer_steps(self, scales: Array) -> Array:
        return super()._integer_steps(scales) if self.is_integer else scales


def _float_steps(values: Array, bits: int) -> Array:
    """Return about how far each value of a small float format is from the next."""
    sizes = np.abs(values)
    if bits == 8:
        return np.asarray(sizes * _FP8_RELATIVE_STEP + sizes.max() * _FP8_LEAST_STEP)
    starts = np.arange(0, values.shape[1], _FOUR_BIT_BLOCK)
    largest = np.maximum.reduceat(sizes, starts, axis=1).repeat(_FOUR_BIT_BLOCK, axis=1)
    return np.asarray(_FOUR_BIT_STEP * largest[:, : values.shape[1]])
