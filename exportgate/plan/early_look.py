"""The early look: a very large language model is scored on a few judging texts first, and on more only if need be."""

from collections.abc import Mapping

from exportgate.core.precision import EXACT
from exportgate.metrics.measure import KIND_KL, P99_KL
from exportgate.models.source import SourceModel
from exportgate.plan.answers import Answers
from exportgate.plan.pairing import Pairing
from exportgate.plan.readings import ReadJudgingTexts
from exportgate.probes.judging_reader import JudgingText, early_sample

# The early look's intervals are this many times as wide, since it is one more chance to be wrong, and on few texts.
WIDENING = 2
# Above this many parameters, the usual sample takes minutes.
COSTLY_TO_SCORE = 2_000_000_000


def early_texts(
    source: SourceModel, pairing: Pairing, budgets: Mapping[str, float], answers: Answers
) -> tuple[JudgingText, ...]:
    """Return the texts of a cell's early look, or none if it gets no such look."""
    if not source.task.head.reads_on or source.facts.parameters.needed <= COSTLY_TO_SCORE:
        return ()
    # A sound artifact in fp32 needs no judging texts at all.
    if pairing.precision.twin == EXACT or has_budget_on_the_worst(budgets):
        return ()
    return tuple(early_sample(answers.get(ReadJudgingTexts())))


def has_budget_on_the_worst(budgets: Mapping[str, float]) -> bool:
    """Return whether there is a budget on the worst kind of text or the worst positions, which a few texts can miss."""
    return KIND_KL.budget in budgets or P99_KL.budget in budgets
