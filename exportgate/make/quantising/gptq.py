"""GPTQ: rounds a matrix one column at a time, and lets the later columns make up for the error so far.

Columns go in order of importance and groups keep their places, so the result needs no index of its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from exportgate.core.precision import Format
from exportgate.make.rewrites.packing import Rounded, in_fp16, joined, nibbles

_COLUMNS_AT_ONCE, _ROWS_AT_ONCE, _IN_CACHE = 64, 4096, 2**17
# The shares of a group's range that are tried. What lies beyond is clipped, for a finer step.
_RANGES = (1.0, 0.96, 0.92, 0.88, 0.83)
# No weight is moved by more steps than this before it is rounded. The audit of weights can then tell a wrong one.
_FARTHEST = 1.5


def gptq(rows: Tensor, hessian: Tensor, formats: Sequence[Format], symmetric: bool) -> list[tuple[Rounded, Tensor]]:
    """For each format, the matrix and each row's error under the `hessian`. If that is diagonal, it is a vector."""
    order, feedback, importance = torch.arange(len(hessian)), None, hessian
    if hessian.dim() == 2:
        # hessian = factor @ factor.T with an upper factor, whose columns say what each error does to a later one.
        order = hessian.diagonal().argsort(descending=True, stable=True)
        factor = torch.linalg.cholesky(hessian[order.flip(0)][:, order.flip(0)]).flip(0, 1)
        feedback, importance = (factor / factor.diagonal()).T.contiguous(), factor.diagonal().square()[order.argsort()]
    rows_split = torch.split(rows, _ROWS_AT_ONCE)
    pieces = [_rounded(piece, order, feedback, importance, formats, symmetric) for piece in rows_split]
    return [(joined([r for r, _ in each]), torch.cat([e for _, e in each])) for each in zip(*pieces, strict=True)]


def _rounded(
    rows: Tensor, order: Tensor, feedback: Tensor | None, importance: Tensor, formats: Sequence[Format], symmetric: bool
) -> list[tuple[Rounded, Tensor]]:
    """All the formats lie side by side, with a line for each of the matrix's columns, so one loop serves them."""
    count, width, columns = *rows.shape, rows.T.contiguous()
    grids = [_grid(columns, importance, format, symmetric or format.bits == 8) for format in formats]
    scales, zeros = (
        torch.cat([grid[part][order // format.group] for grid, format in zip(grids, formats, strict=True)], 1)
        for part in (0, 1)
    )
    tops = torch.tensor([2.0**format.bits - 1 for format in formats]).repeat_interleave(count)
    weights = columns[order].repeat(1, len(formats))
    plain = weights / scales
    lows, highs = -zeros, tops - zeros
    if feedback is None:
        wanted, steps = weights, plain.round().clamp_(lows, highs)
    else:
        nearest = plain.clamp_(lows, highs)
        lows, highs = lows.maximum(nearest - _FARTHEST), highs.minimum(nearest + _FARTHEST)
        wanted, steps = _in_turn(weights, scales, lows, highs, feedback)
    errors = importance[order] @ wanted.addcmul(steps, scales, value=-1).square_()
    integers = steps.add_(zeros).to(torch.uint8)[order.argsort()]
    found = []
    for format, (scale, zero), part, error in zip(
        formats, grids, torch.split(integers, count, 1), torch.split(errors, count), strict=True
    ):
        data = torch.nn.functional.pad(part.T, (0, -width % format.group)).contiguous()
        data = data.view(count, -1, format.group)
        if width % format.group:
            data[:, -1, width % format.group :] = zero[-1, :, None]
        own = None if symmetric or format.bits == 8 else zero.T.to(torch.uint8).contiguous().numpy()
        packed = data.numpy() if format.bits == 8 else nibbles(data.numpy())
        found.append((Rounded(format, packed, scale.T.half().contiguous().numpy(), own), error))
    return found


def _in_turn(weights: Tensor, scales: Tensor, lows: Tensor, highs: Tensor, feedback: Tensor) -> tuple[Tensor, Tensor]:
    """What each weight was to be, given the errors before it, and its whole number of steps."""
    wanted, steps, errors = weights.clone(), torch.empty_like(weights), torch.zeros_like(weights)
    for start in range(0, len(weights), _COLUMNS_AT_ONCE):
        span = slice(start, start + _COLUMNS_AT_ONCE)
        wanted[span].addmm_(feedback[span, :start], errors[:start])
        near = errors[span].T
        lines = (each[span] for each in (wanted, steps, errors, weights, scales, lows, highs, feedback[:, span]))
        for want, step, error, weight, scale, low, high, share in zip(*lines, strict=True):
            torch.div(want.addmv_(near, share), scale, out=step).clamp_(low, high).round_()
            torch.addcmul(weight, step, scale, value=-1, out=error)
    return wanted, steps


def _grid(columns: Tensor, importance: Tensor, format: Format, symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scales and zeros [groups, rows] under which rounding costs least."""
    padding, top = -len(columns) % format.group, 2**format.bits - 1
    groups = torch.nn.functional.pad(columns, (0, 0, 0, padding)).view(-1, format.group, columns.shape[1])
    shares = torch.nn.functional.pad(importance, (0, padding)).view(-1, 1, format.group)
    low, high = groups.amin(1, keepdim=True).clamp_max(0), groups.amax(1, keepdim=True).clamp_min(0)
    # Around half the range there is one more step below zero than above, so the largest value is sent there.
    whole = torch.where(high > -low, high, low) / -(top // 2 + 1) if symmetric else (high - low) / top
    ranges = torch.tensor(_RANGES if format.bits < 8 else _RANGES[:1]).view(-1, 1, 1, 1)
    scales = torch.from_numpy(in_fp16((whole * ranges).numpy())).float()
    zeros = torch.full_like(scales, top // 2 + 1) if symmetric else (top / 2 - (high + low) / 2 / scales).round()
    zeros, errors, each = zeros.clamp_(0, top), torch.zeros_like(scales), max(1, _IN_CACHE // groups[0].numel())
    for span in (slice(start, start + each) for start in range(0, len(groups) * (len(ranges) > 1), each)):
        for scale, zero, error in zip(scales[:, span], zeros[:, span], errors[:, span], strict=True):
            exact = groups[span] / scale
            error += shares[span] @ exact.round().clamp_(-zero, top - zero).sub_(exact).square_() * scale.square()
    best = errors.min(0, keepdim=True).indices
    return scales.gather(0, best)[0, :, 0], zeros.gather(0, best)[0, :, 0]
