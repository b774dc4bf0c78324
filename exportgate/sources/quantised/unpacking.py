"""The arithmetic that several quantised layouts share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from exportgate.sources.quantised.declared import UnpackingError

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
# The microscaling (MX) formats have one scale for each block of this many values along a row.
MX_BLOCK = 32
# Their scale is one byte, which holds a power of two with this bias.
_MX_EXPONENT_BIAS = 127


def unpack_integers(words: Tensor, bits: int) -> Tensor:
    """Return the unsigned integers that are packed along the last axis of 32-bit words, lowest bits first."""
    if words.dtype != torch.int32:
        raise UnpackingError(f"it is packed in {words.dtype}, not in 32-bit words")
    octets = words.contiguous().view(torch.uint8)
    octets = torch.nn.functional.pad(octets, (0, 1)).int()
    # At 3 bits, some integers lie across two bytes, so each byte is read together with the next.
    byte_pairs = octets[..., :-1] | (octets[..., 1:] << 8)
    count = words.shape[-1] * 32 // bits
    first_bits = torch.arange(count, dtype=torch.int32) * bits
    mask = (1 << bits) - 1
    return (byte_pairs[..., first_bits // 8] >> (first_bits % 8)) & mask


def expand_blocks(grid: Tensor, shape: Sequence[int], block: Sequence[int] | None) -> Tensor:
    """Return a grid of scales or zero points, which has one for each block, as one for each value of `shape`."""
    grid = _with_trailing_axes(grid, len(shape))
    block_rows, block_columns = _block_shape(grid, shape, block)
    by_row = grid.repeat_interleave(block_rows, -2)[..., : shape[-2], :]
    return by_row.repeat_interleave(block_columns, -1)[..., : shape[-1]]


def dequantise_small_floats(values: Tensor, scales: Tensor, block: Sequence[int] | None) -> Tensor:
    """Return FP8 values, or FP4 values that lie two to a byte, times their scales."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    if scales.dtype == torch.uint8:
        scales = (scales.float() - _MX_EXPONENT_BIAS).exp2()
    scales = _with_trailing_axes(scales.float(), values.dim())
    if values.dtype in FP8_TYPES:
        shape = values.shape
        block_rows, block_columns = _block_shape(scales, shape, block)
        # transformers takes the block's size from the grid, which is right only if the last blocks are whole.
        padding = (0, -shape[-1] % block_columns, 0, -shape[-2] % block_rows)
        values = torch.nn.functional.pad(values.float(), padding)
    else:
        shape = torch.Size([*values.shape[:-1], 2 * values.shape[-1]])
        values = values.view(torch.int8)
        if scales.shape != (*shape[:-1], shape[-1] / MX_BLOCK):
            raise UnpackingError(
                f"it is not FP8, and its scales {list(scales.shape)} do not suit MXFP4 of {list(shape)}"
            )
    quantised = {"weight": values, "weight_scale_inv": scales.expand(*shape[:-2], -1, -1)}
    padded: Tensor = Fp8Dequantize(None).convert(quantised)["weight"]
    return padded[..., : shape[-2], : shape[-1]]


def _with_trailing_axes(grid: Tensor, rank: int) -> Tensor:
    """Return the grid with axes of length 1 added at its end, until it has `rank` axes."""
    while grid.dim() < rank:
        grid = grid.unsqueeze(-1)
    return grid


def _block_shape(grid: Tensor, shape: Sequence[int], declared: Sequence[int] | None) -> Sequence[int]:
    """Return the block that explains the grid's shape: the declared one, or the whole matrix, a row or a column."""
    rows, columns = shape[-2:]
    for block in (declared, (rows, columns), (1, columns), (rows, 1)):
        if block and grid.shape[-2:] == (math.ceil(rows / block[0]), math.ceil(columns / block[1])):
            return block
    raise UnpackingError(f"its scales {list(grid.shape)} do not suit {list(shape)} values in blocks of {declared}")
