"""GPTQ: rounds a matrix one column at a time, and lets the later columns make up for the error so far.

Columns go in order of importance and groups keep their places, so the result needs no index of its own. The work is
done on the transpose, in which each column's weights lie together.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from exportgate.core.precision import Format
from exportgate.make.rewrites.packing import Rounded, in_fp16, joined, nibbles

_COLUMNS_AT_ONCE = 64
_ROWS_AT_ONCE = 4096
# How many weights are tried on each grid at a time, so that they stay in the processor's cache.
_WEIGHTS_IN_CACHE = 2**17
# The shares of a group's range that are tried. What lies beyond is clipped, for a finer step.
_RANGE_SHARES = (1.0, 0.96, 0.92, 0.88, 0.83)
# No weight is moved by more steps than this before it is rounded. The audit of weights can then tell a wrong one.
FARTHEST_MOVE = 1.5


@dataclass(frozen=True)
class GptqResult:
    """A matrix in one format, and the squared error of each of its rows under the Hessian."""

    rounded: Rounded
    row_errors: Tensor


def gptq(rows: Tensor, hessian: Tensor, formats: Sequence[Format], symmetric: bool) -> Iterator[GptqResult]:
    """Yield a matrix [outputs, inputs] rounded in each format. A diagonal `hessian` is given as a vector.

    A `symmetric` result has no zero points, and neither has one of 8 bits.
    """
    schedule = schedule_of(hessian)
    if schedule.feedback is not None:
        yield from _round_matrix(rows, schedule, formats, symmetric)
        return
    # There is no loop over the columns for the formats to share, and a table of embeddings can have billions of
    # weights. So the formats take turns, which spares memory.
    for format in formats:
        yield from _round_matrix(rows, schedule, [format], symmetric)


@dataclass(frozen=True)
class Schedule:
    """What GPTQ needs of a Hessian."""

    # The columns, in the order in which they are rounded.
    order: Tensor
    # In that order, [later, earlier]: the share of an earlier column's error that a later one makes up for. None if
    # the Hessian is diagonal.
    feedback: Tensor | None
    # For each column in its own place, the cost of a squared error that is left in it.
    importance: Tensor


def schedule_of(hessian: Tensor) -> Schedule:
    """Return the order and the feedback that follow from a Hessian. A diagonal one is given as a vector."""
    if hessian.dim() == 1:
        return Schedule(torch.arange(len(hessian)), None, hessian)
    order = hessian.diagonal().argsort(descending=True, stable=True)
    # hessian = factor @ factor.T with an upper factor, whose columns say what each error does to a later one.
    # Cholesky's is a lower factor, so it is taken of the Hessian in reverse.
    reverse = order.flip(0)
    factor = torch.linalg.cholesky(hessian[reverse][:, reverse]).flip(0, 1)
    feedback = (factor / factor.diagonal()).T.contiguous()
    importance = factor.diagonal().square()[order.argsort()]
    return Schedule(order, feedback, importance)


@dataclass(frozen=True)
class _Grid:
    """The values that a matrix's weights can take in one format: (an integer - the group's zero) * its scale."""

    format: Format
    symmetric: bool
    # [groups, rows]
    scales: Tensor
    zeros: Tensor


def _round_matrix(rows: Tensor, schedule: Schedule, formats: Sequence[Format], symmetric: bool) -> list[GptqResult]:
    """Round a matrix in all these formats at once, a block of rows at a time."""
    by_block = [_round_rows(block, schedule, formats, symmetric) for block in torch.split(rows, _ROWS_AT_ONCE)]
    results = []
    for blocks in zip(*by_block, strict=True):
        rounded = joined([block.rounded for block in blocks])
        row_errors = torch.cat([block.row_errors for block in blocks])
        results.append(GptqResult(rounded, row_errors))
    return results


def _round_rows(rows: Tensor, schedule: Schedule, formats: Sequence[Format], symmetric: bool) -> list[GptqResult]:
    """Round some rows in each format. The formats lie side by side, as [columns, formats * rows], to share one loop."""
    height = len(rows)
    order = schedule.order
    columns = rows.T.contiguous()
    grids = [_best_grid(columns, schedule.importance, format, symmetric or format.bits == 8) for format in formats]
    scales = torch.cat([grid.scales[order // grid.format.group] for grid in grids], 1)
    zeros = torch.cat([grid.zeros[order // grid.format.group] for grid in grids], 1)
    largest_integers = torch.tensor([2.0**format.bits - 1 for format in formats]).repeat_interleave(height)
    weights = columns[order].repeat(1, len(formats))

    # These count steps from each group's zero.
    lowest = -zeros
    highest = largest_integers - zeros
    if schedule.feedback is None:
        targets = weights
        steps = (weights / scales).round().clamp_(lowest, highest)
    else:
        unrounded = (weights / scales).clamp_(lowest, highest)
        lowest = lowest.maximum(unrounded - FARTHEST_MOVE)
        highest = highest.minimum(unrounded + FARTHEST_MOVE)
        targets, steps = round_in_turn(weights, scales, lowest, highest, schedule.feedback)

    squared_errors = targets.addcmul(steps, scales, value=-1).square_()
    row_errors = schedule.importance[order] @ squared_errors
    integers = steps.add_(zeros).to(torch.uint8)[order.argsort()]
    results = []
    for index, grid in enumerate(grids):
        own = slice(index * height, (index + 1) * height)
        results.append(GptqResult(_pack(integers[:, own].T, grid), row_errors[own]))
    return results


def round_in_turn(
    weights: Tensor,
    scales: Tensor,
    lowest: Tensor,
    highest: Tensor,
    feedback: Tensor,
    snap: Callable[[Tensor], object] = Tensor.round_,
) -> tuple[Tensor, Tensor]:
    """Return what each weight was to be, given the errors in the columns before it, and its number of steps.

    `snap` moves numbers of steps, in place, to the nearest that the format has.
    """
    targets = weights.clone()
    steps = torch.empty_like(weights)
    errors = torch.zeros_like(weights)
    for start in range(0, len(weights), _COLUMNS_AT_ONCE):
        block = slice(start, start + _COLUMNS_AT_ONCE)
        # The errors of all earlier blocks are added in one product, and those within the block column by column.
        targets[block].addmm_(feedback[block, :start], errors[:start])
        block_errors = errors[block].T
        # Iterating over a tensor is much quicker than indexing it for each column.
        tensors = (targets, steps, errors, weights, scales, lowest, highest, feedback[:, block])
        block_columns = zip(*(tensor[block] for tensor in tensors), strict=True)
        for target, step, error, weight, scale, low, high, shares in block_columns:
            target.addmv_(block_errors, shares)
            torch.div(target, scale, out=step)
            snap(step.clamp_(low, high))
            # error = weight - step * scale
            torch.addcmul(weight, step, scale, value=-1, out=error)
    return targets, steps


def _pack(integers: Tensor, grid: _Grid) -> Rounded:
    """Return the integers [rows, columns] in whole groups of bytes, with their scales and zeros."""
    height, width = integers.shape
    group = grid.format.group
    grouped = functional.pad(integers, (0, -width % group)).contiguous().view(height, -1, group)
    # The rest of a short last group must stand for zeros.
    if width % group:
        grouped[:, -1, width % group :] = grid.zeros[-1, :, None]
    data = grouped.numpy() if grid.format.bits == 8 else nibbles(grouped.numpy())
    scales = grid.scales.T.half().contiguous().numpy()
    zeros = None if grid.symmetric else grid.zeros.T.to(torch.uint8).contiguous().numpy()
    return Rounded(grid.format, data, scales, zeros)


def _best_grid(columns: Tensor, importance: Tensor, format: Format, symmetric: bool) -> _Grid:
    """Return, for each group, the scale and zero under which rounding to the nearest step costs least."""
    padding = -len(columns) % format.group
    # [groups, a group's columns, rows]
    groups = functional.pad(columns, (0, 0, 0, padding)).view(-1, format.group, columns.shape[1])
    scales, zeros = _candidate_grids(groups, format, symmetric)
    errors = torch.zeros_like(scales)
    if len(scales) > 1:
        group_importance = functional.pad(importance, (0, padding)).view(-1, 1, format.group)
        errors = _grid_errors(groups, group_importance, scales, zeros, format)
    best = errors.min(0, keepdim=True).indices
    return _Grid(format, symmetric, scales.gather(0, best)[0, :, 0], zeros.gather(0, best)[0, :, 0])


def _candidate_grids(groups: Tensor, format: Format, symmetric: bool) -> tuple[Tensor, Tensor]:
    """Return the scales and the zeros that are tried, as [candidates, groups, 1, rows]. At 8 bits there is one."""
    largest_integer = 2**format.bits - 1
    middle = 2 ** (format.bits - 1)
    low = groups.amin(1, keepdim=True).clamp_max(0)
    high = groups.amax(1, keepdim=True).clamp_min(0)
    if symmetric:
        # Around the middle there is one more step below than above, so the value of largest size is sent below.
        peak = torch.where(high > -low, high, low)
        unclipped_scales = peak / -middle
    else:
        unclipped_scales = (high - low) / largest_integer

    shares = _RANGE_SHARES if format.bits < 8 else _RANGE_SHARES[:1]
    scales = unclipped_scales * torch.tensor(shares).view(-1, 1, 1, 1)
    # They are stored in fp16, so the rounding must be done with those very values.
    scales = torch.from_numpy(in_fp16(scales.numpy())).float()
    if symmetric:
        return scales, torch.full_like(scales, middle)
    zeros = (largest_integer / 2 - (high + low) / 2 / scales).round()
    return scales, zeros.clamp_(0, largest_integer)


def _grid_errors(groups: Tensor, importance: Tensor, scales: Tensor, zeros: Tensor, format: Format) -> Tensor:
    """Return the cost of rounding each group to the nearest steps of each candidate grid."""
    largest_integer = 2**format.bits - 1
    errors = torch.zeros_like(scales)
    groups_at_once = max(1, _WEIGHTS_IN_CACHE // groups[0].numel())
    for start in range(0, len(groups), groups_at_once):
        span = slice(start, start + groups_at_once)
        for scale, zero, error in zip(scales[:, span], zeros[:, span], errors[:, span], strict=True):
            unrounded = groups[span] / scale
            steps = unrounded.round().clamp_(-zero, largest_integer - zero)
            squared_errors = steps.sub_(unrounded).square_()
            error += importance[span] @ squared_errors * scale.square()
    return errors
