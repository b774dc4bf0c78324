"""Whether a server's weights answer as the source's do: on short prompts, on long ones, and under load."""

from collections.abc import Sequence

from exportgate.core.errors import Inconclusive, NotApplicable
from exportgate.judge.endpoint import embeddings
from exportgate.judge.endpoint.asking import accepted, answered, arrived_unchanged, request_for, scoring_route, was_cut
from exportgate.judge.endpoint.loss import (
    NEGLIGIBLE_KL,
    Loss,
    against_the_usual,
    looks_like,
    loss_of,
    loss_on,
    with_budgets,
)
from exportgate.judge.endpoint.reading import UNLIKELY
from exportgate.judge.endpoint.scoring import where
from exportgate.judge.endpoint.verdicts import of_comparison, of_score, own_inputs_left_out
from exportgate.judge.endpoint.wrong_settings import wrong_setting
from exportgate.judge.evidence import Evidence
from exportgate.metrics.intervals import FEWEST_INPUTS
from exportgate.metrics.measure import MEAN_KL
from exportgate.models.http.replies import Completion
from exportgate.plan.answers import Answers
from exportgate.plan.server_requests import CompleteTogether
from exportgate.plan.setup import EndpointSetup
from exportgate.probes.script import LongPrompts, Prompt

# How many requests are sent at the same time.
_AT_ONCE = 8
# It takes this many scored tokens for a pass.
_FEWEST_TOKENS = 100


def within_budget(setup: EndpointSetup, answers: Answers) -> Evidence:
    """Its loss on the built-in prompts is within the budgets."""
    if setup.script.embeds:
        return embeddings.within_budget(setup, answers)
    loss = usual_loss(setup, answers)
    evidence = _of_builtin_loss(setup, loss)
    if evidence.doubts:
        loss = loss_on(setup, answers, loss.route, [*setup.script.scored, *setup.script.further]) or loss
        return _of_builtin_loss(setup, loss)
    return evidence


def own_inputs_within_budget(setup: EndpointSetup, answers: Answers) -> Evidence:
    """Its loss on the user's own inputs is within the budgets."""
    if setup.script.embeds:
        return embeddings.own_inputs_within_budget(setup, answers)
    route = scoring_route(setup, answers)
    replies = answered(setup, answers, route, setup.script.own)
    for prompt, reply in replies.items():
        if was_cut(prompt, reply.prompt_tokens):
            counts = f"only {reply.prompt_tokens:,} of the {len(prompt.ids):,} tokens of {prompt.name}"
            return Evidence(1, [f"Truncation: it reads {counts}, and gives no error. Give it a longer context."])
    loss = loss_of(setup, answers, route, list(replies), list(replies.values()))
    if loss is None or 2 * len(loss.replies) < len(setup.script.own):
        raise Inconclusive(
            "Most of your inputs could not be compared: they are too long, or the server makes other tokens of them. "
            "Give it a longer context, or mend what test_same_tokens or test_same_template reports."
        )
    evidence = _of_loss(setup, loss, f"{len(loss.replies)} of your inputs")
    evidence.not_checked += own_inputs_left_out(setup, compared=len(loss.replies))
    return evidence


def holds_at_length(setup: EndpointSetup, answers: Answers) -> Evidence:
    """It loses about as little on long prompts as on short ones. A wrong RoPE base or window shows only there."""
    if not setup.script.at_length:
        raise NotApplicable("the source takes only short prompts")
    if setup.script.embeds:
        return embeddings.holds_at_length(setup, answers)
    usual = usual_loss(setup, answers)
    long = _longest_taken(setup, answers, usual)
    loss = loss_on(setup, answers, usual.route, long.prompts)
    if loss is None:
        raise Inconclusive("No token of its replies to the long prompts could be read as one of the source's.")

    opening = f"Weights: on prompts of {long.length:,} tokens"
    cure = "Compare its RoPE base, RoPE scaling and sliding window with the source's config"
    advice = f"{cure}, and see that it does not cut the prompt.\n{_worst_place(setup, loss)}"
    evidence = of_comparison(against_the_usual(loss, usual, "on short prompts"), len(loss.choices), opening, advice)
    if loss.kl.value > NEGLIGIBLE_KL and (mistake := wrong_setting(setup, answers, loss, long.length)):
        return Evidence(len(loss.choices), [f"{opening}, {mistake}. {cure}."])
    if sum(bool(reply.choices) for reply in loss.replies) < FEWEST_INPUTS:
        evidence.doubts.append(f"{opening}, too few of its replies could be read as the source's tokens to tell.")
    evidence.not_checked += _lengths_not_reached(setup, long)
    return evidence


def holds_under_load(setup: EndpointSetup, answers: Answers) -> Evidence:
    """It loses about as little when requests arrive at once as when each comes alone."""
    if setup.script.embeds:
        return embeddings.holds_under_load(setup, answers)
    usual = usual_loss(setup, answers)
    route = usual.route
    prompts = [reply.prompt for reply in usual.replies[:_AT_ONCE]]
    queries = tuple(prompt.query(route.is_chat) for prompt in prompts)
    results = answers.get(CompleteTogether(queries, setup.script.reply_tokens, route.top_logprobs))
    replies = [accepted(result, prompt) for result, prompt in zip(results, prompts, strict=True)]

    opening = f"Load: with {len(prompts)} requests at once"
    if changed := _arrived_changed(prompts, replies):
        return Evidence(len(prompts), [f"{opening}, it counts other tokens in {changed[0].name} than it does alone."])
    loss = loss_of(setup, answers, route, prompts, replies)
    if loss is None:
        return Evidence(len(prompts), [f"{opening}, its replies are empty or cannot be read."])
    advice = f"Its batching changes the answers, or mixes them up.\n{_worst_place(setup, loss)}"
    return of_comparison(against_the_usual(loss, usual, "one at a time"), len(loss.choices), opening, advice)


def usual_loss(setup: EndpointSetup, answers: Answers) -> Loss:
    """Return the loss on the first built-in prompts, from which every other limit follows."""
    loss = loss_on(setup, answers, scoring_route(setup, answers), setup.script.scored)
    if loss is None:
        raise Inconclusive("Its replies are empty, or cannot be read as the source's tokens. See what it answers.")
    return loss


def _of_builtin_loss(setup: EndpointSetup, loss: Loss) -> Evidence:
    evidence = _of_loss(setup, loss, f"{len(loss.replies)} built-in prompts")
    if not evidence.problems and len(loss.choices) < _FEWEST_TOKENS:
        cure = "Its replies are very short, or are not the source's tokens. Turn on its log-probabilities."
        evidence.doubts.insert(0, f"Only {len(loss.choices)} tokens could be compared, which proves little. {cure}")
    return evidence


def _of_loss(setup: EndpointSetup, loss: Loss, covers: str) -> Evidence:
    return of_score(
        setup,
        with_budgets(setup, loss),
        compared=len(loss.choices),
        covers=f"{covers} ({len(loss.choices):,} tokens)",
        evidence=loss.evidence,
        looks_like=looks_like(MEAN_KL, loss.kl.value),
        worst=_worst_place(setup, loss),
    )


def _worst_place(setup: EndpointSetup, loss: Loss) -> str:
    """Return a line that shows the token on which the two sides differ most."""
    places = [(reply, choice) for reply in loss.replies for choice in reply.choices]
    reply, choice = max(places, key=lambda place: (place[1].gap, place[1].kl or 0))
    line = f"  worst:     {where(setup, reply, choice.step)}"
    if not choice.gap:
        return line
    word = setup.vocabulary.word
    said = "a token that the source all but rules out" if choice.token == UNLIKELY else repr(word(choice.token))
    return line + reply.prompt.quoting(
        f": it says {said}, and the source {word(int(reply.source.ids[choice.step, 0]))!r}"
    )


def _longest_taken(setup: EndpointSetup, answers: Answers, usual: Loss) -> LongPrompts:
    """Return the longest of the long prompts that the server takes whole."""
    for long in setup.script.at_length:
        longest = max(long.prompts, key=lambda prompt: len(prompt.ids))
        result = answers.get(request_for(setup, usual.route, longest))
        if isinstance(result, Completion) and arrived_unchanged(longest, result.prompt_tokens):
            return long
    raise Inconclusive(
        f"It refuses or changes a prompt of {setup.script.at_length[-1].length:,} tokens, so a wrong RoPE base or "
        "window would not show. Start it with a longer context."
    )


def _lengths_not_reached(setup: EndpointSetup, reached: LongPrompts) -> list[str]:
    """Return a phrase for each window or RoPE switch that the long prompts do not pass."""
    decoder = setup.source.facts.decoder
    assert decoder
    beyond = [f"the {kind} at {size:,}" for size, kind in decoder.boundaries if size >= reached.length]
    if reached is not setup.script.at_length[0]:
        return [f"its answers past {reached.length:,} tokens, since it does not take longer prompts whole"]
    return [f"{boundary} tokens, which is past `probe_length`" for boundary in beyond]


def _arrived_changed(prompts: Sequence[Prompt], replies: Sequence[Completion]) -> list[Prompt]:
    pairs = zip(prompts, replies, strict=True)
    return [prompt for prompt, reply in pairs if not arrived_unchanged(prompt, reply.prompt_tokens)]
