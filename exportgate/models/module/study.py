"""Reads the facts of a user's module, by running it on its samples. This runs in a worker."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.inputs.arrays import read_arrays
from exportgate.models.module.eager import ModuleSession
from exportgate.models.module.free_axes import find_free_axes
from exportgate.models.module.model import by_row
from exportgate.models.module.output_scales import output_scale
from exportgate.models.module.vetting import first_feeds
from exportgate.models.pytorch.parameter_counts import count_parameters
from exportgate.pipelines.facts import Facts, Samples
from exportgate.pipelines.items import Item, RowItem, as_type
from exportgate.pipelines.module_facts import BATCH, FreeAxis, ModuleFacts, TensorFacts
from exportgate.pipelines.module_feeds import resized_rows
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.module_loading import load_module
from exportgate.sources.user_code import describe_error
from exportgate.tasks.base import Task

# Outputs by name.
_Outputs = Mapping[str, Array]

# The two batch sizes whose outputs show which axis is the batch.
_BATCH_SIZES = (2, 3)
# The outputs' scales are measured on at most this many rows and values, though never on fewer rows than a few.
_MOST_MEASURED_ROWS = 256
_MOST_MEASURED_VALUES = 5_000_000
_FEWEST_MEASURED_ROWS = 8
# How many sizes of a free axis are tried to see which outputs follow it.
_SIZES_TRIED = 4
# A row whose output moves by more than this share of the spread when it has batch mates depends on them.
_BATCH_NOISE = 1e-3


def study_module(task: Task, checkpoint: Checkpoint, inputs: Path) -> Facts:
    """Return the facts of the checkpoint's module, with the rows of `inputs` as its samples."""
    assert checkpoint.module
    module = load_module(checkpoint.module)
    arrays = read_arrays(inputs)
    session = ModuleSession(module, arrays)
    dtypes = {name: values.dtype.name for name, values in first_feeds(session, arrays).items()}
    input_facts, free_axes = find_free_axes(session, arrays, dtypes, checkpoint.module.dynamic)
    runner = _Runner(session, arrays, input_facts, inputs.name)

    samples = task.modality.read(checkpoint, module, task.pipeline, inputs)
    outputs = _output_facts(runner, free_axes)
    row_values = sum(array[0].size for array in arrays.values()) + sum(each.size for each in runner.run([0]).values())
    rows = _measured_rows(samples, row_values)
    alone = _outputs_alone(runner, outputs, rows)
    _require_response(alone, inputs)

    scales = {}
    for name, output in outputs.items():
        if output.is_float:
            row_axes = [axis for axis in output.axes if axis != BATCH] if BATCH in output.axes else ["all"]
            scales[name] = output_scale(alone[name], row_axes)
    facts = ModuleFacts(input_facts, outputs, scales, free_axes, row_values)
    facts = replace(
        facts, mixes_rows=_mixes_rows(runner, facts, rows, alone), unused_inputs=_unused_inputs(runner, rows)
    )
    return Facts(
        _with_sizes(samples, facts), count_parameters(task.pipeline, module), notes=samples.notes, module=facts
    )


@dataclass(frozen=True)
class _Runner:
    """Runs the module on rows of its samples."""

    session: ModuleSession
    arrays: Mapping[str, Array]
    inputs: Mapping[str, TensorFacts]
    file_name: str

    def run(self, rows: Sequence[int], sizes: Mapping[str, int] | None = None) -> _Outputs:
        try:
            return self.session.run(resized_rows(self.arrays, self.inputs, rows, sizes or {}))
        except Exception as error:
            batch = f"row {rows[0]} alone" if len(rows) == 1 else f"a batch of {len(rows)} rows"
            raise GateError(
                f"The module fails on {batch} of {self.file_name}: {describe_error(error)}. It must take any batch of "
                "its samples, since exports are checked on those."
            ) from None


def _output_facts(runner: _Runner, free_axes: Sequence[FreeAxis]) -> dict[str, TensorFacts]:
    """Return each output's type and axes. An axis is free if its size changes with one of the inputs' free sizes."""
    batch, other_batch = _BATCH_SIZES
    first = runner.run([0] * batch)
    axes: dict[str, list[int | str]] = {name: list(values.shape) for name, values in first.items()}

    def note_changes(changed: _Outputs, axis_name: str, before: int, after: int) -> None:
        for name, values in first.items():
            # An output that loses an axis of size 1 shows nothing.
            if name not in changed or changed[name].ndim != values.ndim:
                continue
            for axis, sizes in enumerate(zip(values.shape, changed[name].shape, strict=True)):
                if sizes == (before, after) and axes[name][axis] in (before, axis_name):
                    axes[name][axis] = axis_name
                elif sizes[0] != sizes[1]:
                    axes[name][axis] = f"{name}_size_{axis}"

    note_changes(runner.run([0] * other_batch), BATCH, batch, other_batch)
    for free in free_axes:
        # After a stride, only some sizes change an output's.
        for size in free.sizes[:: max(1, (len(free.sizes) - 1) // _SIZES_TRIED)]:
            if size != free.usual:
                note_changes(runner.run([0] * batch, {free.name: size}), free.name, free.usual, size)
    return {name: TensorFacts(values.dtype.name, tuple(axes[name])) for name, values in first.items()}


def _measured_rows(samples: Samples, row_values: int) -> list[int]:
    """Return the numbers of some rows from all over the samples."""
    rows = sorted(as_type(item, RowItem).row for item in (*samples.own, *samples.calibration))
    most = min(_MOST_MEASURED_ROWS, max(_FEWEST_MEASURED_ROWS, _MOST_MEASURED_VALUES // row_values))
    return [rows[int(index)] for index in np.linspace(0, len(rows) - 1, min(len(rows), most))]


def _outputs_alone(runner: _Runner, outputs: Mapping[str, TensorFacts], rows: Sequence[int]) -> dict[str, Array]:
    """Return each output as [row, value], for rows that are fed one at a time."""
    found: dict[str, list[Array]] = {name: [] for name in outputs}
    for row in rows:
        returned = runner.run([row])
        for name, earlier in found.items():
            values = returned.get(name, np.zeros(0)).reshape(-1)
            if not values.size or (earlier and earlier[0].size != values.size):
                raise GateError(
                    f"The size of the output {name} depends on the values in a row, so rows cannot be compared. Pad it "
                    "to one size, or leave the step that selects, such as NMS, out of the module."
                )
            if np.isnan(values).any() or np.isposinf(values).any():
                raise GateError(
                    f"The module's own {name} is NaN or infinite for row {row} of {runner.file_name}. Mend the module, "
                    "or remove that row."
                )
            earlier.append(values)
    return {name: np.stack(values) for name, values in found.items()}


def _require_response(alone: _Outputs, inputs: Path) -> None:
    if all((values == values[0]).all() for values in alone.values()):
        raise GateError(
            f"The module gives the same outputs for every row of {inputs.name}, so agreeing with it proves little. "
            "Save real inputs there, and check that its weights are loaded."
        )


def _mixes_rows(runner: _Runner, facts: ModuleFacts, rows: Sequence[int], alone: _Outputs) -> bool:
    """Return whether the first rows have other outputs together than alone."""
    batch = min(len(rows), _FEWEST_MEASURED_ROWS)
    together = runner.run(rows[:batch])
    for name, output in facts.outputs.items():
        values = by_row(together[name], output, batch)
        expected = alone[name][:batch]
        if values.shape != expected.shape:
            return True
        if name in facts.scales:
            standardised = facts.scales[name].standardised
            if np.abs(standardised(values) - standardised(expected)).max() > _BATCH_NOISE:
                return True
    return False


def _unused_inputs(runner: _Runner, rows: Sequence[int]) -> tuple[str, ...]:
    """Return the inputs that change no output when they are changed. The samples alone may not show that."""
    feeds = resized_rows(runner.arrays, runner.inputs, rows[:_FEWEST_MEASURED_ROWS], {})
    expected = runner.session.run(feeds)
    unused = []
    for name, values in feeds.items():
        changed = values.copy()
        later_half = changed[..., changed.shape[-1] // 2 :]
        # 0 and 1 are valid in a mask, as indices and as numbers.
        later_half[...] = later_half == 0
        # An input that makes the module raise is one that it reads.
        with suppress(Exception):
            found = runner.session.run({**feeds, name: changed})
            if all(np.array_equal(found[output], expected[output]) for output in expected):
                unused.append(name)
    return tuple(unused)


def _with_sizes(samples: Samples, facts: ModuleFacts) -> Samples:
    """Return the samples with the size of their free axes."""
    axes = tuple(axis.in_words for axis in facts.free_axes)

    def sized(items: Sequence[Item]) -> tuple[Item, ...]:
        return tuple(replace(as_type(item, RowItem), size=facts.usual_size, axes=axes) for item in items)

    return replace(samples, own=sized(samples.own), calibration=sized(samples.calibration))
