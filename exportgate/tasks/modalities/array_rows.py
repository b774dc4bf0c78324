"""Rows of the user's arrays, which go to a module as they are. Nothing is built in."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from exportgate.core.arrays import Array, digest_arrays
from exportgate.inputs.arrays import read_arrays, row_count
from exportgate.pipelines.facts import Samples
from exportgate.pipelines.items import RowItem
from exportgate.pipelines.pipeline import Pipeline
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Modality

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The most rows that are used, and the most values in them all, unless that leaves fewer rows than a steady mean needs.
_MOST_ROWS = 1000
_MOST_VALUES = 40_000_000
_FEWEST_FOR_A_MEAN = 16
# One row in this many is not scored, so that it can calibrate. Fewer than twice as many rows are all scored.
_CALIBRATION_PERIOD = 4


class ArrayRows(Modality):
    """The rows of an .npz or .safetensors file. `pipelines/module_feeds.py` turns them into a module's inputs."""

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        assert own is not None
        arrays = read_arrays(own)
        rows = [_item(arrays, own, row) for row in _chosen_rows(arrays)]
        notes = []
        if len(rows) < row_count(arrays):
            notes.append(f"{len(rows):,} of your {row_count(arrays):,} rows are used, evenly spaced")

        calibration = []
        if len(rows) >= 2 * _CALIBRATION_PERIOD:
            calibration = rows[_CALIBRATION_PERIOD - 1 :: _CALIBRATION_PERIOD]
        held_out = set(calibration)
        scored = tuple(row for row in rows if row not in held_out)
        return Samples(builtin=(), own=scored, natural=(), calibration=tuple(calibration), notes=tuple(notes))


def _chosen_rows(arrays: Mapping[str, Array]) -> list[int]:
    """Return the numbers of all the rows, or of as many as are affordable."""
    values_in_a_row = sum(array[0].size for array in arrays.values())
    affordable = max(_FEWEST_FOR_A_MEAN, _MOST_VALUES // max(1, values_in_a_row))
    count = min(row_count(arrays), _MOST_ROWS, affordable)
    return [int(row) for row in np.linspace(0, row_count(arrays) - 1, count).round()]


def _item(arrays: Mapping[str, Array], file: Path, row: int) -> RowItem:
    digest = digest_arrays(*(arrays[name][row] for name in sorted(arrays)))
    return RowItem(f"row {row}", row=row, digest=digest, least=1, own=True, origin=f"{file.name}, row {row}")
