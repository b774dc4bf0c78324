"""Runs a written mix of formats in its own runtime, and scores it against the budgets as the suites will."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.make.quantising.calibration_inputs import CalibrationInputs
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
from exportgate.tasks.heads.sentence_modules import OUTPUT as SENTENCE_EMBEDDING

# The names of the two sets of inputs that are held back from calibration.
HeldBack = Literal["search", "confirmation"]
# The share of each budget that a score may use. The rest is a margin: the suites score other inputs, and need the whole
# confidence interval of that score to be inside the budget.
_USABLE_SHARE = 0.8


@dataclass(frozen=True)
class TrialScores:
    """One mix's scores, each with its budget and its interval."""

    measures: Sequence[Measure]

    @property
    def fraction_used(self) -> float:
        """How much of its budgets the mix uses. Up to 1, each score has room to spare and its interval is inside."""
        fractions = [0.0]
        for measure in self.measures:
            fractions += [replace(measure, value=end).fraction_used for end in measure.interval or ()]
            fractions.append(measure.fraction_used / _USABLE_SHARE)
        return max(fractions)


class TrialRunner:
    """Scores one written mix after another on the held-back inputs. The reference answers those only once."""

    def __init__(self, inputs: CalibrationInputs, runtime: Runtime, goal: Goal) -> None:
        self._source = inputs.source
        self._runtime = runtime
        self._goal = goal
        self._scorer = _PassageScorer(inputs) if self._source.task.head.reads_on else _AnswerScorer(inputs)

    def run(self, folder: Path, precision: str, held_back: HeldBack) -> TrialScores:
        """Return the scores of the graphs in the folder, on one set of the held-back inputs.

        `precision` names the mix's narrowest format, which chooses the default budgets.
        """
        scored = self._scorer.score(self._load(folder, precision), held_back)
        metrics = self._source.task.head.metrics
        measured_budgets = {metric.budget for metric in metrics if metric in scored.values}
        unmeasured = sorted(set(self._goal.budgets) - measured_budgets)
        if unmeasured:
            raise GateError(
                f"the calibration inputs are too few, or of the wrong kind, to measure {unmeasured[0]}. "
                "Give `calibration` more, or remove that budget."
            )
        defaults_of = precision if self._goal.defaults else None
        measures = budget_measures(metrics, scored.values, MANY_POSITIONS, self._goal.budgets, defaults_of)
        return TrialScores([replace(measure, interval=scored.intervals.get(measure.metric)) for measure in measures])

    def _load(self, folder: Path, precision: str) -> GraphModel:
        task = self._source.task
        files = task.pipeline.find_files(folder, self._runtime.suffix)
        loading = Loading(task.name, precision, source=self._source.checkpoint)
        graphs = {role: self._runtime.inspect(file, loading) for role, file in files.items()}
        wiring = self._source.wire(graphs, {}, None)
        sessions = {role: self._runtime.load(file, loading) for role, file in files.items()}
        return self._source.graph_model(sessions, wiring)


class _PassageScorer:
    """Scores a causal model by its odds of each next token of whole passages."""

    def __init__(self, inputs: CalibrationInputs) -> None:
        self._inputs = inputs
        self._items: dict[HeldBack, Sequence[Item]] = {
            "search": tuple(inputs.with_replies(inputs.searched)),
            "confirmation": tuple(inputs.with_replies(inputs.confirming)),
        }
        self._expected: dict[Probe, Odds] = {}

    def score(self, artifact: GraphModel, held_back: HeldBack) -> Scored:
        if not self._expected:
            self._ask_reference(artifact)
        items = self._items[held_back]
        passages = []
        for number, (item, probe) in enumerate(zip(items, self._probes(artifact, items), strict=True)):
            losses = Losses.estimated(artifact.answer(probe), self._expected[probe])
            kind = self._inputs.kinds.get(item.label, "")
            passages.append(Passage(kind, str(number), (), losses))
        return score_passages(passages)

    def _ask_reference(self, artifact: GraphModel) -> None:
        reference = self._inputs.source.reference()
        for probe in self._probes(artifact, [*self._items["search"], *self._items["confirmation"]]):
            self._expected[probe] = Odds.of(reference.answer(probe))

    def _probes(self, artifact: GraphModel, items: Sequence[Item]) -> list[Probe]:
        limits = _limits(self._inputs, artifact)
        maker = probe_maker(self._inputs.source.facts, limits)
        probes = [maker.whole(item.label, [item], keep=len(item.opening + item.reply)) for item in items]
        return [probe.fit(limits) for probe in probes]


class _AnswerScorer:
    """Scores any other model by its task's own metrics of its answers."""

    def __init__(self, inputs: CalibrationInputs) -> None:
        self._inputs = inputs
        self._items: dict[HeldBack, Sequence[Item]] = {"search": inputs.searched, "confirmation": inputs.confirming}
        self._expected: dict[Probe, Answer] = {}

    def score(self, artifact: GraphModel, held_back: HeldBack) -> Scored:
        if not self._expected:
            self._ask_reference(artifact)
        probes = self._probes(artifact, self._items[held_back])
        expected = [self._expected[probe] for probe in probes]
        actual = [artifact.answer(probe) for probe in probes]
        return score_answers(self._inputs.source, probes, actual, expected)

    def _ask_reference(self, artifact: GraphModel) -> None:
        reference = self._inputs.source.reference()
        for probe in self._probes(artifact, [*self._items["search"], *self._items["confirmation"]]):
            self._expected[probe] = reference.answer(probe)

    def _probes(self, artifact: GraphModel, items: Sequence[Item]) -> list[Probe]:
        limits = _limits(self._inputs, artifact)
        probes = probe_maker(self._inputs.source.facts, limits).answered(items, self._inputs.longest_reply)
        output = SENTENCE_EMBEDDING if SENTENCE_EMBEDDING in artifact.wiring.other_outputs else ""
        return [replace(probe.fit(limits), output=output) for probe in probes]


def _limits(inputs: CalibrationInputs, artifact: GraphModel) -> Limits:
    """Return the limits on a probe that both the source and the artifact can take."""
    facts = inputs.source.facts
    of_source = Limits(max_length=facts.max_length, cache=not facts.decoder or facts.decoder.incremental)
    return artifact.wiring.limits.within(of_source)
