"""What is known of a cell so far, for the reports."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from exportgate.matrix.budget_keys import UPGRADE_BUDGETS
from exportgate.reports.baseline import changes
from exportgate.run.run import CellRun


def describe(run: CellRun, known: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """What is `known` from a verdict that is reused stands for the parts that this run had no need to make."""
    found = _describe(run)
    if not known:
        return found
    found = {**known, **found, "notes": known["notes"], "artifact": found["artifact"] or known["artifact"]}
    found.pop("changes", None)
    recorded = run.cell.recorded
    return found | ({"changes": changes(recorded["provenance"], found["provenance"])} if recorded else {})


def _describe(run: CellRun) -> dict[str, Any]:
    source = run.cell.model.source
    about: dict[str, Any] = {"source": str(source), "miniature": bool(source.miniature), "artifact": _files(run)}
    notes = ["miniature"] if source.miniature else []
    about["task"] = run.model.source.task.name if run.made("model") else run.cell.model.task
    if run.made("artifact"):
        artifact, model, precision = run.artifact, run.model.source, run.artifact.precision
        about |= {"precision": precision.name, "commit": model.checkpoint.commit}
        about["provenance"] = run.provenance
        about["measures"] = [metric.name for metric in model.task.head.metrics]
        if run.cell.recorded:
            about["changes"] = changes(run.cell.recorded["provenance"], run.provenance)
        notes += [*artifact.limits.notes(), *artifact.unchecked, *model.facts.notes, *model.checkpoint.notes]
        if plan := run.stored and run.stored.plan:
            about["plan"] = asdict(plan)
            notes += [plan.mix] * (len(plan.values) > 1) + list(plan.notes)
        if adapter := model.checkpoint.adapter:
            about["adapter"] = {"source": adapter.name, "base": adapter.base_name}
            elsewhere = f" (trained on {adapter.trained_on})" * bool(adapter.trained_on)
            notes.append(f"adapter {adapter.name}{elsewhere} on {adapter.base_name}")
        if method := model.checkpoint.dequantised:
            notes.append(f"the reference is the {method} checkpoint dequantised, with no activation quantisation")
        if (decoder := model.facts.decoder) and "attention_mask" in decoder.ignored:
            notes.append("the model takes no attention_mask")
        if run.made("closest"):
            about["exact_twin"] = run.closest[0] is not run.answers
        if not artifact.own and precision.name != "fp32":
            how = ", with an exact twin" if about.get("exact_twin") else "" if precision.twin else ", by budgets"
            notes.append(f"judged as {precision.name}{how}")
        notes += [f"{name} is after {transform}" for name, transform in artifact.traits.transforms]
        for key, value in run.cell.budgets.items():
            idle = " (no baseline, so not measured)" * (key in UPGRADE_BUDGETS and not run.cell.recorded)
            notes.append(f"budget {key} = {value:g}{idle if key in run.budgets else ' (not for its task)'}")
    if run.made("probes"):
        about["coverage"] = coverage = asdict(run.probes.coverage)
        notes += [f"{boundary} not reached" for boundary in coverage.get("not_reached", [])]
        notes += [f"{count} of your inputs cut to fit" for count in [coverage.get("inputs_cut")] if count]
    if run.made("runner"):
        about["runtime"] = dict(run.runner.effective)
    return {**about, "notes": notes, "log": run.run_config.shown(run.launcher.log)}


def _files(run: CellRun) -> dict[str, Any] | None:
    path: Path
    if stored := run.stored:
        path = run.ledger.link if run.ledger.link.resolve() == stored.path.resolve() else stored.path
        files, more = sorted(stored.path.glob("*")), {"reused": stored.reused, "key": stored.key}
    elif run.made("artifact"):
        path, files, more = run.artifact.path, run.artifact.graph_files, {"reused": False}
    else:
        return None
    sizes = {file.name: file.stat().st_size for file in files if file.is_file()}
    return {"path": run.run_config.shown(path), "bytes": sum(sizes.values()), **more, "files": sizes}
