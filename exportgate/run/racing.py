"""Times a model's artifacts that passed, and PyTorch, interleaved, after its last cell. No verdict rests on it."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from exportgate.core import hardware
from exportgate.core.errors import GateError, Refused
from exportgate.run.timed_models import TimedSource
from exportgate.run.timings import Timings
from exportgate.timing.interleaving import Side
from exportgate.timing.race import race
from exportgate.timing.workload import Workload

_PYTORCH = "PyTorch itself"
# A loaded artifact takes about this many times its files.
_MEMORY_PER_BYTE = 1.5
_BYTES_PER_PARAMETER = 4


def race_cells(cells: Sequence[Timings]) -> dict[str, dict[str, object]]:
    """Return what the report says of each cell's time beside the others', by its target."""
    try:
        return _race(cells)
    except (GateError, Refused) as error:
        return {_target_of(cell): {"problem": str(error)} for cell in cells}


def _race(cells: Sequence[Timings]) -> dict[str, dict[str, object]]:
    first = cells[0]
    context, source = first.export.context, first.export.model.source
    on_one_core = all(cell.fits_one_core for cell in cells)
    workload = replace(_common_workload(cells), threads=1 if on_one_core else first.workloads.budgeted.threads)
    spare_memory = hardware.free_memory() - _MEMORY_PER_BYTE * sum(cell.export.artifact.bytes for cell in cells)
    if spare_memory < 0:
        raise GateError("they do not fit in memory together")

    artifacts = {_target_of(cell): _side(cell, workload) for cell in cells}
    # PyTorch is timed beside them, unranked, if it fits in memory too.
    beside = {}
    if spare_memory > _MEMORY_PER_BYTE * _BYTES_PER_PARAMETER * source.facts.parameters.needed:
        beside[_PYTORCH] = Side(TimedSource(source), replace(_side(first, workload).launcher, fresh=False))
    context.run_config.tell(
        f"{context.cell.model.name}: timing {' and '.join([*artifacts, *beside])} against each other"
    )
    seconds = race(artifacts, beside, workload, on_one_core)

    milliseconds = {name: [1000 * time for time in times] for name, times in seconds.items()}
    common = {"workload": asdict(workload), "request": first.workloads.in_words(workload)}
    return {name: {**common, "ms": milliseconds[name], "pytorch_ms": milliseconds.get(_PYTORCH)} for name in artifacts}


def _common_workload(cells: Sequence[Timings]) -> Workload:
    """Return a workload that all the cells take. An artifact with no cache is held to as many tokens as the others."""
    typical = [cell.workloads.typical for cell in cells]
    workload = replace(typical[0], new_tokens=max(each.new_tokens for each in typical))
    for cell in cells:
        workload = cell.workloads.fit(workload)
    return workload


def _side(cell: Timings, workload: Workload) -> Side:
    """Return a cell's artifact on the workload's threads, with the whole of its time-out."""
    side = cell.side(cell.export.artifact)
    return replace(side, launcher=replace(side.launcher, threads=workload.threads, spent=[]))


def _target_of(cell: Timings) -> str:
    return cell.export.context.cell.target.name
