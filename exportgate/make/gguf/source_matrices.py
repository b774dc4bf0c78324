"""Finds which of the PyTorch model's matrices each matrix of an F32 GGUF file is.

The converter renames tensors, transposes and splits some, and reorders their rows. It leaves the values of a row as
they are, so a row is found by its bytes.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from exportgate.core.arrays import Array
from exportgate.llamacpp.header import GgufFile, GgufTensor
from exportgate.make.quantising.matrix_uses import ParameterMatrix


@dataclass(frozen=True, eq=False)
class FileMatrix:
    """One matrix of the file: a whole tensor, or one expert of a stack."""

    tensor: GgufTensor
    # Its place in the stack, which is 0 for a whole tensor.
    index: int
    # None if the converter has changed its values, or if the model never used it.
    source: ParameterMatrix | None
    # The source's number for each of its rows.
    source_rows: Array

    @property
    def rows(self) -> Array:
        """Its values, as [outputs, inputs]."""
        rows: Array = matrices_of(self.tensor)[self.index]
        return rows


def matrices_of(tensor: GgufTensor) -> Array:
    """Return an F32 tensor's values as a stack of one matrix or more, without reading them."""
    values: Array = tensor.blocks.view(np.float32)
    return values.reshape(-1, *tensor.shape[-2:])


def find_sources(gguf: GgufFile, sources: Iterable[ParameterMatrix]) -> list[FileMatrix]:
    """Return each matrix of the file, with the one among `sources` that has all its rows, if there is one."""
    row_numbers = {source: _row_numbers(source.rows.numpy()) for source in sources}
    found = []
    for tensor in gguf.tensors.values():
        if not tensor.is_matrix or tensor.type.name != "F32":
            continue
        for index, rows in enumerate(matrices_of(tensor)):
            hashes = _row_hashes(rows)
            source = next((each for each, known in row_numbers.items() if all(row in known for row in hashes)), None)
            source_rows = [row_numbers[source][row] for row in hashes] if source else []
            found.append(FileMatrix(tensor, index, source, np.array(source_rows, np.int64)))
    return found


def _row_numbers(rows: Array) -> dict[int, int]:
    return {row: number for number, row in enumerate(_row_hashes(rows))}


def _row_hashes(rows: Array) -> list[int]:
    return [hash(row.tobytes()) for row in rows]
