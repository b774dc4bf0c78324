"""Rounds each of the source's matrices in several formats, layer by layer, into a folder. This runs in a worker."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from exportgate.core.precision import Format
from exportgate.make.quantising.calibration import Entry, write_entry, write_index
from exportgate.make.quantising.gptq import gptq
from exportgate.make.quantising.lockstep import in_step
from exportgate.make.quantising.products import Use, Watching, Weight
from exportgate.make.quantising.running import Running
from exportgate.make.quantising.sensitivity import Measured, measure
from exportgate.make.rewrites.packing import GROUP, fingerprint, grouped_formats
from exportgate.models.source import SourceModel
from exportgate.pipelines.items import Item

# Other input differs from that which was seen, and the more so the less was seen. So the Hessian is drawn towards its
# diagonal by this many times its width over its count of vectors, and gets this share of the mean of its diagonal.
_SHRINKING, _DAMPING = 0.5, 0.01
_STRIP, _GATHERED = 256, 1024


def calibrate(
    source: SourceModel, items: Iterable[Item], vectors: int, symmetric: bool, tell: Callable[[str], None], folder: Path
) -> None:
    """A `symmetric` format has no zero points. Experts never have any."""
    running = Running(source)
    measured = measure(running, items, vectors, tell)
    keys, entries = {weight: fingerprint(weight.rows.numpy()) for weight in measured.sums}, {}
    with torch.inference_mode():
        for number, (weight, hessian) in enumerate(hessians(running, measured), 1):
            tell(f"rounding {weight.name}, {number} of {len(measured.sums)}")
            entries[keys[weight]] = _round(weight, hessian, measured, symmetric, folder / keys[weight])
    write_index(folder, {key: entries[key] for key in keys.values()}, len(measured.products), measured.guessed)


def hessians(running: Running, measured: Measured) -> Iterator[tuple[Weight, Tensor | None]]:
    """For each weight, the sum of its vectors' outer products, each times its pull. Only a few are open at a time."""
    products = measured.products
    left = Counter(weight for each in products for weight, _ in each)
    # The longest run has the parts that others skip, such as a vision tower, in their places.
    places: dict[Weight, int] = {}
    for weight, _ in (pair for each in sorted(products, key=len, reverse=True) for pair in each):
        places.setdefault(weight, len(places))
    yield from ((weight, None) for weight in measured.sums if weight not in left)

    def work(index: int, hand: Callable[[tuple[Weight, Tensor]], None]) -> None:
        expected = iter(products[index])

        def seen(use: Use, make: Callable[[], Tensor]) -> Tensor:
            if use.kind == "product":
                (weight, pulls), vectors = next(expected), use.vectors(use.inputs)
                # A near-tie in a router may have fallen the other way.
                same = weight is use.weight and len(pulls) == len(vectors)
                hand((weight, vectors * _weighed(pulls)[:, None] if same else weight.rows[:0]))
            return make()

        with torch.no_grad(), Watching(running.weights, seen):
            running.outputs(measured.items[index])

    sums, gathered = dict[Weight, Tensor](), dict[Weight, list[Tensor]]()
    works = [partial(work, index) for index in range(len(products))]
    for weight, vectors in in_step(works, [[places[weight] for weight, _ in each] for each in products]):
        left[weight] -= 1
        gathered.setdefault(weight, []).append(vectors)
        if not left[weight] or sum(map(len, gathered[weight])) >= _GATHERED:
            block, width = torch.cat(gathered.pop(weight)), vectors.shape[1]
            upper = sums[weight] = sums[weight] if weight in sums else torch.zeros(width, width)
            for start in range(0, width, _STRIP):
                upper[start : start + _STRIP, start:].addmm_(block[:, start : start + _STRIP].T, block[:, start:])
        if not left[weight]:
            upper = sums.pop(weight)
            yield weight, upper.triu() + upper.triu(1).T


def _weighed(pulls: Tensor) -> Tensor:
    return pulls.sqrt()


def _round(weight: Weight, hessian: Tensor | None, measured: Measured, symmetric: bool, file: Path) -> Entry:
    sums, sensitivity, (count, width) = measured.sums[weight], measured.sensitivity(weight), weight.rows.shape
    product, table = float(sensitivity.inputs.sum()), float(sensitivity.columns.sum()) * count
    formats = _formats(width) if sums.multiplied or table else []
    diagonal = torch.from_numpy(sensitivity.inputs + sensitivity.columns * count)
    diagonal = diagonal / diagonal.mean() + _DAMPING if diagonal.any() else torch.ones(width)
    scaled = diagonal
    if hessian is not None and product and hessian.any():
        kept = sums.vectors / (sums.vectors + _SHRINKING * width)
        scaled = hessian * (kept * width * product / (product + table) / hessian.trace())
        scaled.diagonal().add_((diagonal - scaled.diagonal()).clamp_min(_DAMPING))
    rounded = gptq(weight.rows, scaled, formats, symmetric or weight.is_part) if formats else []
    # A table's rows all count alike, and a product's by what hangs on their outputs.
    shares = (torch.from_numpy(sensitivity.outputs) * product + table / count) / width
    costs = {str(each.format): float(shares @ errors) for each, errors in rounded}
    write_entry(file, sensitivity, [each for each, _ in rounded])
    return Entry(weight.name, costs, calibrated=bool(formats and (product or table)))


def _formats(width: int) -> list[Format]:
    """Those that gain by it. At 8 bits one is enough."""
    grouped = grouped_formats(width)
    narrow = [Format(4, GROUP // 2)] * (width % GROUP == GROUP // 2)
    return [*narrow, *(each for each in grouped if each.bits == 4), next(each for each in grouped if each.bits == 8)]
