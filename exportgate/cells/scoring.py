"""A task's scores over a set of probes, worked out once for each cell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from exportgate.cells.run import CellRun
from exportgate.parity.metrics import Comparison, aligned, compare
from exportgate.tasks import Probe


@dataclass(frozen=True)
class Scored:
    metrics: Mapping[str, float]
    count: int
    examples: Sequence[Mapping[str, str]]


def scored(run: CellRun, probes: Sequence[Probe]) -> Scored:
    """All the probes count as one text, or as one set of inputs."""
    known: dict[tuple[Probe, ...], Scored] = run.measured.setdefault("scores", {})
    if tuple(probes) not in known:
        theirs = run.expected(probes)
        ours = list(map(run.replay, probes))
        found = Comparison.joined([compare(*aligned(*pair)) for pair in zip(ours, theirs, strict=True)])
        score = run.subject.task.score(run.subject.facts, probes, ours, theirs)
        known[tuple(probes)] = Scored(
            {**found.metrics(), **score.metrics}, len(found.kl) or len(probes), score.examples
        )
    return known[tuple(probes)]
