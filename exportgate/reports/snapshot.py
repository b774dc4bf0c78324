"""What a baseline keeps of a cell."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from exportgate.core.digests import value_digest
from exportgate.core.errors import GateError
from exportgate.core.private import public_path
from exportgate.metrics.fingerprint import OutputFingerprint
from exportgate.metrics.found import dumped, loaded
from exportgate.metrics.measure import MEAN_ERROR, Metric
from exportgate.pipelines.items import digest_of, query_of
from exportgate.pipelines.probe import Probe
from exportgate.run.run import CellRun

# The two groups of inputs that an artifact is scored on.
BUILTIN, OWN = "builtin", "own"
_LONGEST_TEXT, _ID_LENGTH = 160, 8


def snapshot(run: CellRun) -> dict[str, Any]:
    artifact, cell, watched = run.artifact, run.cell, run.probes.watched
    answers = zip(watched, fingerprints(run, watched), strict=True)
    return {
        "listed": cell.target.name in (target.name for target in cell.model.targets),
        "provenance": run.provenance,
        "artifact": {
            "key": run.stored and run.stored.key,
            "path": public_path(artifact.path, run.run_config.home),
            "bytes": artifact.bytes,
        },
        "signature": signature(run),
        "scores": {group: _score(run, group, probes) for group, probes in scored_groups(run).items()},
        "answers": [stored_answer(input_id(probe), answer, probe.origin) for probe, answer in answers],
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


def scored_groups(run: CellRun) -> dict[str, Sequence[Probe]]:
    groups = {BUILTIN: run.probes.scored, OWN: run.probes.own_scored}
    return {group: probes for group, probes in groups.items() if probes}


def scored_metrics(run: CellRun) -> list[Metric]:
    """Return the metrics that an upgrade is held to."""
    return [metric for metric in (MEAN_ERROR, *run.model.source.task.head.metrics) if metric.noise is not None]


def _score(run: CellRun, group: str, probes: Sequence[Probe]) -> dict[str, Any]:
    measured = run.answers.scored(probes).values
    values = {metric.name: float(f"{measured[metric]:.7g}") for metric in scored_metrics(run) if metric in measured}
    if not all(map(math.isfinite, values.values())):
        raise GateError("its output is not finite, so nothing could be held to it. Mend it, or leave it out.")
    score: dict[str, Any] = {"kind": kind_of(probes), "values": values}
    if group == OWN:
        score["inputs"] = " ".join(dict.fromkeys(map(input_id, probes)))
    return score


def is_pair(probe: Probe) -> bool:
    return any(query_of(item) for item in probe.items)


def kind_of(probes: Sequence[Probe]) -> str:
    """Return whether the inputs are "single", "pairs" or "mixed"."""
    if all(map(is_pair, probes)):
        return "pairs"
    return "mixed" if any(map(is_pair, probes)) else "single"


def input_id(probe: Probe) -> str:
    """Return a digest of an input's text or file name, and after it, one of what its files hold."""
    contents: list[object] = [digest_of(item) for item in probe.items if digest_of(item)]
    contents += probe.plan.images if probe.plan else ()
    of_contents = value_digest(contents)[:_ID_LENGTH] if contents and probe.origin else ""
    return value_digest(probe.label)[:_ID_LENGTH] + of_contents


def find_inputs(ids: Sequence[str], probes: Sequence[Probe]) -> dict[str, Probe]:
    """Return the probe for each of these ids that has one. An id may leave out the part for a file's contents."""
    known = {}
    for probe in probes:
        whole = input_id(probe)
        known[whole] = known[whole[:_ID_LENGTH]] = probe
    return {each: known[each] for each in ids if each in known}


def fingerprints(run: CellRun, probes: Sequence[Probe]) -> list[OutputFingerprint]:
    """Return the answers of the model itself, in PyTorch."""
    source, found = run.model.source, []
    for probe, answer in zip(probes, run.answers.all_expected(probes), strict=True):
        fingerprint = source.task.head.fingerprint(source.facts, source.checkpoint, probe.label, answer)
        if is_pair(probe):
            found.append(replace(fingerprint, query=value_digest(query_of(probe.items[0]))[:_ID_LENGTH]))
        else:
            found.append(replace(fingerprint, score=""))
    return found


def stored_answer(id: str, answer: OutputFingerprint, origin: str) -> dict[str, str]:
    """Return an answer as the file has it. One to the user's input, which has an `origin`, loses all its text."""
    if origin:
        # A reply, a span or a transcript can repeat its input. A classifier's label cannot.
        answer = replace(answer, input=origin, says=answer.says if answer.logits else "")
        if answer.found:
            answer = replace(answer, found=dumped([replace(each, words="") for each in loaded(answer.found)]))
    kept = {name: value for name, value in asdict(answer).items() if value or name == "says"}
    return {"id": id, **kept, "input": answer.input[:_LONGEST_TEXT]}


def read_fingerprint(stored: Mapping[str, str]) -> OutputFingerprint:
    names = [field.name for field in fields(OutputFingerprint)]
    return OutputFingerprint(**{name: stored[name] for name in names if name in stored})
