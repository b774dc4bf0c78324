"""Whether a score is within its budgets: yes or no if its whole interval says so, and otherwise it cannot tell."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from exportgate.checks.costliest import advice
from exportgate.checks.matching import doubts
from exportgate.core.private import private
from exportgate.judge.evidence import Evidence
from exportgate.metrics.intervals import CONFIDENCE
from exportgate.metrics.measure import MAX_ERROR, MEAN_KL, TOP1, Measure, Metric
from exportgate.pipelines.items import query_of
from exportgate.pipelines.probe import Probe
from exportgate.reports.scores import example_lines, kind_lines, passage_lines
from exportgate.run.run import CellRun
from exportgate.run.sampling import samples
from exportgate.scoring.budget_measures import budget_measures
from exportgate.scoring.scores import Scored, worst_passages


@dataclass(frozen=True)
class JudgedSample:
    """The score on a sample of inputs, with each budget that it is held to."""

    score: Scored
    measures: Sequence[Measure]
    # Whether the usual sample could not tell, so that this is of a larger one.
    drew_more: bool = False

    @property
    def over(self) -> list[Measure]:
        return [each for each in self.measures if each.settled and not each.holds]

    @property
    def unsettled(self) -> list[Measure]:
        return [each for each in self.measures if not each.settled]


class Budgets:
    def __init__(self, run: CellRun, probes: Sequence[Probe]) -> None:
        """`probes` are the built-in inputs that the task is scored on, or the user's own."""
        self._run, self._probes, self._answers = run, probes, run.answers
        self._is_builtin = tuple(probes) == self._answers.probes.scored
        # Random weights have no quality to lose. The user's budgets hold, and the twin stands in for the defaults.
        self._stand_in = bool(run.cell.model.source.miniature) and self._answers.precision.twin is not None

    def judge(self) -> JudgedSample:
        """Return the score on as much evidence as it takes to settle the budgets, or on all that there is."""
        sample = self._held(self._answers.scored(self._probes))
        # With no budget to settle, or with outputs that are not finite, more inputs would show nothing more.
        if not sample.measures or not math.isfinite(sample.score.values[MAX_ERROR]):
            return sample
        for number, score in enumerate(samples(self._run, self._probes)):
            sample = replace(self._held(score), drew_more=number > 0)
            if sample.over or not sample.unsettled:
                break
        return sample

    def assert_within(self, evidence: Evidence) -> None:
        answers, sample = self._answers, self.judge()
        twin = answers.policy.on_natural_input() if self._stand_in and self._is_builtin else []
        measures = [*sample.measures, *twin]
        evidence.add(sample.score.count if measures else 0, sample.score.values, measures)
        evidence.doubts += doubts(answers.probes.natural[0], measures)
        evidence.unjudged = "a miniature has no default budgets"
        evidence.details |= self._details(sample)
        if over := [*sample.over, *(measure for measure in twin if not measure.holds)]:
            diagnosis, more_bits_help = self._kind_of_loss(sample, over)
            summary = f"{diagnosis}: {'; '.join(map(str, over))}."
            lossy = advice(self._run) if more_bits_help else ()
            raise AssertionError("\n".join([summary, *lossy]) + self._explanation(evidence))
        if sample.unsettled:
            evidence.doubts.append(self._doubt(sample))

    def _held(self, score: Scored) -> JudgedSample:
        measures = self._measures(score, self._answers.source.task.head.metrics)
        # Thousands of tokens of text must not hide what is lost in a few replies to images.
        if self._is_builtin and "pictures" in score.kinds:
            of_images = self._measures(score.kinds["pictures"], (MEAN_KL, TOP1))
            measures += [replace(each, basis=f"{each.basis}, on the replies to images") for each in of_images]
        return JudgedSample(score, measures)

    def _measures(self, score: Scored, metrics: Sequence[Metric]) -> list[Measure]:
        defaults = None if self._stand_in else self._answers.precision.name
        measures = budget_measures(metrics, score.values, score.count, self._run.budgets, defaults)
        return [replace(measure, interval=score.intervals.get(measure.metric)) for measure in measures]

    def _details(self, found: JudgedSample) -> dict[str, object]:
        score = found.score
        details: dict[str, object] = {**_sample(score), "confidence": CONFIDENCE, "drew_more": found.drew_more}
        details["covers"] = self._covers(score)
        if score.kinds:
            details["kinds"] = {kind: {**_sample(each), "metrics": _values(each)} for kind, each in score.kinds.items()}
        if score.passages and found.measures:
            details["passages"] = worst_passages(score.passages, self._run.runner.spell)
        return details | ({"examples": list(score.examples)} if score.examples else {})

    def _covers(self, score: Scored) -> str:
        """Return whose inputs the score is of, and how much of them."""
        # A query with its passages counts as one.
        are_pairs = {bool(query_of(item)) for probe in self._probes for item in probe.items} == {True}
        kind = "queries" if are_pairs else "inputs"
        if score.inputs == 1:
            which = "one built-in input" if self._is_builtin else "your one input"
        else:
            which = f"{score.inputs} built-in {kind}" if self._is_builtin else f"your {score.inputs} {kind}"
        extent = list(self._extent(score))
        return f"{which} ({'; '.join(extent)})" if extent else which

    def _extent(self, score: Scored) -> Iterator[str]:
        """Yield how many tokens or words were scored, and what was cut."""
        source, own = self._answers.source, not self._is_builtin
        facts = source.facts
        if source.task.head.reads_on:
            whole = sum(len(item.opening) for item in facts.samples.own) if own else 0
            yield f"{score.count:,} of their {whole:,} tokens" if score.count < whole else f"{score.count:,} tokens"
        elif facts.decoder and facts.encoder:
            replies = self._answers.all_expected(self._probes)
            if own:
                yield f"replies of {sum(len(each.text.split()) for each in replies):,} words in all"
            if cut := sum(len(each.tokens) == len(each.labels) for each in replies):
                yield f"{cut} of the replies cut at {max(len(each.labels) for each in replies)} tokens"
        if own:
            if count := self._answers.probes.coverage.inputs_cut:
                yield f"{count} cut to fit"
            yield from (note for note in facts.notes if " cut " in note)

    def _explanation(self, evidence: Evidence) -> str:
        """Return the lines below a failure: the score by kind of text, and the inputs that lose most."""
        by_kind = "".join(f"\n  {line}" for line in kind_lines(evidence.details))
        worst = "".join(f"\n  {line}" for line in (*passage_lines(evidence.details), *example_lines(evidence.details)))
        if self._is_builtin or not worst:
            return by_kind + worst
        places = [*evidence.details.get("passages", ()), *evidence.details.get("examples", ())]
        origins = "; ".join(dict.fromkeys(each["from"] for each in places[:3]))
        return f"{by_kind}\n  worst on: {origins}{private(worst)}"

    def _doubt(self, sample: JudgedSample) -> str:
        cure = "More inputs would settle it."
        if self._is_builtin:
            cure = "Move the budget out of the interval, or use more bits."
        return f"On {sample.score.inputs} inputs, {'; '.join(map(str, sample.unsettled))}. {cure}"

    def _kind_of_loss(self, found: JudgedSample, over: Sequence[Measure]) -> tuple[str, bool]:
        """Return what kind of failure it is, in words, and whether more bits could mend it."""
        policy, values = self._answers.policy, found.score.values
        if policy.precision.twin is None:
            return "Over budget (with no known recipe, broken cannot be told from lossy)", True
        finite = math.isfinite(values[MAX_ERROR] + values.get(MEAN_KL, 0))
        if not finite or not all(measure.holds for measure in policy.on_natural_input()):
            return f"Broken ({policy.precision.name} does not explain the error)", False
        own = self._answers.source.task.head.metrics[0]
        if all(each.metric.budget == own.budget for each in over) and own.loss(values.get(own, math.inf)) == 0:
            why = f"the two answer alike, so the {own.name.upper()} is the model's own"
            return f"Over budget, as the original is ({why})", False
        return (
            f"Lossy, not broken ({policy.precision.name} explains the error; widen the budget or use more bits)",
            True,
        )


def _values(score: Scored) -> dict[str, float]:
    return {metric.name: value for metric, value in score.values.items()}


def _sample(score: Scored) -> dict[str, object]:
    intervals = {metric.name: list(interval) for metric, interval in score.intervals.items()}
    return {"inputs": score.inputs, "positions": score.count, "intervals": intervals}
