"""The reference's answers on disk.

A language model's logits are its last hidden state times a matrix that the checkpoint has, so a row of them is stored
as that much shorter state. A row that the product does not give back, as after a soft-cap, is stored whole.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import scale
from exportgate.sources.tensor_files import tensors_in

_STATES = "states of the logits"
# As a share of the logits' usual size. Two fp32 products that add up in another order differ by a third of this.
_EXACT = 3e-5
# A narrower row is not worth it, and a larger matrix would take too much of the memory of pytest's own process.
_NARROWEST, _LARGEST = 8192, 2**26
# States are fitted on this many columns for each of their values.
_COLUMNS = 4


def save(answer: Answer, path: Path, checkpoint: Path) -> None:
    head = _head(checkpoint, answer.logits.shape[-1]) if len(answer.logits) else None
    if head and (states := head.states(answer.logits)) is not None:
        answer = replace(answer, logits=answer.logits[:0], extras={**answer.extras, _STATES: states})
    answer.save(path)


def load(path: Path, checkpoint: Path) -> Answer:
    answer = Answer.load(path)
    extras = dict(answer.extras)
    if (states := extras.pop(_STATES, None)) is None:
        return answer
    if (head := _head(checkpoint, answer.logits.shape[-1])) is None:
        raise ValueError("the checkpoint no longer has the matrix")
    return replace(answer, logits=head.logits(states), extras=extras)


def prepare(checkpoint: Path, width: int) -> None:
    """Before a fork, so that the copies need not each do this."""
    if head := _head(checkpoint, width):
        head.states(np.zeros((1, width), np.float32))


@dataclass(frozen=True)
class _Head:
    matrix: Array

    def logits(self, states: Array) -> Array:
        with _one_thread():
            return np.asarray(states @ self.matrix.T)

    def states(self, logits: Array) -> Array | None:
        with _one_thread(), np.errstate(all="ignore"):
            columns, inverse = self._fit
            states: Array = (logits[:, columns] @ inverse).astype(np.float32)
            errors = np.abs(self.logits(states) - logits).max(1)
        return states if (errors <= _EXACT * scale(logits[:, columns])).all() else None

    @cached_property
    def _fit(self) -> tuple[Array, Array]:
        count, width = self.matrix.shape
        columns = np.linspace(0, count - 1, _COLUMNS * width).astype(np.int64)
        part = np.nan_to_num(self.matrix[columns]).astype(np.float64)
        return columns, part @ np.linalg.pinv(part.T @ part, hermitian=True)


def _one_thread() -> AbstractContextManager[object]:
    """After a product, numpy's threads spin for a while, on the cores that a model needs."""
    from threadpoolctl import threadpool_limits

    limits: AbstractContextManager[object] = threadpool_limits(1, "blas")
    return limits


@lru_cache(maxsize=1)
def _head(checkpoint: Path, width: int) -> _Head | None:
    """An untied head, or else the embedding. Reading and writing choose alike, whichever it is."""
    files = sorted(checkpoint.glob("model*.safetensors")) if width >= _NARROWEST else ()
    tensors = {name: each for file in files for name, each in tensors_in(file).items()}
    fitting = (name for name, each in tensors.items() if len(each.shape) == 2 and each.shape[0] == width)
    name = min(fitting, key=lambda name: ("head" not in name and "_out" not in name, name), default=None)
    if name is None or not _COLUMNS * tensors[name].shape[1] < width <= _LARGEST / tensors[name].shape[1]:
        return None
    matrix = tensors[name].floats()
    return None if matrix is None else _Head(matrix)
