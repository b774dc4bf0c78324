"""What a baseline keeps of a cell."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from exportgate.cells.run import CellRun
from exportgate.cells.scoring import scored
from exportgate.core.digests import value_digest
from exportgate.core.errors import GateError
from exportgate.parity.answer import Answer
from exportgate.tasks import Facts, Probe, load_task

# The scores that an upgrade is held to: the budget that limits each, and how much of it is chance in any export.
SCORES = {
    "mean_error": (None, 2e-4),
    "mean_kl": ("max_kl", 1e-6),
    "top1": ("min_top1", 0.01),
    "cer": ("max_cer", 0.01),
    "wer": ("max_wer", 0.02),
    "cosine": ("min_cosine", 1e-5),
    "neighbours": ("min_neighbours", 0.01),
}
_LONGEST_TEXT = 160


def snapshot(run: CellRun) -> dict[str, Any]:
    artifact, cell = run.artifact, run.cell
    answers, found = fingerprints(run), {name: values for name, (values, _) in scores(run).items()}
    if not all(math.isfinite(value) for values in found.values() for value in values.values()):
        raise GateError("its output is not finite, so nothing could be held to it. Mend it, or leave it out.")
    return {
        "listed": cell.target.name in (target.name for target in cell.model.targets),
        "provenance": run.provenance,
        "artifact": {"key": run.key, "path": run.run_config.shown(artifact.path), "bytes": artifact.bytes},
        "signature": signature(run),
        "scores": {name: {k: float(f"{v:.7g}") for k, v in values.items()} for name, values in found.items()},
        "answers": answers,
    }


def signature(run: CellRun) -> dict[str, Any]:
    """Ports that differ only in a layer's number share a line."""
    artifact, labels = run.artifact, list(run.subject.facts.labels)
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


def scores(run: CellRun) -> dict[str, tuple[dict[str, float], int]]:
    """On our inputs and on the user's, with the number of positions."""
    groups = {"natural": run.probes.scored, "own": run.probes.own_scored}
    found = {name: scored(run, probes) for name, probes in groups.items() if probes}
    return {name: ({k: v for k, v in each.metrics.items() if k in SCORES}, each.count) for name, each in found.items()}


def fingerprints(run: CellRun) -> list[dict[str, str]]:
    """Of the model itself, in PyTorch."""
    probes, subject = run.probes.watched, run.subject
    answers = run.expected(probes)
    return run.launcher.run("reading the answers", _fingerprints, subject.task_name, subject.facts, probes, answers)


def _fingerprints(task: str, facts: Facts, probes: Sequence[Probe], answers: Sequence[Answer]) -> list[dict[str, str]]:
    found = [asdict(load_task(task).fingerprint(facts, *pair)) for pair in zip(probes, answers, strict=True)]
    return [
        {"id": value_digest(each["input"])[:8], **{k: v for k, v in each.items() if v or k == "says"}}
        | {"input": each["input"][:_LONGEST_TEXT]}
        for each in found
    ]
