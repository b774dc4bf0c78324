"""The calibrated recipes: 4 bits with the most sensitive matrices at 8, and the smallest mix that meets the budgets."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from exportgate.core import libraries
from exportgate.core.digests import code_digest
from exportgate.core.precision import Format
from exportgate.make.quantising import calibrating
from exportgate.make.quantising.calibration_inputs import CalibrationInputs, calibration_inputs
from exportgate.make.quantising.format_choice import FormatChooser, FormatMix, MatrixUnit
from exportgate.make.quantising.mix_search import (
    as_searched,
    require_held_back_inputs,
    write_within_budgets,
    write_within_size,
)
from exportgate.make.quantising.stored_calibration import StoredCalibration
from exportgate.make.quantising.writers import GraphWriter
from exportgate.make.target import Job

# The share of the weights that get 8 bits for being the most sensitive. A tied head has 8 too, and is not counted.
_EIGHT_BIT_SHARE = 0.05


def in_four_bits(job: Job, writer: GraphWriter) -> None:
    """Write the job's artifact in 4 bits, with its most sensitive matrices in 8, and add its plan to the job."""
    with calibration_inputs(job.source, job.calibration) as inputs:
        chooser = FormatChooser(writer.slots, _calibration(job, inputs), writer.activations, keep_merged=True)
    if job.options["size_mb"]:
        mix = write_within_size(job.options["size_mb"], chooser, partial(_write, chooser, writer), job.folder)
    else:
        mix = _usual_mix(chooser, job.options["head_bits"], job.options["group_size"])
        writer.write(chooser.rounder(mix), job.folder)
    job.plans.append(chooser.plan(mix, inputs.notes))


def to_a_budget(job: Job, writer: GraphWriter) -> None:
    """Write the smallest mix of formats that meets the job's budgets, and add its plan to the job."""
    with calibration_inputs(job.source, job.calibration) as inputs:
        require_held_back_inputs(job, inputs)
        chooser = FormatChooser(writer.slots, _calibration(job, inputs), writer.activations, keep_merged=False)
        mix, trials = write_within_budgets(job, inputs, chooser, partial(_write, chooser, writer), writer.runtime)
    job.plans.append(as_searched(chooser.plan(mix, inputs.notes), trials, job))


def _write(chooser: FormatChooser, writer: GraphWriter, mix: FormatMix, folder: Path) -> None:
    writer.write(chooser.rounder(mix), folder)


def _calibration(job: Job, inputs: CalibrationInputs) -> StoredCalibration:
    """Return the model's calibration on these inputs. It is made only if the store lacks it."""
    tokens = job.options["calibration_tokens"]
    symmetric = not job.options.get("zero_points", True)

    def build(folder: Path) -> None:
        calibrating.calibrate(inputs.source, inputs.with_replies(inputs.fitted), tokens, symmetric, job.tell, folder)

    key = {
        "calibration": {"inputs": inputs.digest(), "tokens": tokens, "symmetric": symmetric},
        "code": [code_digest(Path(calibrating.__file__)), libraries.versions(job.source.task.modality.libraries)],
    }
    return StoredCalibration(job.of_this_model(key, build))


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
