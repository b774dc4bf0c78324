"""What a baseline keeps of a cell."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from exportgate.core.digests import value_digest
from exportgate.core.errors import GateError
from exportgate.core.private import public_path
from exportgate.judge.labels import predictions_of
from exportgate.judge.larger_samples import score_on
from exportgate.metrics.fingerprint import OutputFingerprint, detail_for
from exportgate.metrics.measure import MEAN_ERROR, Metric
from exportgate.pipelines.items import digest_of, query_of
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.setup import ArtifactSetup, Setup
from exportgate.plan.sides import REFERENCE
from exportgate.reports.baseline_answers import BUILTIN, OWN, stored_answer
from exportgate.scoring.labelled import label_score
from exportgate.tasks.graders.base import Grader, Predictions

_ID_LENGTH = 8
# More labels than this are kept as a digest.
_MOST_LABELS = 19
# With more classes than this, their recalls are not listed.
_MOST_RECALLS = 100
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def snapshot(setup: ArtifactSetup, answers: Answers, key: str | None, home: Path) -> dict[str, Any]:
    """Return a cell's entry for a baseline. `key` is its build's in the store, and its path is relative to `home`."""
    artifact, cell, watched = setup.artifact, setup.cell, setup.probes.watched
    found = fingerprints(setup, answers, watched)
    grader = setup.source.grader()
    predictions: Predictions = {}
    if grader:
        predictions = predictions_of(grader, answers, REFERENCE, setup.probes.watched_graded, range(len(grader.items)))
    stored_answers = []
    for index, (probe, answer) in enumerate(zip(watched, found, strict=True)):
        answer = replace(answer, prediction=predictions.get(index, ""))
        stored_answers.append(stored_answer(input_id(probe), answer, probe.origin))
    return {
        "listed": cell.target.name in (target.name for target in cell.model.targets),
        "provenance": setup.provenance,
        "artifact": {"key": key, "path": public_path(artifact.path, home), "bytes": artifact.bytes},
        "signature": signature(setup),
        "scores": {group: _score(setup, answers, group, probes) for group, probes in scored_groups(setup).items()},
        "labels": _label_summary(grader, predictions) if grader else {},
        "answers": stored_answers,
    }


def _label_summary(grader: Grader, predictions: Predictions) -> dict[str, Any]:
    """Return the source's score against the labels, for whoever reviews the file."""
    summary: dict[str, Any] = {"graded_by": grader.name}
    if not grader.labelled(list(predictions)):
        return summary
    score = label_score(grader, grader.grade(predictions))
    summary["labelled"] = score.units
    summary |= {metric.name: float(f"{value:.4g}") for metric, value in score.values.items()}
    if 0 < len(score.recalls) <= _MOST_RECALLS:
        summary["recall"] = {each.name: f"{each.hits} of {each.labelled}" for each in score.recalls}
    return summary


def labelled_by_class(setup: ArtifactSetup) -> dict[str, int]:
    """Return how many labels of each class the baseline was saved with, if it lists their recalls."""
    recalls = setup.baseline.get("labels", {}).get("recall", {})
    return {name: int(recall.partition(" of ")[2]) for name, recall in recalls.items()}


def prediction_in(setup: ArtifactSetup, grader: Grader, answer: Mapping[str, str]) -> str:
    """Return the prediction in one of the baseline's answers, or "" if it has none that this grader can read."""
    is_readable = setup.baseline.get("labels", {}).get("graded_by") == grader.name
    return answer.get("prediction", "") if is_readable else ""


def signature(setup: ArtifactSetup) -> dict[str, list[str]]:
    """Return an artifact's limits, labels and ports as lines. Ports that differ only in a layer's number share one."""
    labels = list(setup.source.facts.labels)
    found = {"limits": setup.artifact.limits.notes()}
    if len(labels) > _MOST_LABELS:
        found["labels"] = [f"{len(labels)} with digest {value_digest(labels)}"]
    elif labels:
        found["labels"] = [", ".join(labels)]
    for role, graph in setup.artifact.graphs.items():
        for direction, ports in (("inputs", graph.inputs), ("outputs", graph.outputs)):
            lines = Counter(f"{_LAYER_NUMBER.sub('N', name)} {port}" for name, port in ports.items())
            found[f"{role} {direction}"] = [f"{line} x {count}" if count > 1 else line for line, count in lines.items()]
    return found


def has_same_inputs(setup: ArtifactSetup) -> bool:
    """Return whether the user's `inputs` are, byte for byte, those that the baseline was saved with."""
    return bool(setup.baseline["provenance"].get("inputs") == setup.provenance["inputs"])


def scored_groups(setup: Setup) -> dict[str, Sequence[Probe]]:
    """Return the probes of the built-in inputs and of the user's, where there are any, by their keys in a baseline."""
    groups = {BUILTIN: setup.probes.scored, OWN: setup.probes.own_scored}
    return {group: probes for group, probes in groups.items() if probes}


def scored_metrics(setup: Setup) -> list[Metric]:
    """Return the metrics that an upgrade is held to."""
    return [metric for metric in (MEAN_ERROR, *setup.source.task.head.metrics) if metric.noise is not None]


def _score(setup: Setup, answers: Answers, group: str, probes: Sequence[Probe]) -> dict[str, Any]:
    measured = score_on(setup, answers, probes).values
    values = {metric.name: float(f"{measured[metric]:.7g}") for metric in scored_metrics(setup) if metric in measured}
    if not all(map(math.isfinite, values.values())):
        raise GateError("its output is not finite, so nothing could be held to it. Mend it, or leave it out.")
    score: dict[str, Any] = {"kind": kind_of(probes), "values": values}
    if group == OWN:
        score["inputs"] = " ".join(dict.fromkeys(map(input_id, probes)))
    return score


def is_pair(probe: Probe) -> bool:
    """Return whether a probe's input is a query with a passage."""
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


def input_ids(probe: Probe) -> tuple[str, str]:
    """Return the ids that a baseline may have for an input: the whole one, and that without its files' contents."""
    whole = input_id(probe)
    return whole, whole[:_ID_LENGTH]


def fingerprints(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> list[OutputFingerprint]:
    """Return the answers of the model itself, in PyTorch."""
    source = setup.source
    expected = answers.get_all(map(setup.original.expected_in_own_pass, probes))
    detail = detail_for(len(probes))
    found = []
    for probe, answer in zip(probes, expected, strict=True):
        fingerprint = source.task.head.fingerprint(source.facts, source.checkpoint, probe.label, answer)
        fingerprint = fingerprint.with_detail(detail)
        if is_pair(probe):
            found.append(replace(fingerprint, query=value_digest(query_of(probe.items[0]))[:_ID_LENGTH]))
        else:
            found.append(replace(fingerprint, score=""))
    return found
