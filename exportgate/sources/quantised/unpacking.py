"""The arithmetic that several layouts share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from exportgate.sources.quantised.declared import Unreadable

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)


def fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned numbers along the last axis, lowest bits first. At 3 bits, some lie across two words."""
    if words.dtype != torch.int32:
        raise Unreadable(f"it is packed in {words.dtype}, not in 32-bit words")
    octets = torch.nn.functional.pad(words.contiguous().view(torch.uint8), (0, 1)).int()
    starts = torch.arange(words.shape[-1] * 32 // bits, dtype=torch.int32) * bits
    pairs = octets[..., :-1] | octets[..., 1:] << 8
    return pairs[..., starts // 8] >> starts % 8 & (1 << bits) - 1


def spread(grid: Tensor, shape: Sequence[int], block: Sequence[int] | None) -> Tensor:
    """A grid of scales, or of zero points, as one for each value."""
    grid = _with_axes(grid, len(shape))
    rows, columns = _block_of(grid, shape, block)
    return grid.repeat_interleave(rows, -2)[..., : shape[-2], :].repeat_interleave(columns, -1)[..., : shape[-1]]


def small_floats(values: Tensor, scales: Tensor, block: Sequence[int] | None) -> Tensor:
    """FP8 values, or FP4 ones two to a byte, times their scales. A scale of one byte is a power of two."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    scales = _with_axes(scales, values.dim())
    if values.dtype in FP8:
        shape = values.shape
        rows, columns = _block_of(scales, shape, block)
        # transformers takes the block's size from the grid, which is right only if the last blocks are whole.
        values = torch.nn.functional.pad(values.float(), (0, -shape[-1] % columns, 0, -shape[-2] % rows))
    else:
        values, shape = values.view(torch.int8), torch.Size([*values.shape[:-1], 2 * values.shape[-1]])
        if scales.shape != (*shape[:-1], shape[-1] / 32):
            raise Unreadable(f"it is not FP8, and its scales {list(scales.shape)} do not suit MXFP4 of {list(shape)}")
    given = {"weight": values, "weight_scale_inv": scales.expand(*shape[:-2], -1, -1)}
    whole: Tensor = Fp8Dequantize(None).convert(given)["weight"]
    return whole[..., : shape[-2], : shape[-1]]


def _with_axes(grid: Tensor, count: int) -> Tensor:
    return grid.reshape(*grid.shape, *[1] * (count - grid.dim()))


def _block_of(grid: Tensor, shape: Sequence[int], declared: Sequence[int] | None) -> Sequence[int]:
    """The declared block, or else the whole matrix, a row or a column."""
    rows, columns = shape[-2:]
    for block in filter(None, (declared, (rows, columns), (1, columns), (rows, 1))):
        if grid.shape[-2:] == (math.ceil(rows / block[0]), math.ceil(columns / block[1])):
            return block
    raise Unreadable(f"its scales {list(grid.shape)} do not suit {list(shape)} values in blocks of {declared}")
