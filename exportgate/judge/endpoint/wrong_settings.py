"""Whether a server's replies are nearer to the source with a wrong setting than to the source as it is.

Rounding takes a model away from both alike, so this shows a wrong RoPE base or a lost window under any precision.
"""

import statistics
from collections.abc import Sequence

from exportgate.judge.endpoint.loss import Loss
from exportgate.judge.endpoint.scoring import ScoredReply, score_with_mistake
from exportgate.metrics.intervals import FEWEST_INPUTS
from exportgate.metrics.served_loss import Choice, mean_over_inputs
from exportgate.models.pytorch.mistakes import possible_mistakes
from exportgate.plan.answers import Answers
from exportgate.plan.setup import EndpointSetup

# A mistake is ruled out without further passes of the source if one reply is this many times further from it.
_FAR_FURTHER = 4
_FEWEST_TOKENS_TO_RULE_OUT = 8

# For each token of a reply: its cost against the source, and against the source that makes a mistake.
Costs = list[tuple[float, float]]


def wrong_setting(setup: EndpointSetup, answers: Answers, loss: Loss, length: int) -> str | None:
    """Return a clause that names the mistake which explains the replies to long prompts, if one does."""
    for mistake in possible_mistakes(setup.source.checkpoint.folder, setup.source.facts, length):
        if _is_ruled_out(setup, answers, max(loss.replies, key=lambda reply: len(reply.choices)), mistake):
            continue
        by_reply = [costs for costs in _costs(setup, answers, loss.replies, mistake) if costs]
        gain = mean_over_inputs([[right - mistaken for right, mistaken in costs] for costs in by_reply] or [[0]])
        if len(by_reply) >= FEWEST_INPUTS and gain.value > 0 and gain.low > 0:
            right, mistaken = _means([pair for costs in by_reply for pair in costs])
            unit = "mean KL" if loss.route.top_logprobs else "mean gap to the best logit"
            distances = f"its {unit} is {mistaken:.2g} against that, and {right:.2g} against the source"
            return f"it answers as the source would with {mistake}: {distances}"
    return None


def _is_ruled_out(setup: EndpointSetup, answers: Answers, reply: ScoredReply, mistake: str) -> bool:
    (costs,) = _costs(setup, answers, [reply], mistake)
    if len(costs) < _FEWEST_TOKENS_TO_RULE_OUT:
        return False
    right, mistaken = _means(costs)
    return mistaken > _FAR_FURTHER * right


def _costs(setup: EndpointSetup, answers: Answers, replies: Sequence[ScoredReply], mistake: str) -> list[Costs]:
    """Return the two costs at each step that both sources have scored."""
    found = []
    for right, mistaken in zip(replies, score_with_mistake(setup, answers, replies, mistake), strict=True):
        by_step = {choice.step: choice for choice in mistaken.choices}
        found.append([(_cost(each), _cost(by_step[each.step])) for each in right.choices if each.step in by_step])
    return found


def _cost(choice: Choice) -> float:
    return choice.gap if choice.kl is None else choice.kl


def _means(costs: Costs) -> tuple[float, float]:
    return statistics.mean(right for right, _ in costs), statistics.mean(mistaken for _, mistaken in costs)
