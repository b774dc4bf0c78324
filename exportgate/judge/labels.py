"""The artifact's score against the user's labels, beside the source's."""

from collections.abc import Iterable, Sequence

from exportgate.core.errors import GateError
from exportgate.core.precision import PRECISIONS
from exportgate.judge.evidence import Evidence
from exportgate.judge.quality import within_budget
from exportgate.judge.score_drop import Candidate, ScoreComparison
from exportgate.matrix.budget_keys import LABEL_BUDGETS
from exportgate.metrics.measure import Measure
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.asks import grading_request
from exportgate.plan.setup import Setup
from exportgate.plan.sides import ARTIFACT, REFERENCE, Side
from exportgate.scoring.labelled import LabelScore
from exportgate.tasks.graders.base import Grader, Predictions

# The default max_score_drop from the source to an artifact in fp32, fp16, bf16, int8 and int4.
_DEFAULT_DROPS = (0.01, 0.01, 0.02, 0.03, 0.1)


def own_inputs_within_budget(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    """On the user's inputs, its scores against the source and against their labels are within their budgets."""
    evidence = within_budget(setup, answers, probes)
    evidence.merge(scores_against_labels(setup, answers))
    return evidence


def scores_against_labels(setup: Setup, answers: Answers) -> Evidence:
    """Its score against the labels is within the user's budgets, and not far under the source's."""
    grader = setup.source.grader()
    probes = setup.probes.graded
    indices = range(len(probes))
    if grader is None or not grader.labelled(indices):
        _refuse_unmeasured_budgets(setup, ())
        return Evidence()
    _refuse_unmeasured_budgets(setup, ["max_score_drop", *(metric.budget for metric in grader.metrics)])

    source = Candidate("source", "the source", predictions_of(grader, answers, REFERENCE, probes, indices))
    artifact = Candidate("artifact", "the artifact", predictions_of(grader, answers, ARTIFACT, probes, indices))
    comparison = ScoreComparison.of(grader, source, artifact)
    evidence = comparison.judge(setup.budgets, _default_drop(setup, grader))
    evidence.details["labels"]["is_headline"] = grader.is_meaningful

    of_source, of_artifact = comparison.change.before, comparison.change.after
    evidence.record(labelled=of_artifact.units)
    for metric, value in of_artifact.values.items():
        evidence.record(**{metric.name: value, f"reference_{metric.name}": of_source.values[metric]})
    evidence.merge(_hold_to_budgets(setup, of_artifact, of_source))
    return evidence


def predictions_of(
    grader: Grader, answers: Answers, side: Side, probes: Sequence[Probe], indices: Iterable[int]
) -> Predictions:
    """Return one side's predictions for some of the user's inputs. `probes` has one for each of all of them."""
    indices = list(indices)
    results = answers.get_all(grading_request(grader, side, probes[index]) for index in indices)
    return grader.predict(dict(zip(indices, results, strict=True)))


def _default_drop(setup: Setup, grader: Grader) -> float | None:
    """Return the default max_score_drop, if any. A miniature's random weights have no score to lose."""
    if setup.is_miniature or not grader.has_default_drop:
        return None
    return _DEFAULT_DROPS[PRECISIONS.index(setup.original.precision.name)]


def _refuse_unmeasured_budgets(setup: Setup, measured: Sequence[str | None]) -> None:
    for key in LABEL_BUDGETS:
        if key in setup.budgets and key not in measured:
            raise GateError(
                f"{key} needs labels, and your inputs have none that it can be measured on. "
                "Add them as docs/labels.md shows, or remove that budget."
            )


def _hold_to_budgets(setup: Setup, score: LabelScore, of_source: LabelScore) -> Evidence:
    """Return the evidence of the budgets on the score itself, such as min_accuracy."""
    evidence = Evidence()
    for metric, value in score.values.items():
        if metric.budget is None or metric.budget not in setup.budgets:
            continue
        limit = setup.budgets[metric.budget]
        measure = Measure(metric, value, limit, f"your budget {metric.budget}", interval=score.intervals.get(metric))
        evidence.add(score.units, {}, [measure])
        if not measure.settled:
            evidence.doubts.append(f"Against {score.units:,} labels, {measure}. More of them would settle it.")
        elif not measure.holds:
            is_the_sources = not Measure(metric, of_source.values[metric], limit).holds
            whose = "The source misses that budget too." if is_the_sources else "The source meets that budget."
            evidence.problems.append(f"Against your labels, {measure}. {whose}")
    return evidence
