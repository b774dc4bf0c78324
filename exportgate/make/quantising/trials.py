"""Runs a written plan in its own runtime, and holds it against the budgets as the gate will."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.make.quantising.inputs import Inputs
from exportgate.make.target import Goal
from exportgate.metrics.answer import Answer
from exportgate.metrics.measure import Measure
from exportgate.metrics.odds import Losses, Odds
from exportgate.models.graph.model import GraphModel
from exportgate.pipelines.items import Item
from exportgate.pipelines.probe import Probe
from exportgate.probes.makers import probe_maker
from exportgate.runtimes.base import Loading, Runtime
from exportgate.scoring.budget_measures import MANY_POSITIONS, budget_measures
from exportgate.scoring.scores import Passage, Scored, score_answers, score_passages
from exportgate.tasks.heads.sentence_modules import OUTPUT

# The share of each budget that a score may use. The gate judges other inputs, and wants their whole interval inside.
_ROOM = 0.8


@dataclass(frozen=True)
class Result:
    measures: Sequence[Measure]

    @property
    def fraction_used(self) -> float:
        """Up to 1, every score has room to spare and its interval is within its budget."""
        ends = [replace(each, value=end).fraction_used for each in self.measures for end in each.interval or ()]
        return max([0, *ends, *(each.fraction_used / _ROOM for each in self.measures)])


class Trials:
    def __init__(self, inputs: Inputs, runtime: Runtime, goal: Goal) -> None:
        self._inputs, self._source, self._runtime, self._goal = inputs, inputs.source, runtime, goal
        halves = inputs.searched, inputs.confirming
        self._halves = [
            tuple(inputs.with_replies(half)) if self._source.task.head.reads_on else half for half in halves
        ]
        self._expected: dict[Probe, Answer | Odds] = {}

    def _load(self, folder: Path, precision: str) -> GraphModel:
        source, runtime = self._source, self._runtime
        files, loading = source.task.pipeline.find_files(folder, runtime.suffix), Loading(source.task.name, precision)
        wiring = source.wire({role: runtime.inspect(file, loading) for role, file in files.items()}, {}, None)
        return source.graph_model({role: runtime.load(file, loading) for role, file in files.items()}, wiring)

    def run(self, folder: Path, precision: str, confirming: bool) -> Result:
        score = self._score(self._load(folder, precision), self._halves[confirming])
        metrics = self._source.task.head.metrics
        if absent := sorted({*self._goal.budgets} - {each.budget for each in metrics if each in score.values}):
            raise GateError(
                f"the calibration inputs are too few, or of the wrong kind, to measure {absent[0]}. "
                "Give `calibration` more, or remove that budget."
            )
        defaults = precision if self._goal.defaults else None
        measures = budget_measures(metrics, score.values, MANY_POSITIONS, self._goal.budgets, defaults)
        return Result([replace(each, interval=score.intervals.get(each.metric)) for each in measures])

    def _score(self, artifact: GraphModel, items: Sequence[Item]) -> Scored:
        reads_on, probes = self._source.task.head.reads_on, self._probes(artifact, items)
        if not self._expected:
            reference = self._source.reference()
            for probe in self._probes(artifact, self._halves[0] + self._halves[1]):
                self._expected[probe] = Odds.of(reference.answer(probe)) if reads_on else reference.answer(probe)
        expected = [self._expected[probe] for probe in probes]
        if not reads_on:
            theirs = [each for each in expected if isinstance(each, Answer)]
            return score_answers(self._source, probes, list(map(artifact.answer, probes)), theirs)
        return score_passages(
            [
                Passage(
                    self._inputs.kinds.get(item.label, ""), str(n), (), Losses.estimated(artifact.answer(probe), odds)
                )
                for n, (item, probe, odds) in enumerate(zip(items, probes, expected, strict=True))
                if isinstance(odds, Odds)
            ]
        )

    def _probes(self, artifact: GraphModel, items: Sequence[Item]) -> list[Probe]:
        facts, wiring = self._source.facts, artifact.wiring
        limits = Limits(max_length=facts.max_length, cache=not facts.decoder or facts.decoder.incremental)
        make = probe_maker(facts, limits := wiring.limits.within(limits))
        if self._source.task.head.reads_on:
            return [make.whole(item.label, [item], keep=len(item.opening + item.reply)).fit(limits) for item in items]
        output = OUTPUT if OUTPUT in wiring.other_outputs else ""
        return [replace(probe.fit(limits), output=output) for probe in make.answered(items, self._inputs.longest_reply)]
