"""Whether a score is within its budgets: yes or no if its whole interval says so, and otherwise it cannot tell."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from exportgate.core.errors import Inconclusive, NotApplicable, NotRecorded, Refused
from exportgate.core.precision import EXACT
from exportgate.judge import quality_report
from exportgate.judge.comparing import require_more_than_text
from exportgate.judge.evidence import Evidence
from exportgate.judge.larger_samples import growing_samples, score_on
from exportgate.judge.tolerances import FP32_LIMITS, Tolerances, all_hold, doubts_about
from exportgate.metrics.comparison import by_layer, inner_errors
from exportgate.metrics.measure import MAX_ERROR, MEAN_KL, TOP1, Measure, Metric
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.asks import layer_requests
from exportgate.plan.early_look import has_budget_on_the_worst
from exportgate.plan.setup import Setup
from exportgate.scoring.budget_measures import MANY_POSITIONS, budget_measures
from exportgate.scoring.scores import Scored

# An fp32 artifact that uses no more than this share of any budget has only noise, and needs no larger sample.
_FAR_WITHIN = 0.01


@dataclass(frozen=True)
class JudgedSample:
    """The score on a sample of inputs, with each budget that it is held to."""

    score: Scored
    measures: Sequence[Measure]
    # Whether a smaller sample could not tell, so that this is of a larger one.
    drew_more: bool = False

    @property
    def over(self) -> list[Measure]:
        """The measures whose whole interval is over the budget."""
        return [measure for measure in self.measures if measure.settled and not measure.holds]

    @property
    def unsettled(self) -> list[Measure]:
        """The measures whose interval has the budget inside it."""
        return [measure for measure in self.measures if not measure.settled]


def within_budget(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    """The task's scores on the probes, which are its built-in inputs or the user's own, are within their budgets."""
    require_more_than_text(setup)
    if not probes:
        raise NotApplicable("a module of your own has no built-in inputs, so it is scored on its samples alone")
    try:
        return _within_budget(setup, answers, probes)
    except NotRecorded:
        # Without its score, a rounded artifact has been held to nothing but its own error.
        raise Inconclusive("The recording lacks answers that its score needs. The source itself would tell.") from None


def _within_budget(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    is_builtin = tuple(probes) == setup.probes.scored
    sample = judge_sample(setup, answers, probes)
    by_twin = []
    if _twin_replaces_defaults(setup) and is_builtin:
        by_twin = Tolerances(setup.original, answers).on_natural_input()
    measures = [*sample.measures, *by_twin]

    evidence = Evidence(unjudged="a miniature has no default budgets")
    evidence.add(sample.score.count if measures else 0, sample.score.values, measures)
    evidence.doubts += doubts_about(setup.original.natural[0], measures)
    evidence.details = quality_report.details(setup, answers, probes, sample.score, bool(sample.measures))
    evidence.details["drew_more"] = sample.drew_more
    if over := [*sample.over, *(measure for measure in by_twin if not measure.holds)]:
        kind, more_bits_help = _kind_of_loss(setup, answers, sample.score, over)
        lines = [f"{kind}: {'; '.join(map(str, over))}."]
        if more_bits_help:
            lines += quality_report.advice(setup, answers)
        evidence.problems.append("\n".join(lines) + quality_report.worst_inputs(evidence.details, is_builtin))
    elif sample.unsettled:
        cure = (
            "Move the budget out of the interval, or use more bits." if is_builtin else "More inputs would settle it."
        )
        evidence.doubts.append(f"On {sample.score.inputs} inputs, {'; '.join(map(str, sample.unsettled))}. {cure}")
    return evidence


def judge_sample(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> JudgedSample:
    """Return the score on as much evidence as it takes to settle the budgets, or on all that there is."""
    sample = _with_budgets(setup, probes, score_on(setup, answers, probes))
    # With no budget to settle, or with outputs that are not finite, more inputs would show nothing more.
    if not sample.measures or not math.isfinite(sample.score.values[MAX_ERROR]):
        return sample
    if tuple(probes) == setup.probes.scored and _has_only_noise(setup, sample):
        return sample
    # A recording may not have the larger samples.
    with suppress(NotRecorded):
        for number, score in enumerate(growing_samples(setup, answers, probes)):
            sample = replace(_with_budgets(setup, probes, score), drew_more=number > 0)
            if sample.over or not sample.unsettled:
                break
    return sample


def errors_by_layer(setup: Setup, answers: Answers) -> Evidence:
    """Return the error in each layer, for the report. It is not judged, and an artifact that raises has none."""
    evidence = Evidence()
    ours, theirs = layer_requests(setup)
    with suppress(Refused, NotRecorded):
        evidence.details["by_layer"] = by_layer(inner_errors(answers.get(ours), answers.get(theirs)))
    return evidence


def _twin_replaces_defaults(setup: Setup) -> bool:
    """Return whether the twin's limits stand in for the default budgets. The user's own budgets hold either way.

    That is so for a miniature, whose random weights have no quality to lose.
    """
    return setup.is_miniature and setup.original.precision.twin is not None


def _has_only_noise(setup: Setup, sample: JudgedSample) -> bool:
    """Return whether an fp32 artifact agrees with the source so closely that no sample could bring it near a budget."""
    if has_budget_on_the_worst(setup.budgets):
        return False
    return (
        setup.original.precision.twin == EXACT
        and sample.score.count >= MANY_POSITIONS
        and sample.score.values[MAX_ERROR] <= FP32_LIMITS[MAX_ERROR]
        and not sample.unsettled
        and all(measure.fraction_used <= _FAR_WITHIN for measure in sample.measures)
    )


def _with_budgets(setup: Setup, probes: Sequence[Probe], score: Scored) -> JudgedSample:
    """Return a score with the budgets that it is held to."""
    measures = _measures(setup, score, setup.source.task.head.metrics)
    # Thousands of tokens of text must not hide what is lost in a few replies to images.
    if tuple(probes) == setup.probes.scored and "pictures" in score.kinds:
        for measure in _measures(setup, score.kinds["pictures"], (MEAN_KL, TOP1)):
            measures.append(replace(measure, basis=f"{measure.basis}, on the replies to images"))
    return JudgedSample(score, measures)


def _measures(setup: Setup, score: Scored, metrics: Sequence[Metric]) -> list[Measure]:
    """Return each of these metrics that has a budget, with that budget and its interval."""
    defaults_for = None if _twin_replaces_defaults(setup) else setup.original.precision.name
    measures = budget_measures(metrics, score.values, score.count, setup.budgets, defaults_for)
    return [replace(measure, interval=score.intervals.get(measure.metric)) for measure in measures]


def _kind_of_loss(setup: Setup, answers: Answers, score: Scored, over: Sequence[Measure]) -> tuple[str, bool]:
    """Return what kind of failure it is, in words, and whether more bits could mend it."""
    precision, values = setup.original.precision, score.values
    if precision.twin is None:
        lack = "only a recording" if setup.source.is_recorded else "no known recipe"
        return f"Over budget (with {lack}, broken cannot be told from lossy)", True
    is_finite = math.isfinite(values[MAX_ERROR] + values.get(MEAN_KL, 0))
    is_beyond_noise = precision.twin == EXACT and values[MAX_ERROR] > FP32_LIMITS[MAX_ERROR]
    if not is_finite or is_beyond_noise or not all_hold(Tolerances(setup.original, answers).on_natural_input()):
        return f"Broken ({precision.name} does not explain the error)", False
    # The head's first metric is against the source. Another with the same budget is against the user's transcripts.
    against_source = setup.source.task.head.metrics[0]
    answers_alike = against_source.loss(values.get(against_source, math.inf)) == 0
    if answers_alike and all(measure.metric.budget == against_source.budget for measure in over):
        why = f"the two answer alike, so the {against_source.name.upper()} is the model's own"
        return f"Over budget, as the original is ({why})", False
    return f"Lossy, not broken ({precision.name} explains the error; widen the budget or use more bits)", True
