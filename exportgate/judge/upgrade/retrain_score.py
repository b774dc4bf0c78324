"""Whether the model itself, in PyTorch, scores as well against the user's labels as the baseline's did."""

from exportgate.core.errors import NotApplicable
from exportgate.judge.evidence import Evidence
from exportgate.judge.score_drop import Candidate, ScoreComparison
from exportgate.judge.upgrade import snapshot
from exportgate.judge.upgrade.common_inputs import SAVE_AGAIN, CommonPredictions, common_predictions
from exportgate.judge.upgrade.drift import ACCEPT, refuse_another_miniature
from exportgate.plan.answers import Answers
from exportgate.plan.provenance import is_same_source
from exportgate.plan.setup import ArtifactSetup
from exportgate.tasks.graders.classes import ClassGrader

# Trainings that differ only in their seed lie up to this far apart in benchmarks/retrains.py.
DEFAULT_MAX_SCORE_DROP = 0.02
_CLASSES_NAMED = 5


def no_score_drop(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """On the labelled inputs that the baseline has too, neither the score nor any class's recall has really fallen."""
    refuse_another_miniature(setup)
    common = common_predictions(setup, answers)
    if common is None or not common.all_labelled:
        raise NotApplicable("your inputs have no labels")
    if not common.grader.is_meaningful and "max_score_drop" not in setup.budgets:
        raise NotApplicable("your inputs have no labels, and too little text for its perplexity to count")
    evidence = _what_is_unknown(setup, common)
    if not common.labelled:
        return evidence

    before = Candidate("baseline", "the baseline", common.before)
    now = Candidate("source", "the new model", common.now)
    comparison = ScoreComparison.of(common.grader, before, now)
    evidence.merge(comparison.judge(setup.budgets, DEFAULT_MAX_SCORE_DROP))
    for metric, value in comparison.change.before.values.items():
        evidence.record(**{f"baseline_{metric.name}": value})
    evidence.doubts += _classes_that_lost_their_inputs(setup, comparison)
    evidence.not_checked += _classes_without_labels(setup, comparison)
    if evidence.problems:
        evidence.problems.insert(0, "The model itself has become worse.")
        evidence.problems.append(ACCEPT)
    return evidence


def _what_is_unknown(setup: ArtifactSetup, common: CommonPredictions) -> Evidence:
    """Return what the labelled inputs that the baseline lacks leave in doubt."""
    if is_same_source(setup.baseline["provenance"], setup.provenance):
        # What the baseline cannot answer has not fallen, since the source's digest has not changed.
        return Evidence(compared=1)
    in_common, today = len(common.labelled), len(common.all_labelled)
    units = common.grader.unit_name
    if not common.have_enough_labels:
        lack = f"only {in_common:,} of your {today:,} {units} are among the baseline's {common.stored_count:,}"
        return Evidence(doubts=[f"The source has changed, and {lack}. {SAVE_AGAIN}"])
    if in_common < today:
        return Evidence(not_checked=[f"the score on {today - in_common:,} of your {units}, which the baseline lacks"])
    return Evidence()


def _classes_that_lost_their_inputs(setup: ArtifactSetup, comparison: ScoreComparison) -> list[str]:
    """Return a doubt for each class of which most inputs have gone, along with the model that got them right."""
    if is_same_source(setup.baseline["provenance"], setup.provenance):
        return []
    compared = {each.name: each.labelled for each in comparison.change.after.recalls}
    doubts = []
    for name, count in snapshot.labelled_by_class(setup).items():
        if 2 * compared.get(name, 0) < count:
            lack = f"only {compared.get(name, 0):,} of the baseline's {count:,} labels of the class {name!r} remain"
            doubts.append(f"The source has changed, and {lack}. {SAVE_AGAIN}")
    return doubts


def _classes_without_labels(setup: ArtifactSetup, comparison: ScoreComparison) -> list[str]:
    """Return a line for a classifier's classes that no compared input has, and that could therefore collapse unseen."""
    if not isinstance(comparison.grader, ClassGrader):
        return []
    seen = {each.name for each in comparison.change.after.recalls}
    unseen = [name for name in setup.source.facts.labels if name not in seen]
    if not unseen:
        return []
    more = f" and {len(unseen) - _CLASSES_NAMED:,} more" if len(unseen) > _CLASSES_NAMED else ""
    return [f"the recall of {', '.join(unseen[:_CLASSES_NAMED])}{more}, which no compared input is labelled with"]
