"""The two searches for a mix of formats: the smallest that meets the budgets, and the best within a size."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Generic

from exportgate.core.errors import GateError
from exportgate.core.precision import Format
from exportgate.core.quantisation_plan import QuantisationPlan, Trial
from exportgate.make.quantising.calibration_inputs import CalibrationInputs
from exportgate.make.quantising.mixes import FormatUpgrade, MixChooser, Unit
from exportgate.make.quantising.searching import first_within_budget
from exportgate.make.quantising.trials import HeldBack, TrialRunner
from exportgate.make.target import Job
from exportgate.runtimes.base import Runtime

# Writes an artifact with a mix into a folder. It may be called again with another.
WriteMix = Callable[[Mapping[Unit, Format], Path], None]

_FP32_BYTES = 4


def require_held_back_inputs(job: Job, inputs: CalibrationInputs) -> None:
    """Raise a GateError if there are no inputs to try mixes on. That is best known before calibrating."""
    if not inputs.confirming:
        raise GateError(f"{job.calibration} has too few inputs to hold some back. Give `calibration` at least 6.")


def write_within_budgets(
    job: Job, inputs: CalibrationInputs, chooser: MixChooser[Unit], write: WriteMix[Unit], runtime: Runtime
) -> tuple[Mapping[Unit, Format], tuple[Trial, ...]]:
    """Write the smallest mix that meets the job's budgets. Return it, with the trials that led there."""
    with tempfile.TemporaryDirectory(dir=job.folder) as scratch:
        search = _BudgetSearch(job, chooser, write, TrialRunner(inputs, runtime, job.goal), Path(scratch))
        mix = search.smallest_mix()
    write(mix, job.folder)
    return mix, tuple(search.trials)


def as_searched(plan: QuantisationPlan, trials: tuple[Trial, ...], job: Job) -> QuantisationPlan:
    """Return the plan of a mix that budgets have chosen, with its trials and with notes on those budgets."""
    return replace(plan, notes=(*_search_notes(plan, job), *plan.notes), searched=True, trials=trials)


def _search_notes(plan: QuantisationPlan, job: Job) -> list[str]:
    if plan.precision.name == "fp32":
        return ["only fp32 meets its budgets"]
    if job.goal.budgets:
        return []
    consequence = "the defaults hold" if job.goal.defaults else "it is the smallest mix"
    return ["no quality budget is set, so " + consequence]


class _BudgetSearch(Generic[Unit]):
    """Tries mixes along the path from the smallest to fp32, and keeps a record of each trial."""

    def __init__(
        self, job: Job, chooser: MixChooser[Unit], write: WriteMix[Unit], runner: TrialRunner, scratch: Path
    ) -> None:
        self.trials: list[Trial] = []
        self._job = job
        self._chooser = chooser
        self._write = write
        self._runner = runner
        self._scratch = scratch
        self._mixes = _path_to_fp32(chooser)
        self._costs = [chooser.cost(mix) for mix in self._mixes]
        self._fp32_bytes = _FP32_BYTES * job.source.facts.parameters.needed
        # Vectors, and matrices that the writer cannot round, are the same in every mix.
        fixed_bytes = max(0, self._fp32_bytes - chooser.bytes(self._mixes[-1]))
        self._sizes = [chooser.bytes(mix) + fixed_bytes for mix in self._mixes]

    def smallest_mix(self) -> Mapping[Unit, Format]:
        """Return a mix near the smallest that meets the budgets on the first held-back inputs, and on the second."""
        number = first_within_budget(self._sizes, self._costs, partial(self._try, "search"), failed={})
        is_fp32 = number == len(self._mixes) - 1
        if is_fp32:
            return self._mixes[number]
        used = self._try("confirmation", number)
        if used <= 1:
            return self._mixes[number]
        # Only larger mixes are left, and those are tried on the inputs that this one failed on.
        confirm = partial(self._try, "confirmation")
        return self._mixes[first_within_budget(self._sizes, self._costs, confirm, failed={number: used})]

    def _try(self, held_back: HeldBack, number: int) -> float:
        """Run one mix, and return the fraction of its budgets that it uses."""
        size_ratio = self._sizes[number] / self._fp32_bytes
        self._job.tell(f"{held_back}, trial {len(self.trials) + 1}: {size_ratio:.3f} of fp32's size")
        folder = self._written(number)
        narrowest = min(self._mixes[number].values())
        result = self._runner.run(folder, narrowest.name, held_back)
        scores = {measure.metric.name: measure.value for measure in result.measures}
        self.trials.append(
            Trial(_artifact_bytes(folder) / self._fp32_bytes, held_back, scores, result.fraction_used <= 1)
        )
        return result.fraction_used

    def _written(self, number: int) -> Path:
        """Return a folder that holds this mix. Only the latest is kept on disk."""
        folder = self._scratch / str(number)
        if not folder.exists():
            for earlier in self._scratch.iterdir():
                shutil.rmtree(earlier)
            folder.mkdir()
            self._write(self._mixes[number], folder)
        return folder


def _path_to_fp32(chooser: MixChooser[Unit]) -> list[Mapping[Unit, Format]]:
    """Return mixes from the smallest to the largest, each of which is the one before with one upgrade."""
    offered = {unit: chooser.formats(unit) for unit in chooser.units}
    mixes: list[Mapping[Unit, Format]] = [_smallest_mix(offered)]
    for upgrade in chooser.upgrades(offered):
        mixes.append({**mixes[-1], upgrade.unit: upgrade.format})
    return mixes


def _smallest_mix(offered: Mapping[Unit, Sequence[Format]]) -> dict[Unit, Format]:
    return {unit: formats[0] for unit, formats in offered.items()}


def write_within_size(
    megabytes: float, chooser: MixChooser[Unit], write: WriteMix[Unit], folder: Path
) -> Mapping[Unit, Format]:
    """Write the mix of integer formats that loses least within this size, and return it.

    What the rest of the files take shows only once they are written. So the smallest mix is written first, and then
    the bytes that it leaves are spent on upgrades, and fewer each time that the result is too large.
    """
    offered = {unit: [format for format in chooser.formats(unit) if format.integer] for unit in chooser.units}
    upgrades = chooser.upgrades(offered)
    allowance = 0.0
    while True:
        mix, unspent = _spend(allowance, _smallest_mix(offered), upgrades, chooser)
        write(mix, folder)
        written = _artifact_bytes(folder)
        spare = megabytes * 1e6 - written
        is_smallest_mix = unspent == allowance
        if spare < 0 and is_smallest_mix:
            raise GateError(f"size_mb is {megabytes:g}, and it takes at least {written / 1e6:.4g} MB. Raise that.")
        is_first_round = allowance == 0
        if spare == 0 or (spare > 0 and not is_first_round):
            return mix
        # An allowance of 0 marks the first round, so no later one may have it.
        allowance = max(1, allowance - unspent + spare)


def _spend(
    allowance: float, start: Mapping[Unit, Format], upgrades: Sequence[FormatUpgrade[Unit]], chooser: MixChooser[Unit]
) -> tuple[Mapping[Unit, Format], float]:
    """Return the mix after each upgrade that fits in an `allowance` of bytes, and how many bytes are left."""
    mix = dict(start)
    # A unit that has missed one upgrade gets none of its later ones.
    stuck = set()
    for upgrade in upgrades:
        unit = upgrade.unit
        added_bytes = chooser.bytes({unit: upgrade.format}) - chooser.bytes({unit: mix[unit]})
        if added_bytes > allowance or unit in stuck:
            stuck.add(unit)
        else:
            mix[unit] = upgrade.format
            allowance -= added_bytes
    return mix, allowance


def _artifact_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir() if file.suffix != ".json")
