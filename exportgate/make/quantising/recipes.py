"""The calibrated recipes: 4 bits with the most sensitive matrices at 8, and the smallest mix that meets a goal."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from exportgate.core import libraries
from exportgate.core.digests import code_digest, value_digest
from exportgate.core.errors import GateError
from exportgate.core.precision import Format
from exportgate.core.quantisation_plan import QuantisationPlan, Trial
from exportgate.make.quantising import calibrating
from exportgate.make.quantising.calibration import Calibration
from exportgate.make.quantising.choosing import Choice, Chooser, Unit
from exportgate.make.quantising.inputs import Inputs, calibration_inputs
from exportgate.make.quantising.searching import first_within
from exportgate.make.quantising.trials import Trials
from exportgate.make.quantising.writers import Writer
from exportgate.make.target import Job

# Beside a tied head, the share of the weights that stay at 8 bits.
_WIDE_SHARE = 0.05


def in_four_bits(job: Job, writer: Writer) -> None:
    with calibration_inputs(job.source, job.calibration) as inputs:
        chooser = Chooser(writer.slots, _calibrated(job, inputs), writer.activations, merged=True)
    if limit := job.options["size_mb"]:
        choice = _written_within(limit, chooser, writer, job.folder)
    else:
        choice = _usual_choice(chooser, job.options["head_bits"], job.options["group_size"])
        writer.write(chooser.store(choice), job.folder)
    job.plans.append(chooser.plan(choice, inputs.notes))


def to_a_budget(job: Job, writer: Writer) -> None:
    with calibration_inputs(job.source, job.calibration) as inputs, tempfile.TemporaryDirectory(dir=job.folder) as top:
        if not inputs.confirming:
            raise GateError(f"{job.calibration} has too few inputs to hold some back. Give `calibration` at least 6.")
        chooser = Chooser(writer.slots, _calibrated(job, inputs), writer.activations, merged=False)
        path, trials = _path(chooser, {unit: chooser.formats(unit) for unit in chooser.units}), list[Trial]()
        tryer, whole = Trials(inputs, writer.runtime, job.goal), 4 * job.source.facts.parameters.needed
        sizes, costs = list(map(chooser.bytes, path)), list(map(chooser.cost, path))
        rest = max(0, whole - sizes[-1])

        def load(confirming: bool, number: int) -> float:
            kind, precision = "confirmation" if confirming else "search", min(path[number].values()).name
            job.tell(f"{kind}, trial {len(trials) + 1}: {(sizes[number] + rest) / whole:.3f} of fp32's size")
            if not (folder := Path(top, str(number))).exists():
                for other in Path(top).iterdir():
                    shutil.rmtree(other)
                folder.mkdir()
                writer.write(chooser.store(path[number]), folder)
            result = tryer.run(folder, precision, confirming)
            scores = {each.metric.name: each.value for each in result.measures}
            trials.append(Trial(_size(folder) / whole, kind, scores, result.fraction_used <= 1))
            return result.fraction_used

        found = _confirmed([size + rest for size in sizes], costs, load)
    writer.write(chooser.store(path[found]), job.folder)
    plan = replace(chooser.plan(path[found], inputs.notes), searched=True, trials=tuple(trials))
    job.plans.append(replace(plan, notes=(*_remarks(plan, job), *plan.notes)))


def _confirmed(sizes: list[float], costs: list[float], load: Callable[[bool, int], float]) -> int:
    """If the confirmation fails, only larger plans are left, and those are tried on its inputs."""
    found = first_within(sizes, costs, partial(load, False), {})
    if found == len(sizes) - 1 or (second := load(True, found)) <= 1:
        return found
    return first_within(sizes, costs, partial(load, True), {found: second})


def _remarks(plan: QuantisationPlan, job: Job) -> Iterator[str]:
    if plan.precision.name == "fp32":
        yield "only fp32 meets its budgets"
    elif not job.goal.budgets:
        yield "no quality budget is set, so " + ("the defaults hold" if job.goal.defaults else "it is the smallest mix")


def _calibrated(job: Job, inputs: Inputs) -> Calibration:
    def build(folder: Path) -> None:
        calibrating.calibrate(inputs.source, inputs.with_replies(inputs.fitted), tokens, symmetric, job.tell, folder)

    tokens, symmetric = job.options["calibration_tokens"], not job.options.get("zero_points", True)
    key = {"inputs": value_digest(list(map(asdict, inputs.fitted))), "tokens": tokens, "symmetric": symmetric}
    code = [code_digest(Path(calibrating.__file__)), libraries.versions(job.source.task.modality.libraries)]
    return Calibration(job.of_this_model({"calibration": key, "code": code}, build))


def _path(chooser: Chooser, offered: dict[Unit, list[Format]]) -> list[Choice]:
    path: list[Choice] = [{unit: formats[0] for unit, formats in offered.items()}]
    for unit, format in chooser.steps(offered):
        path.append({**path[-1], unit: format})
    return path


def _usual_choice(chooser: Chooser, head_bits: int, group: int) -> Choice:
    offered, choice = dict[Unit, list[Format]](), dict[Unit, Format]()
    for unit in chooser.units:
        formats = chooser.formats(unit)
        wide = min((each for each in formats if each.bits == 8), key=lambda each: (not each.group, -each.group))
        narrow = max((each for each in formats if each.bits == 4 and each.group <= group), default=wide)
        choice[unit] = wide if unit[0].is_tied_head and head_bits == 8 else narrow
        offered |= {unit: [narrow, wide]} if choice[unit] != wide and head_bits == 8 else {}
    room = _WIDE_SHARE * sum(matrix.values for unit in offered for matrix in unit)
    for unit, format in chooser.steps(offered):
        if (values := sum(matrix.values for matrix in unit)) <= room:
            choice[unit], room = format, room - values
    return choice


def _written_within(megabytes: float, chooser: Chooser, writer: Writer, folder: Path) -> Choice:
    """The least loss at that size. What the rest of the files take shows only once they are written."""
    offered = {unit: [each for each in chooser.formats(unit) if each.integer] for unit in chooser.units}
    steps, room = chooser.steps(offered), 0.0
    while True:
        choice, left, stuck = {unit: formats[0] for unit, formats in offered.items()}, room, set()
        for unit, format in steps:
            more = chooser.bytes({unit: format}) - chooser.bytes({unit: choice[unit]})
            if more > left or unit in stuck:
                stuck.add(unit)
            else:
                choice[unit], left = format, left - more
        writer.write(chooser.store(choice), folder)
        spare = megabytes * 1e6 - _size(folder)
        if spare < 0 and left == room:
            raise GateError(
                f"size_mb is {megabytes:g}, and it takes at least {_size(folder) / 1e6:.4g} MB. Raise that."
            )
        if spare == 0 or (spare > 0 and room):
            return choice
        room = max(1, room - left + spare)


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir() if file.suffix != ".json")
