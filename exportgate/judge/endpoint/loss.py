"""What a server loses against its source over many replies, and the limits on that. See docs/method/statistics.md."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from exportgate.core.errors import Inconclusive
from exportgate.core.precision import PRECISIONS
from exportgate.judge.endpoint.asking import arrived_unchanged, replies_to
from exportgate.judge.endpoint.scoring import ScoredReply, score_replies
from exportgate.metrics.intervals import FEWEST_INPUTS
from exportgate.metrics.measure import MEAN_KL, TOP1, Measure, Metric
from exportgate.metrics.served_loss import Choice, Estimate, kl_from_choices, kl_over_shown, mean_over_inputs
from exportgate.models.http.replies import Completion, Route
from exportgate.plan.answers import Answers
from exportgate.plan.setup import EndpointSetup
from exportgate.probes.script import Prompt
from exportgate.scoring.budget_measures import budget_measures

# Servers keep their cache in fp16 whatever their weights are, so no default budget on KL is tighter than this.
FP32_KL = 1e-4
# Nor is any looser than this share of the KL between the source's answers to unrelated prompts.
_SHARE_OF_CHANCE = 0.1
_TOKENS_FOR_CHANCE = 20

# On other prompts, or under load, a server may lose this many times what it usually does, or a negligible amount.
_TIMES_THE_USUAL = 3
NEGLIGIBLE_KL = 1e-3

# What an error looks like when it is over the budget of every precision.
NO_PRECISION = "more than rounding"


@dataclass(frozen=True)
class Loss:
    """A server's loss on some prompts. It has at least one choice."""

    route: Route
    # Only those whose prompts arrived unchanged, and that could be read.
    replies: Sequence[ScoredReply]

    @property
    def choices(self) -> list[Choice]:
        """Every token that was scored."""
        return [choice for reply in self.replies for choice in reply.choices]

    @cached_property
    def kl(self) -> Estimate:
        """Its mean KL divergence: from its log-probabilities if it shows any, and otherwise from its choices."""
        by_reply = [[choice.kl for choice in reply.choices if choice.kl is not None] for reply in self.replies]
        if any(by_reply):
            return mean_over_inputs([losses for losses in by_reply if losses])
        return kl_from_choices(self.choices)

    @cached_property
    def top1(self) -> Estimate:
        """How often its likeliest token is the source's."""
        agreements = [[float(not choice.gap) for choice in reply.choices] for reply in self.replies if reply.choices]
        estimate = mean_over_inputs(agreements)
        return replace(estimate, high=min(1.0, estimate.high))

    @property
    def evidence(self) -> str:
        """What the server showed, in words."""
        if self.route.top_logprobs:
            return f"the log-probabilities of its {self.route.top_logprobs} likeliest tokens, on {self.route}"
        return f"its greedy text on {self.route}, since it shows no log-probabilities"


def loss_on(setup: EndpointSetup, answers: Answers, route: Route, prompts: Sequence[Prompt]) -> Loss | None:
    """Return the loss on some prompts, each sent by itself. It is None if no token could be scored."""

    def compute() -> Loss | None:
        return loss_of(setup, answers, route, prompts, replies_to(setup, answers, route, prompts))

    return answers.derived(("loss", route, tuple(prompts)), compute)


def loss_of(
    setup: EndpointSetup, answers: Answers, route: Route, prompts: Sequence[Prompt], replies: Sequence[Completion]
) -> Loss | None:
    """Return the loss in some replies. It is None if no token could be scored."""
    pairs = zip(prompts, replies, strict=True)
    kept = [(prompt, reply) for prompt, reply in pairs if arrived_unchanged(prompt, reply.prompt_tokens)]
    scored = score_replies(setup, answers, [prompt for prompt, _ in kept], [reply for _, reply in kept])
    loss = Loss(route, scored)
    return loss if loss.choices else None


def with_budgets(setup: EndpointSetup, loss: Loss) -> list[Measure]:
    """Return a loss with its budgets. With no precision stated, those are the loosest: int4's."""
    estimates = {MEAN_KL: loss.kl, TOP1: loss.top1}
    values = {metric: estimate.value for metric, estimate in estimates.items()}
    measures = []
    for measure in budget_measures(list(values), values, len(loss.choices), setup.budgets, setup.precision or "int4"):
        estimate = estimates[measure.metric]
        if len(loss.replies) >= FEWEST_INPUTS:
            measure = replace(measure, interval=(estimate.low, estimate.high))
        is_default_kl = measure.metric == MEAN_KL and MEAN_KL.budget not in setup.budgets
        measures.append(_for_a_server(measure, loss) if is_default_kl else measure)
    return measures


def against_the_usual(loss: Loss, usual: Loss, what_is_usual: str) -> Measure:
    """Return a loss with the limit that the same server's `usual` loss sets."""
    require_rounding_only(MEAN_KL, usual.kl.low)
    limit = max(NEGLIGIBLE_KL, _TIMES_THE_USUAL * usual.kl.high)
    basis = f"{what_is_usual} it is {usual.kl.value:.2g}"
    return Measure(MEAN_KL, loss.kl.value, limit, basis, interval=(loss.kl.low, loss.kl.high))


def require_rounding_only(metric: Metric, usual: float) -> None:
    """Raise Inconclusive if a server's usual loss is so large that a limit made from it would pass anything."""
    if metric.loss(usual) > _TIMES_THE_USUAL * metric.loss(metric.defaults[-1]):
        raise Inconclusive("It is far from the source on any prompt. Mend what test_same_model reports.")


def looks_like(metric: Metric, value: float) -> str:
    """Return the precisions whose default budgets a value is just within."""
    budgets = dict(zip(PRECISIONS, metric.defaults, strict=True))
    # The budget of fp16 leaves room for much more than fp16's rounding.
    for precisions, allowed in (
        ("fp32 or fp16", metric.loss(budgets["fp16"]) / 10),
        ("bf16 or int8", metric.loss(budgets["int8"])),
        ("int4", metric.loss(budgets["int4"])),
    ):
        if metric.loss(value) <= allowed:
            return precisions
    return NO_PRECISION


def _for_a_server(default: Measure, loss: Loss) -> Measure:
    """Return the default budget on KL, kept between what any server loses and what other weights would."""
    short_of_chance = _SHARE_OF_CHANCE * _chance_kl(loss)
    if FP32_KL < short_of_chance < default.limit:
        return replace(default, limit=short_of_chance, basis="a tenth of the KL between unrelated answers")
    return replace(default, limit=max(default.limit, FP32_KL))


def _chance_kl(loss: Loss) -> float:
    """Return the KL between the source's distributions at unrelated places. It is small for random weights."""
    divergences = []
    for one, other in itertools.pairwise(loss.replies):
        first, second = one.source.logprobs(0), other.source.logprobs(len(other.source.tokens) - 1)
        tokens = {*list(first)[:_TOKENS_FOR_CHANCE], *list(second)[:_TOKENS_FOR_CHANCE]}
        divergences.append(kl_over_shown(first, second, tokens))
    return statistics.mean(divergences) if divergences else float("inf")
