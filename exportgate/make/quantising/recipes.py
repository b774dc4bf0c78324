"""The calibrated recipes: 4 bits with the most sensitive matrices at 8, and the smallest mix that meets the budgets."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from exportgate.core import libraries
from exportgate.core.digests import code_digest, value_digest
from exportgate.core.errors import GateError
from exportgate.core.precision import Format
from exportgate.core.quantisation_plan import QuantisationPlan, Trial
from exportgate.make.quantising import calibrating
from exportgate.make.quantising.calibration_inputs import CalibrationInputs, calibration_inputs
from exportgate.make.quantising.format_choice import FormatChooser, FormatMix, FormatUpgrade, MatrixUnit
from exportgate.make.quantising.searching import first_within_budget
from exportgate.make.quantising.stored_calibration import StoredCalibration
from exportgate.make.quantising.trials import HeldBack, TrialRunner
from exportgate.make.quantising.writers import GraphWriter
from exportgate.make.target import Job

# The share of the weights that get 8 bits for being the most sensitive. A tied head has 8 too, and is not counted.
_EIGHT_BIT_SHARE = 0.05
_FP32_BYTES = 4


def in_four_bits(job: Job, writer: GraphWriter) -> None:
    """Write the job's artifact in 4 bits, with its most sensitive matrices in 8, and add its plan to the job."""
    with calibration_inputs(job.source, job.calibration) as inputs:
        chooser = FormatChooser(writer.slots, _calibration(job, inputs), writer.activations, keep_merged=True)
    if job.options["size_mb"]:
        mix = _write_within_size(job.options["size_mb"], chooser, writer, job.folder)
    else:
        mix = _usual_mix(chooser, job.options["head_bits"], job.options["group_size"])
        writer.write(chooser.rounder(mix), job.folder)
    job.plans.append(chooser.plan(mix, inputs.notes))


def to_a_budget(job: Job, writer: GraphWriter) -> None:
    """Write the smallest mix of formats that meets the job's budgets, and add its plan to the job."""
    with (
        calibration_inputs(job.source, job.calibration) as inputs,
        tempfile.TemporaryDirectory(dir=job.folder) as scratch,
    ):
        if not inputs.confirming:
            raise GateError(f"{job.calibration} has too few inputs to hold some back. Give `calibration` at least 6.")
        chooser = FormatChooser(writer.slots, _calibration(job, inputs), writer.activations, keep_merged=False)
        search = _BudgetSearch(job, chooser, writer, TrialRunner(inputs, writer.runtime, job.goal), Path(scratch))
        mix = search.smallest_mix()
    writer.write(chooser.rounder(mix), job.folder)
    plan = chooser.plan(mix, inputs.notes)
    notes = (*_search_notes(plan, job), *plan.notes)
    job.plans.append(replace(plan, notes=notes, searched=True, trials=tuple(search.trials)))


def _calibration(job: Job, inputs: CalibrationInputs) -> StoredCalibration:
    """Return the model's calibration on these inputs. It is made only if the store lacks it."""
    tokens = job.options["calibration_tokens"]
    symmetric = not job.options.get("zero_points", True)

    def build(folder: Path) -> None:
        calibrating.calibrate(inputs.source, inputs.with_replies(inputs.fitted), tokens, symmetric, job.tell, folder)

    inputs_digest = value_digest([asdict(item) for item in inputs.fitted])
    key = {
        "calibration": {"inputs": inputs_digest, "tokens": tokens, "symmetric": symmetric},
        "code": [code_digest(Path(calibrating.__file__)), libraries.versions(job.source.task.modality.libraries)],
    }
    return StoredCalibration(job.of_this_model(key, build))


class _BudgetSearch:
    """Tries mixes along the path from the smallest to fp32, and keeps a record of each trial."""

    def __init__(
        self, job: Job, chooser: FormatChooser, writer: GraphWriter, runner: TrialRunner, scratch: Path
    ) -> None:
        self.trials: list[Trial] = []
        self._job = job
        self._chooser = chooser
        self._writer = writer
        self._runner = runner
        self._scratch = scratch
        self._mixes = _path_to_fp32(chooser)
        self._costs = [chooser.cost(mix) for mix in self._mixes]
        self._fp32_bytes = _FP32_BYTES * job.source.facts.parameters.needed
        # Vectors, and matrices that the writer cannot round, are the same in every mix.
        fixed_bytes = max(0, self._fp32_bytes - chooser.bytes(self._mixes[-1]))
        self._sizes = [chooser.bytes(mix) + fixed_bytes for mix in self._mixes]

    def smallest_mix(self) -> FormatMix:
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
            self._writer.write(self._chooser.rounder(self._mixes[number]), folder)
        return folder


def _path_to_fp32(chooser: FormatChooser) -> list[FormatMix]:
    """Return mixes from the smallest to the largest, each of which is the one before with one upgrade."""
    offered = {unit: chooser.formats(unit) for unit in chooser.units}
    mixes: list[FormatMix] = [_smallest_mix(offered)]
    for upgrade in chooser.upgrades(offered):
        mixes.append({**mixes[-1], upgrade.unit: upgrade.format})
    return mixes


def _smallest_mix(offered: Mapping[MatrixUnit, Sequence[Format]]) -> dict[MatrixUnit, Format]:
    return {unit: formats[0] for unit, formats in offered.items()}


def _search_notes(plan: QuantisationPlan, job: Job) -> list[str]:
    if plan.precision.name == "fp32":
        return ["only fp32 meets its budgets"]
    if job.goal.budgets:
        return []
    consequence = "the defaults hold" if job.goal.defaults else "it is the smallest mix"
    return ["no quality budget is set, so " + consequence]


def _usual_mix(chooser: FormatChooser, head_bits: int, group_size: int) -> FormatMix:
    """Return 4 bits for each unit that can take them. Unless `head_bits` is 4, a tied head and a few more have 8."""
    mix = {}
    upgradable = {}
    for unit in chooser.units:
        formats = chooser.formats(unit)
        eight_bits = _widest_groups_in_eight_bits(formats)
        four_bits = [format for format in formats if format.bits == 4 and format.group <= group_size]
        if not four_bits or (unit[0].is_tied_head and head_bits == 8):
            mix[unit] = eight_bits
            continue
        mix[unit] = max(four_bits)
        if head_bits == 8:
            upgradable[unit] = [mix[unit], eight_bits]

    room = _EIGHT_BIT_SHARE * sum(_weight_count(unit) for unit in upgradable)
    for upgrade in chooser.upgrades(upgradable):
        if _weight_count(upgrade.unit) <= room:
            mix[upgrade.unit] = upgrade.format
            room -= _weight_count(upgrade.unit)
    return mix


def _widest_groups_in_eight_bits(formats: Sequence[Format]) -> Format:
    """Return the 8-bit format with the widest groups. One scale for a whole row is taken only if there is no other."""
    return max(format for format in formats if format.bits == 8)


def _weight_count(unit: MatrixUnit) -> int:
    return sum(matrix.values for matrix in unit)


def _write_within_size(megabytes: float, chooser: FormatChooser, writer: GraphWriter, folder: Path) -> FormatMix:
    """Write the mix of integer formats that loses least within this size, and return it.

    What the rest of the files take shows only once they are written. So the smallest mix is written first, and then
    the bytes that it leaves are spent on upgrades, and fewer each time that the result is too large.
    """
    offered = {unit: [format for format in chooser.formats(unit) if format.integer] for unit in chooser.units}
    upgrades = chooser.upgrades(offered)
    allowance = 0.0
    while True:
        mix, unspent = _spend(allowance, _smallest_mix(offered), upgrades, chooser)
        writer.write(chooser.rounder(mix), folder)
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
    allowance: float, start: FormatMix, upgrades: Sequence[FormatUpgrade], chooser: FormatChooser
) -> tuple[FormatMix, float]:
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
