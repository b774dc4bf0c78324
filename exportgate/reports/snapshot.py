"""What a baseline keeps of a cell."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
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


def scores(run: CellRun, known: Collection[str] | None = None) -> dict[str, tuple[dict[Metric, float], int]]:
    """Those that an upgrade is held to, with the number of positions. A baseline has those that are `known`.

    A name always stands for the same inputs, so a group that has pairs in it has a name of its own.
    """
    probes = run.probes
    single = tuple(probe for probe in probes.scored if not is_pair(probe))
    groups = {"natural": single, "with_pairs": probes.scored if single != probes.scored else ()}
    groups["own_pairs" if probes.unpaired_scored or any(map(is_pair, probes.own_scored)) else "own"] = probes.own_scored
    if known is not None:
        groups = {name: each for name, each in {"own": probes.unpaired_scored, **groups}.items() if name in known}
        # Budgets are for the whole group, and a part of it may well be over them.
        groups |= {"natural": ()} if groups.get("with_pairs") else {}
    held = [metric for metric in (MEAN_ERROR, *run.model.source.task.head.metrics) if metric.noise is not None]
    found = {name: run.answers.scored(group) for name, group in groups.items() if group}
    return {name: ({k: each.values[k] for k in held if k in each.values}, each.count) for name, each in found.items()}


def is_pair(probe: Probe) -> bool:
    return any(item.query for item in probe.items)


def fingerprints(run: CellRun, probes: Sequence[Probe]) -> list[dict[str, str]]:
    """Of the model itself, in PyTorch."""
    source, found = run.model.source, []
    for probe, answer in zip(probes, run.answers.all_expected(probes), strict=True):
        each = source.task.head.fingerprint(source.facts, source.checkpoint, probe.label, answer)
        each = (
            replace(each, query=value_digest(probe.items[0].query)[:8]) if is_pair(probe) else replace(each, score="")
        )
        kept = {name: value for name, value in asdict(each).items() if value or name == "says"}
        found.append({"id": value_digest(each.input)[:8], **kept, "input": each.input[:_LONGEST_TEXT]})
    return found
