"""The Model of a user's module or of its export. Both get the same rows through it."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import Refused
from exportgate.metrics.answer import Answer
from exportgate.models.graph import recording
from exportgate.models.graph.loaded_graphs import Feeds, Returned
from exportgate.models.graph.model import GraphModel
from exportgate.models.graph.ports import GraphPorts
from exportgate.pipelines.module_facts import BATCH, ModuleFacts, TensorFacts
from exportgate.pipelines.probe import Probe, Tampering
from exportgate.timing.workload import Workload


@dataclass(frozen=True)
class ModuleModel(GraphModel):
    """One loaded graph, or the module itself. Its answers have one position for each row."""

    # The inputs of timed requests by their batch size, so that making them is not timed.
    _timed_feeds: dict[int, Feeds] = field(default_factory=dict)

    def answer(self, probe: Probe) -> Answer:
        """Feed the probe's rows, and return every output: floats in standard units, and the rest as integers."""
        feeds = self.prepare(probe, None)
        outputs = self._outputs(feeds, self._graphs().tampering(probe) or Tampering())
        floats = {}
        integers = {}
        for name, values in outputs.items():
            facts = self._module.outputs[name]
            if facts.is_float and values.ndim:
                values = self._graphs().as_compared(probe, name, values)
            # Rows that only fill a fixed batch are left out.
            rows = by_row(values, facts, _row_count(feeds))[: probe.batch]
            if facts.is_float:
                floats[name] = self._standardised(name, rows)
            else:
                integers[name] = _as_integers(name, rows)
        return _recorded(floats, integers, probe.batch)

    def trace(self, probe: Probe) -> dict[str, Array]:
        """Return the outputs of the layers that it was loaded to show, in the order of their computation."""
        returned = self._run(self.prepare(probe, None))
        return recording.module_rows(self._graphs().module_outputs(self._ports.role, returned), None)

    def overwritten(self, probe: Probe) -> dict[str, bool]:
        """Return, for each output of one call, whether the next call changes it."""
        held = self._outputs(self.prepare(probe, None), Tampering())
        copies = {name: values.copy() for name, values in held.items()}
        self._run(self.prepare(probe.reworded(), None))
        return {name: not np.array_equal(held[name], copies[name], equal_nan=True) for name in held}

    def serve(self, workload: Workload) -> Iterator[str]:
        """Make one request that is timed, of the first rows of the samples."""
        if workload.batch not in self._timed_feeds:
            rows = self.facts.samples.own
            items = tuple(rows[index % len(rows)] for index in range(workload.batch))
            limits = self.wiring.limits
            self._timed_feeds[workload.batch] = self.prepare(Probe("", items).fit(limits), None)
        for values in self._run(self._timed_feeds[workload.batch]).values():
            self.sessions[self._ports.role].to_host(values)
        yield "encode"

    @property
    def _module(self) -> ModuleFacts:
        assert self.facts.module
        return self.facts.module

    @property
    def _ports(self) -> GraphPorts:
        assert self.wiring.module
        return self.wiring.module.ports

    def _run(self, feeds: Feeds) -> Returned:
        return self._graphs().run(self._ports, feeds)

    def _outputs(self, feeds: Feeds, tampering: Tampering) -> dict[str, Array]:
        """Return each of the module's outputs by its name. They may share the runtime's memory."""
        returned = self._run(tampering.apply(feeds))
        # A diagnosis may have two outputs read in each other's place.
        read_as = dict(zip(tampering.swapped, reversed(tampering.swapped), strict=True))
        outputs = {}
        for name, facts in self._module.outputs.items():
            port = self._ports.outputs.get(read_as.get(name, name))
            if port is None or port.name not in returned:
                raise Refused(f"it gives no {name}")
            outputs[name] = np.asarray(self.sessions[self._ports.role].to_host(returned[port.name]))
            _require_shape(name, outputs[name], facts, _free_sizes(self._module, feeds))
        return outputs

    def _standardised(self, name: str, rows: Array) -> Array:
        scale = self._module.scales[name]
        if rows.shape[1] % len(scale.spread):
            raise Refused(f"{name} has {rows.shape[1]} values in a row, and the source's {len(scale.spread)} columns")
        return scale.standardised(rows)


def by_row(values: Array, output: TensorFacts, batch: int) -> Array:
    """Return an output as [row, value]. One that has no part for each row, such as a mean, is whole in every row."""
    if BATCH in output.axes and values.ndim == len(output.axes):
        values = np.moveaxis(values, output.axes.index(BATCH), 0)
    # A first axis that is free may hold the rows one after another, as that of [batch * length, classes] does.
    has_rows = BATCH in output.axes or (0 in output.free and values.ndim > 0 and len(values) % batch == 0)
    if has_rows:
        return values.reshape(batch, values.size // batch)
    return np.tile(values.reshape(1, -1), (batch, 1))


def _row_count(feeds: Feeds) -> int:
    return len(next(iter(feeds.values())))


def _free_sizes(module: ModuleFacts, feeds: Feeds) -> dict[str, int]:
    """Return the size of each free axis in some inputs, by its name."""
    sizes = {}
    for name, facts in module.inputs.items():
        for axis, axis_name in facts.free.items():
            sizes[axis_name] = feeds[name].shape[axis]
    return sizes


def _require_shape(name: str, values: Array, output: TensorFacts, free_sizes: Mapping[str, int]) -> None:
    """Raise Refused unless an output has a row for each row of the inputs, and the sizes that the module fixes."""
    expected = [free_sizes[BATCH] if size == BATCH else size for size in output.axes]
    # squeeze() drops whichever axes happen to have a size of 1.
    for kept in itertools.combinations(range(len(expected)), values.ndim):
        shape = [1] * len(expected)
        for axis, size in zip(kept, values.shape, strict=True):
            shape[axis] = size
        if all(found == size for found, size in zip(shape, expected, strict=True) if isinstance(size, int)):
            return
    raise Refused(f"{name} has shape {list(values.shape)}, not [{', '.join(map(str, expected))}]")


def _as_integers(name: str, rows: Array) -> Array:
    if rows.dtype.kind == "f" and not np.array_equal(rows, np.nan_to_num(rows, posinf=0, neginf=0).round()):
        raise Refused(f"{name} has fractions, and the source's holds integers")
    return rows.astype(np.int64)


def _recorded(floats: Mapping[str, Array], integers: Mapping[str, Array], batch: int) -> Answer:
    """Return the answer that has these outputs. The first of the floats is its main one."""
    extras = {**floats, **integers}
    main = next(iter(floats), "")
    sketch = extras.pop(main) if floats else np.zeros((batch, 1), np.float32)
    rows = np.arange(batch)
    none = rows[:0]
    return Answer(
        where=np.stack([rows, np.zeros_like(rows)], axis=1),
        sketch=sketch,
        kept=none,
        logits=sketch[:0],
        labels=none,
        extras=extras,
        output=main,
        least_scale=1.0,
        is_standardised=True,
    )
