"""What is known of a cell so far, as report.json has it."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from exportgate.matrix.budget_keys import NEEDING_INPUTS, UPGRADE_BUDGETS
from exportgate.matrix.schema import Endpoint
from exportgate.models.source import SourceModel
from exportgate.plan.provenance import Provenance
from exportgate.plan.setup import ArtifactSetup
from exportgate.plugin.open_cell import OpenCell
from exportgate.reports.baseline import changes
from exportgate.run.connecting import Connection
from exportgate.run.steps import BuiltCell, Export


def describe(cell: OpenCell) -> dict[str, Any]:
    """Return what the reports say about a cell. Where a verdict is reused, its stored description fills the gaps."""
    about = _as_far_as_it_came(cell)
    if cell.reused:
        known = cell.reused.about
        about = {**known, **about, "notes": known["notes"], "artifact": about["artifact"] or known["artifact"]}
        about.pop("changes", None)
    recorded = cell.context.cell.recorded
    if recorded and "provenance" in about:
        about["changes"] = changes(recorded["provenance"], about["provenance"])
    return about


def _as_far_as_it_came(cell: OpenCell) -> dict[str, Any]:
    """Return what the steps that this run has taken show of a cell."""
    context = cell.context
    entry = context.cell.model
    about: dict[str, Any] = {
        "source": str(entry.source),
        "miniature": bool(entry.source.miniature),
        "artifact": _files(cell),
        "task": cell.model.source.task.name if cell.model else entry.task,
    }
    notes = ["miniature"] if entry.source.miniature else []
    setup = cell.ready.setup if cell.ready and isinstance(cell.ready.setup, ArtifactSetup) else None
    if isinstance(context.cell.target, Endpoint):
        about["endpoint"] = {"url": context.cell.target.url}
    if cell.built and cell.connection:
        about["endpoint"] |= _of_connection(cell.connection)
        about |= _of_source(cell.built.model.source, cell.connection.setup.provenance)
        notes += [*_source_notes(cell.built.model.source), *_budget_notes(cell.built)]
    if cell.export:
        about |= _of_export(cell.export)
        notes += _export_notes(cell.export, setup)
    if setup:
        coverage = setup.probes.coverage
        about["exact_twin"] = _has_exact_twin(setup)
        about["coverage"] = asdict(coverage)
        notes += [f"{boundary} not reached" for boundary in coverage.not_reached]
        if coverage.inputs_cut:
            notes.append(f"{coverage.inputs_cut} of your inputs cut to fit")
    if cell.executor and cell.executor.runtime_settings is not None:
        about["runtime"] = dict(cell.executor.runtime_settings)
    if context.run_config.gpu and cell.executor and cell.executor.reference_devices:
        notes.append(f"the reference ran on the {' and the '.join(cell.executor.reference_devices)}")
    return {**about, "notes": notes, "log": context.run_config.shown(context.launcher.log)}


def _of_export(export: Export) -> dict[str, Any]:
    about = {"precision": export.artifact.precision.name, **_of_source(export.model.source, export.provenance)}
    if plan := export.quantisation_plan:
        about["plan"] = asdict(plan)
    return about


def _of_connection(connection: Connection) -> dict[str, Any]:
    transport, setup = connection.server.transport, connection.setup
    return {
        "served_name": setup.provenance["options"]["served_name"],
        "precision": setup.precision,
        "top_logprobs": {str(route): route.top_logprobs for route in setup.offers.routes},
        "requests": transport.sent,
        "most_requests": transport.most_requests,
    }


def _of_source(source: SourceModel, provenance: Provenance) -> dict[str, Any]:
    about: dict[str, Any] = {
        "commit": source.checkpoint.commit,
        "provenance": provenance,
        "measures": [metric.name for metric in source.task.head.metrics],
    }
    if adapter := source.checkpoint.adapter:
        about["adapter"] = {"source": adapter.name, "base": adapter.base_name}
    return about


def _export_notes(export: Export, setup: ArtifactSetup | None) -> Iterator[str]:
    artifact, source = export.artifact, export.model.source
    yield from (*artifact.limits.notes(), *artifact.unchecked, *source.facts.notes, *source.checkpoint.notes)
    if plan := export.quantisation_plan:
        if len(plan.values) > 1:
            yield plan.mix
        yield from plan.notes
    yield from _source_notes(source)
    precision = artifact.precision
    if not artifact.own and precision.name != "fp32":
        if setup and _has_exact_twin(setup):
            yield f"judged as {precision.name}, against PyTorch running its own weights"
        elif precision.twin and not source.is_recorded:
            yield f"judged as {precision.name}"
        else:
            yield f"judged as {precision.name}, by budgets alone"
    for output, transform in artifact.traits.transforms:
        yield f"{output} is after {transform}"
    yield from _budget_notes(export)


def _source_notes(source: SourceModel) -> Iterator[str]:
    if source.is_recorded:
        commit = source.checkpoint.commit
        yield f"against a recording of revision {commit[:10]}" if commit else "against a recording"
    if adapter := source.checkpoint.adapter:
        elsewhere = f" (trained on {adapter.trained_on})" if adapter.trained_on else ""
        yield f"adapter {adapter.name}{elsewhere} on {adapter.base_name}"
    if method := source.checkpoint.dequantised:
        yield f"the reference is the {method} checkpoint dequantised, with no activation quantisation"
    if source.facts.decoder and "attention_mask" in source.facts.decoder.ignored:
        yield "the model takes no attention_mask"


def _budget_notes(built: BuiltCell) -> Iterator[str]:
    cell = built.context.cell
    for key, value in cell.budgets.items():
        note = f"budget {key} = {value:g}"
        if key in NEEDING_INPUTS and not cell.model.inputs:
            note += " (no inputs, so not measured)"
        elif key not in built.budgets:
            note += " (not measured for this server)" if cell.is_endpoint else " (not for its task)"
        elif key in UPGRADE_BUDGETS and not cell.recorded:
            note += " (no baseline, so not measured)"
        yield note


def _has_exact_twin(setup: ArtifactSetup) -> bool:
    return setup.closest[0].reference.exact_weights


def _files(cell: OpenCell) -> dict[str, Any] | None:
    """Return the path and the sizes of the cell's artifact, or None if it has none yet."""
    ledger = cell.context.ledger
    if stored := cell.stored:
        path = ledger.link if ledger.link.resolve() == stored.path.resolve() else stored.path
        files = sorted(stored.path.glob("*"))
        origin: dict[str, Any] = {"reused": stored.reused, "key": stored.key}
    elif cell.export:
        path = cell.export.artifact.path
        files = cell.export.artifact.graph_files
        origin = {"reused": False}
    else:
        return None
    if cell.export:
        origin["model_bytes"] = cell.export.artifact.bytes
    sizes = {file.name: file.stat().st_size for file in files if file.is_file()}
    return {"path": cell.context.run_config.shown(path), "bytes": sum(sizes.values()), **origin, "files": sizes}
