"""Where ggml's types keep the code of each value in a block, so that codes can be chosen anew on the same scales.

The layouts are those of the block structs in ggml-common.h. A value is its group's offset plus its group's step times
the level of its code. Neither the offsets nor the steps are unpacked here: ggml's own dequantiser shows them.
"""

from dataclasses import dataclass

import numpy as np

from exportgate.core.arrays import Array
from exportgate.llamacpp.tensor_types import TensorType, type_named

# The sixteen levels of IQ4_NL and IQ4_XS, which lie closer together near zero.
_NON_LINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class BitPlane:
    """Some bits of every code in a block."""

    # The byte of the block at which it starts, and how many bits it has of each code.
    start: int
    bits: int
    # So many codes in a row go into the lowest bits of as many bytes. The next run goes into their next bits.
    run: int

    def pack(self, codes: Array) -> Array:
        """Return the plane's bytes for each block, given the block's codes with this plane's bits as their lowest."""
        runs_in_a_byte = 8 // self.bits
        runs = (codes & (2**self.bits - 1)).reshape(len(codes), -1, runs_in_a_byte, self.run)
        shifts = np.arange(0, 8, self.bits, dtype=np.uint8)[:, None]
        return np.asarray(np.bitwise_or.reduce(runs << shifts, axis=2).reshape(len(codes), -1))


@dataclass(frozen=True)
class BlockLayout:
    """How one of ggml's types stores its codes, which count from 0."""

    name: str
    # From the lowest bits of a code to the highest.
    planes: tuple[BitPlane, ...]
    # The level of each code, if those are not evenly spaced.
    uneven_levels: tuple[int, ...] = ()
    # Whether a code is stored as a signed byte.
    is_signed: bool = False

    @property
    def type(self) -> TensorType:
        return type_named(self.name)

    @property
    def levels(self) -> Array:
        """The level of each code, counted from that of code 0."""
        levels = self.uneven_levels or range(2 ** sum(plane.bits for plane in self.planes))
        return np.array(levels, np.float32) - levels[0]

    def with_codes(self, blocks: Array, codes: Array) -> Array:
        """Return rows of blocks with the same scales, and these codes [rows, columns]."""
        by_block = blocks.reshape(-1, self.type.block_bytes).copy()
        codes = codes.astype(np.uint8).reshape(len(by_block), -1)
        if self.is_signed:
            codes = codes ^ np.uint8(0x80)
        for plane in self.planes:
            packed = plane.pack(codes)
            by_block[:, plane.start : plane.start + packed.shape[1]] = packed
            codes = codes >> plane.bits
        return by_block.reshape(blocks.shape)

    def offsets_and_steps(self, blocks: Array) -> tuple[Array, Array]:
        """Return, for each value of some rows, what code 0 stands for and what each further level adds to that."""
        shape = (len(blocks), blocks.shape[1] // self.type.block_bytes * self.type.block_values)
        lowest, highest = (
            self.type.dequantise(self.with_codes(blocks, np.full(shape, code, np.uint8)))
            for code in (0, len(self.levels) - 1)
        )
        return lowest, (highest - lowest) / self.levels[-1]


LAYOUTS = {
    layout.name: layout
    for layout in (
        # Blocks of 32 values.
        BlockLayout("Q4_0", (BitPlane(2, 4, 16),)),
        BlockLayout("IQ4_NL", (BitPlane(2, 4, 16),), _NON_LINEAR_LEVELS),
        BlockLayout("Q5_0", (BitPlane(6, 4, 16), BitPlane(2, 1, 1))),
        BlockLayout("Q8_0", (BitPlane(2, 8, 32),), is_signed=True),
        # Blocks of 256.
        BlockLayout("Q3_K", (BitPlane(32, 2, 32), BitPlane(0, 1, 32))),
        BlockLayout("IQ4_XS", (BitPlane(8, 4, 16),), _NON_LINEAR_LEVELS),
        BlockLayout("Q4_K", (BitPlane(16, 4, 32),)),
        BlockLayout("Q5_K", (BitPlane(48, 4, 32), BitPlane(16, 1, 32))),
        BlockLayout("Q6_K", (BitPlane(0, 4, 64), BitPlane(128, 2, 32))),
    )
}
