"""Gathers each matrix's Hessian for GPTQ: the sum of its input vectors' outer products, each times its importance.

The Hessians of a whole model would not fit in memory, so the inputs go through it in lockstep, and only a few are
being summed at any time.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from exportgate.make.quantising.differentiable import DifferentiableModel
from exportgate.make.quantising.lockstep import in_lockstep
from exportgate.make.quantising.matrix_uses import MatrixUse, MatrixWatcher, ParameterMatrix
from exportgate.make.quantising.sensitivity import MeasuredProduct, SensitivityMeasurement
from exportgate.pipelines.items import Item

# A Hessian is symmetric, so only its upper triangle is summed, in strips of this many rows.
_STRIP_ROWS = 256
# Vectors are added this many at a time, since one large product is quicker than many small ones.
_VECTORS_AT_ONCE = 1024


def hessians(
    model: DifferentiableModel, measurement: SensitivityMeasurement
) -> Iterator[tuple[ParameterMatrix, Tensor | None]]:
    """Yield each measured matrix with its Hessian, as soon as that is whole. One that is in no product has None."""
    products_left = Counter(product.matrix for products in measurement.products for product in products)
    for matrix in measurement.sums:
        if matrix not in products_left:
            yield matrix, None

    order = _order_of_use(measurement.products)
    producers = []
    ranks = []
    for item, products in zip(measurement.items, measurement.products, strict=True):
        producers.append(partial(_hand_over_vectors, model, item, products))
        ranks.append([order[product.matrix] for product in products])

    open_sums: defaultdict[ParameterMatrix, _HessianSum] = defaultdict(_HessianSum)
    for matrix, vectors in in_lockstep(producers, ranks):
        open_sums[matrix].add(vectors)
        products_left[matrix] -= 1
        if products_left[matrix] == 0:
            yield matrix, open_sums.pop(matrix).finish()


def _order_of_use(products_by_input: Sequence[Sequence[MeasuredProduct]]) -> dict[ParameterMatrix, int]:
    """Return each matrix's place in the order in which the model uses them."""
    order: dict[ParameterMatrix, int] = {}
    # The longest run has the parts that other inputs skip, such as a vision encoder, in their places.
    for products in sorted(products_by_input, key=len, reverse=True):
        for product in products:
            order.setdefault(product.matrix, len(order))
    return order


def _hand_over_vectors(
    model: DifferentiableModel,
    item: Item,
    products: Sequence[MeasuredProduct],
    hand_over: Callable[[tuple[ParameterMatrix, Tensor]], None],
) -> None:
    """Run one input again, and hand over each product's vectors times the roots of their measured importances."""
    remaining = iter(products)

    def on_use(use: MatrixUse, call: Callable[[], Tensor]) -> Tensor:
        if use.kind == "product":
            measured = next(remaining)
            vectors = use.vectors(use.inputs)
            if measured.matrix is use.matrix and len(measured.importances) == len(vectors):
                weighted = vectors * measured.importances.sqrt()[:, None]
            else:
                # A near-tie in a router has fallen the other way this time, so the product gives no vectors.
                weighted = measured.matrix.rows[:0]
            hand_over((measured.matrix, weighted))
        return call()

    with torch.no_grad(), MatrixWatcher(model.matrices, on_use):
        model.outputs(item)


class _HessianSum:
    """The sum of the outer products of one matrix's vectors."""

    def __init__(self) -> None:
        self._pending: list[Tensor] = []
        self._upper: Tensor | None = None

    def add(self, vectors: Tensor) -> None:
        """Add some [vectors, width]."""
        self._pending.append(vectors)
        if sum(map(len, self._pending)) >= _VECTORS_AT_ONCE:
            self._add_pending()

    def finish(self) -> Tensor:
        """Return the whole Hessian."""
        if self._pending:
            self._add_pending()
        assert self._upper is not None
        return self._upper.triu() + self._upper.triu(1).T

    def _add_pending(self) -> None:
        vectors = torch.cat(self._pending)
        self._pending = []
        width = vectors.shape[1]
        if self._upper is None:
            self._upper = torch.zeros(width, width)
        for start in range(0, width, _STRIP_ROWS):
            strip = slice(start, start + _STRIP_ROWS)
            self._upper[strip, start:].addmm_(vectors[:, strip].T, vectors[:, start:])
