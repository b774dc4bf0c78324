"""GPTQ into ggml's types. ggml's own quantiser chooses each block's scales, and GPTQ then chooses the codes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from exportgate.core.arrays import Array
from exportgate.make.gguf.block_layouts import BlockLayout
from exportgate.make.gguf.converting import quantising_threads
from exportgate.make.quantising.gptq import FARTHEST_MOVE, Schedule, round_in_turn

_ROWS_AT_ONCE = 4096
# Stands for the step of a block of zeros, which must not be divided by.
_TINY_STEP = 1e-30


@dataclass(frozen=True)
class RoundedRows:
    """A matrix in one type, and the squared error of each of its rows under the Hessian."""

    blocks: Array
    row_errors: Tensor


def round_into(layout: BlockLayout, rows: Array, schedule: Schedule) -> RoundedRows:
    """Round a matrix [outputs, inputs] into a type."""
    starts = range(0, len(rows), _ROWS_AT_ONCE)
    parts = [_round_rows(layout, rows[start : start + _ROWS_AT_ONCE], schedule) for start in starts]
    return RoundedRows(np.concatenate([part.blocks for part in parts]), torch.cat([part.row_errors for part in parts]))


def _round_rows(layout: BlockLayout, rows: Array, schedule: Schedule) -> RoundedRows:
    blocks = _by_ggml(layout, rows, schedule.importance.numpy())
    if schedule.feedback is None:
        errors = torch.from_numpy(layout.type.dequantise(blocks) - rows)
        return RoundedRows(blocks, errors.square_() @ schedule.importance)

    def in_order(values: Array) -> Tensor:
        """Return the values as GPTQ takes them: a row for each column, in the order in which those are rounded."""
        return torch.from_numpy(values).T[schedule.order].contiguous()

    offsets, steps = layout.offsets_and_steps(blocks)
    weights = in_order(rows - offsets)
    scales = in_order(np.where(steps == 0, np.float32(_TINY_STEP), steps))
    levels = torch.from_numpy(layout.levels)
    # The middle between each level and the next.
    borders = (levels[1:] + levels[:-1]) / 2
    top = float(levels[-1])

    unrounded = (weights / scales).clamp_(0, top)
    reach = FARTHEST_MOVE * top / (len(levels) - 1)
    lowest, highest = (unrounded - reach).clamp_min_(0), (unrounded + reach).clamp_max_(top)
    snap = partial(_snap_to_levels, levels, borders) if layout.uneven_levels else Tensor.round_
    targets, chosen = round_in_turn(weights, scales, lowest, highest, schedule.feedback, snap)

    row_errors = schedule.importance[schedule.order] @ targets.addcmul_(chosen, scales, value=-1).square_()
    codes = torch.bucketize(chosen, borders) if layout.uneven_levels else chosen
    codes = codes.to(torch.uint8)[schedule.order.argsort()].T.contiguous()
    return RoundedRows(layout.with_codes(blocks, codes.numpy()), row_errors)


def _by_ggml(layout: BlockLayout, rows: Array, importances: Array) -> Array:
    """Return the rows as ggml's quantiser stores them. It uses one thread, so they are shared out."""
    pieces = np.array_split(rows, min(quantising_threads(), len(rows)))
    with ThreadPoolExecutor(len(pieces)) as pool:
        return np.concatenate(list(pool.map(partial(layout.type.quantise, importances=importances), pieces)))


def _snap_to_levels(levels: Tensor, borders: Tensor, steps: Tensor) -> None:
    torch.index_select(levels, 0, torch.bucketize(steps, borders), out=steps)
