"""How much an error in each weight costs, from one pass forwards and one backwards for each input."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from exportgate.core.errors import GateError
from exportgate.make.quantising.costs import BLOCKS, Sensitivity
from exportgate.make.quantising.products import Use, Watching, Weight
from exportgate.make.quantising.running import Running, nudged
from exportgate.pipelines.items import Item

_FEWEST_INPUTS = 4
# A narrow model needs no more vectors than this many times its width.
_TIMES_THE_WIDTH = 8


@dataclass
class Sums:
    """Over the vectors that one weight was applied to. A vector's `pull` is the square of its result's gradient."""

    # That square for each output; each input's square times the pull; and for a table, that square for each column.
    outputs: Tensor
    inputs: Tensor
    columns: Tensor
    # By BLOCKS: the variance of each input's rounding to 8 bits, times the pull.
    noise: Tensor
    vectors: int = 0
    multiplied: bool = False


@dataclass
class Measured:
    sums: dict[Weight, Sums] = field(default_factory=dict)
    # The inputs that were used, and for each its products in order, with their vectors' pulls.
    items: list[Item] = field(default_factory=list)
    products: list[list[tuple[Weight, Tensor]]] = field(default_factory=list)
    answers: int = 0
    # Whether some gradient could not be had, so that a weight's cost is only the error in its own result.
    guessed: bool = False

    def sensitivity(self, weight: Weight) -> Sensitivity:
        sums, share = self.sums[weight], 0.5 / self.answers
        outputs = sums.outputs / sums.outputs.sum().clamp_min(1e-30)
        noise = sums.noise @ (outputs @ weight.rows.square()) if sums.multiplied else torch.zeros(len(BLOCKS))
        inputs, columns = sums.inputs * share, sums.columns * share / len(outputs)
        return Sensitivity(outputs.numpy(), inputs.numpy(), columns.numpy(), (noise * share).numpy())


@contextmanager
def _without_denormals() -> Iterator[None]:
    """Squares of small gradients are such numbers, and arithmetic on them is many times slower."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@_without_denormals()
def measure(running: Running, items: Iterable[Item], vectors: int, tell: Callable[[str], None]) -> Measured:
    """It stops once the weights have each met that many `vectors` on average."""
    found, chance, anchor = Measured(), torch.Generator().manual_seed(0), torch.zeros((), requires_grad=True)
    uses: list[tuple[Use, Tensor]] = []
    work = 0

    def seen(use: Use, make: Callable[[], Tensor]) -> Tensor:
        nonlocal work
        rows, result = use.weight.rows, make() + anchor
        if use.weight not in found.sums:
            (count, width), zeros = rows.shape, torch.zeros
            found.sums[use.weight] = Sums(zeros(count), zeros(width), zeros(width), zeros(len(BLOCKS), width))
        found.sums[use.weight].multiplied |= use.kind == "product"
        pulls = torch.zeros(result.numel() // result.shape[use.axis])
        work += len(pulls) * rows.numel() * (use.kind != "table")
        uses.append((use, pulls))
        add = partial(_add, found.sums[use.weight], use, pulls)
        if found.guessed:
            add(torch.ones_like(result) / result.norm(dim=use.axis, keepdim=True).clamp_min(1e-6))
        elif result.requires_grad:
            result.register_hook(add)  # type: ignore[no-untyped-call]
        return result

    for number, item in enumerate(items, 1):
        tell(f"measuring sensitivity, input {number}")
        uses.clear()
        with torch.set_grad_enabled(not found.guessed), Watching(running.weights, seen):
            outputs = running.outputs(item)
        if not all(values.isfinite().all() for values in outputs.values()):
            raise GateError(f"the source's output for {item.name} is not finite, so it cannot be calibrated.")
        total, answers = nudged(outputs, chance)
        try:
            if not found.guessed:
                total.backward()  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            print(f"no gradients: {error}")
            found, work = Measured(guessed=True), 0
            with torch.no_grad(), Watching(running.weights, seen):
                uses.clear()
                running.outputs(item)
        found.answers += answers
        found.items.append(item)
        found.products.append([(use.weight, pulls) for use, pulls in uses if use.kind == "product"])
        enough = min(vectors, _TIMES_THE_WIDTH * max((weight.rows.shape[1] for weight in found.sums), default=0))
        if number >= _FEWEST_INPUTS and work >= enough * sum(weight.rows.numel() for weight in found.sums):
            break
    return found


def _add(sums: Sums, use: Use, pulls: Tensor, gradient: Tensor | None) -> None:
    if gradient is None or not len(pulls):
        return
    squares = use.vectors(gradient).square().nan_to_num_(0, 0)
    sums.vectors += len(pulls)
    if use.kind == "table":
        sums.columns += squares.sum(0)
        return
    inputs = use.vectors(use.inputs)
    pulls += squares.sum(1)
    sums.outputs += squares.sum(0)
    if use.kind == "kernel":
        energy = inputs.square().mean(0)
        spread = len(sums.inputs) // len(energy) if len(sums.inputs) % len(energy) == 0 else 0
        sums.inputs += pulls.sum() * (energy.repeat_interleave(spread) if spread else energy.mean())
        return
    inputs, width = inputs.square(), inputs.shape[1]
    sums.inputs += pulls @ inputs
    peaks = torch.nn.functional.pad(inputs, (0, -width % max(BLOCKS))).view(len(inputs), -1, 32).amax(2)
    for row, block in zip(sums.noise, BLOCKS, strict=True):
        each = peaks.view(len(peaks), -1, block // 32).amax(2) if block else peaks.max().expand_as(peaks)
        row += (pulls @ each).repeat_interleave(block or 32)[:width] / (12 * 127**2)
