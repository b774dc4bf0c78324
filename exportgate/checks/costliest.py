"""What to tell someone whose fixed recipe is over its budget: where it loses most, and what would choose better."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from exportgate.core.digests import code_digest
from exportgate.core.errors import GateError
from exportgate.core.precision import BITS, Rounding
from exportgate.make.target import Target
from exportgate.models.source import SourceModel
from exportgate.run.building import calibration_digest
from exportgate.run.prepared_model import remembered
from exportgate.run.run import CellRun

_LISTED = 5
_AUTO = {".onnx": "onnx-auto", ".xml": "openvino-auto"}


def advice(run: CellRun) -> Iterator[str]:
    plan, precision = run.stored.plan if run.stored else None, run.artifact.precision
    if not isinstance(run.cell.target, Target) or precision.name == "fp32":
        return
    costs = {each.name: each.cost or 0 for each in plan.modules} if plan else _of_plain(run, precision.twin)
    if 0 < (total := sum(costs.values())) < math.inf:
        worst = sorted(costs, key=costs.__getitem__, reverse=True)[:_LISTED]
        listed = ", ".join(f"{name.removesuffix('.weight')} ({costs[name] / total:.0%})" for name in worst)
        yield f"These modules cost most, by their predicted shares of the loss: {listed}."
    if plan and plan.searched:
        yield "It met its budgets on the calibration inputs. Give `calibration` more, and more like those that judge."
    else:
        auto = _AUTO.get(run.artifact.runtime.suffix, " or ".join(_AUTO.values()))
        yield f"The target {auto} finds the smallest mix of precisions that meets the budgets."


def _of_plain(run: CellRun, rounding: Rounding | None) -> Mapping[str, float]:
    model = run.model
    if rounding is None or BITS[rounding.weights] > 8:
        return {}
    code = code_digest(Path(__file__).parents[1] / "make" / "quantising" / "blame.py")
    recipe = {**model.identity, "code": code, "rounding": asdict(rounding), "inputs": calibration_digest(model)}
    arguments = model.source, model.entry.calibration, rounding
    work = partial(run.launcher.run, "measuring each module's share of the loss", _predicted, *arguments)
    run.unload()
    # The verdict stands without it.
    with suppress(GateError):
        return remembered(run.run_config.store, "costs", dict[str, float], recipe, work, run.weights.needs)
    return {}


def _predicted(source: SourceModel, calibration: Path | None, rounding: Rounding) -> dict[str, float]:
    from exportgate.make.quantising.blame import predicted_costs

    return predicted_costs(source, calibration, rounding)
