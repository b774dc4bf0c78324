"""What a baseline keeps of a cell."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from exportgate.cells.run import CellRun
from exportgate.core.digests import value_digest
from exportgate.core.errors import GateError
from exportgate.parity.metrics import MEAN_ERROR, Metric
from exportgate.pipelines.probe import Probe

_LONGEST_TEXT = 160


def snapshot(run: CellRun) -> dict[str, Any]:
    artifact, cell = run.artifact, run.cell
    answers, found = fingerprints(run, run.probes.watched), {name: values for name, (values, _) in scores(run).items()}
    if not all(math.isfinite(value) for values in found.values() for value in values.values()):
        raise GateError("its output is not finite, so nothing could be held to it. Mend it, or leave it out.")
    return {
        "listed": cell.target.name in (target.name for target in cell.model.targets),
        "provenance": run.provenance,
        "artifact": {
            "key": run.stored and run.stored.key,
            "path": run.run_config.shown(artifact.path),
            "bytes": artifact.bytes,
        },
        "signature": signature(run),
        "scores": {name: {k.name: float(f"{v:.7g}") for k, v in values.items()} for name, values in found.items()},
        "answers": answers,
    }


def signature(run: CellRun) -> dict[str, Any]:
    """Ports that differ only in a layer's number share a line."""
    artifact, labels = run.artifact, list(run.model.source.facts.labels)
    found: dict[str, Any] = {"limits": artifact.limits.notes()}
    if labels:
        found["labels"] = [
            ", ".join(labels) if len(labels) < 20 else f"{len(labels)} with digest {value_digest(labels)}"
        ]
    for role, graph in artifact.graphs.items():
        for side, ports in (("inputs", graph.inputs), ("outputs", graph.outputs)):
            lines = Counter(re.sub(r"(?<=\.)\d+(?=\.)", "N", name) + f" {port}" for name, port in ports.items())
            found[f"{role} {side}"] = [line + f" x {count}" * (count > 1) for line, count in lines.items()]
    return found


def scores(run: CellRun) -> dict[str, tuple[dict[Metric, float], int]]:
    """Those that an upgrade is held to, on our inputs and on the user's, with the number of positions."""
    groups = {"natural": run.probes.scored, "own": run.probes.own_scored}
    held = [metric for metric in (MEAN_ERROR, *run.model.source.task.head.metrics) if metric.noise is not None]
    found = {name: run.answers.scored(probes) for name, probes in groups.items() if probes}
    return {name: ({k: each.values[k] for k in held if k in each.values}, each.count) for name, each in found.items()}


def fingerprints(run: CellRun, probes: Sequence[Probe]) -> list[dict[str, str]]:
    """Of the model itself, in PyTorch."""
    source, answers = run.model.source, zip(probes, run.answers.all_expected(probes), strict=True)
    found = (
        source.task.head.fingerprint(source.facts, source.checkpoint, probe.label, each) for probe, each in answers
    )
    return [
        {"id": value_digest(each.input)[:8], **{k: v for k, v in asdict(each).items() if v or k == "says"}}
        | {"input": each.input[:_LONGEST_TEXT]}
        for each in found
    ]
