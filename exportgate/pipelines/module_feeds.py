"""Makes a module's inputs from rows of its samples, at any size of their free axes."""

from collections.abc import Mapping, Sequence

import numpy as np

from exportgate.core.arrays import Array
from exportgate.pipelines.items import RowItem, as_type
from exportgate.pipelines.module_facts import BATCH, ModuleFacts, TensorFacts
from exportgate.pipelines.probe import Probe


def resized_rows(
    arrays: Mapping[str, Array], inputs: Mapping[str, TensorFacts], rows: Sequence[int], sizes: Mapping[str, int]
) -> dict[str, Array]:
    """Return these rows of each input, with the free axes that `sizes` names cut short or repeated to that size."""
    feeds = {}
    for name, facts in inputs.items():
        values = arrays[name].take(rows, axis=0, mode="wrap")
        for axis, axis_name in facts.free.items():
            if axis_name != BATCH and axis_name in sizes:
                values = values.take(range(sizes[axis_name]), axis=axis, mode="wrap")
        feeds[name] = values.astype(facts.dtype, copy=False)
    return feeds


def probe_feeds(arrays: Mapping[str, Array], facts: ModuleFacts, probe: Probe) -> dict[str, Array]:
    """Return a probe's inputs. For an artifact of one batch size, its rows are repeated until they fill that."""
    items = [as_type(item, RowItem) for item in probe.items]
    fixed = dict(probe.fixed_axes)
    rows = [items[index % len(items)].row for index in range(fixed.get(BATCH, len(items)))]
    feeds = resized_rows(arrays, facts.inputs, rows, facts.sizes_by_name(items[0].size) | fixed)
    if items[0].constant is not None:
        for name, values in feeds.items():
            # An index or a mask may mean nothing once it is changed.
            if facts.inputs[name].is_float:
                feeds[name] = np.full_like(values, items[0].constant)
    return feeds
