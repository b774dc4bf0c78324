"""How the source rates each token of a server's reply, and the place where that reply ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from exportgate.judge.endpoint.reading import identify, shown_tokens, tokens_in_text
from exportgate.metrics.served_loss import Choice, kl_over_shown
from exportgate.metrics.top_tokens import TopTokens
from exportgate.models.http.replies import Completion, ShownStep
from exportgate.pipelines.facts import Tokens
from exportgate.plan.answers import Answers
from exportgate.plan.probe_requests import ReplyLogits
from exportgate.plan.setup import EndpointSetup
from exportgate.plan.sides import REFERENCE
from exportgate.probes.script import Prompt

_QUOTED_CHARACTERS = 40


@dataclass(frozen=True)
class Ending:
    """A place where the server, the source or both end the reply."""

    who: Literal["both", "server", "source"]
    step: int
    # How far the source's logit for what the server did is under that of its own choice.
    gap: float


@dataclass(frozen=True)
class ScoredReply:
    """A server's reply, for as long as the source has been fed the same tokens."""

    prompt: Prompt
    completion: Completion
    tokens: Tokens
    source: TopTokens
    # One for each step that shows what the server found likeliest. An ending alone does not: it may be a stop rule's.
    choices: tuple[Choice, ...]
    ending: Ending | None


def score_replies(
    setup: EndpointSetup, answers: Answers, prompts: Sequence[Prompt], replies: Sequence[Completion]
) -> list[ScoredReply]:
    """Return each reply as the source rates it."""
    requests = [_source_request(setup, prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]
    sources = answers.get_all(requests)
    scored = []
    for prompt, reply, source in zip(prompts, replies, sources, strict=True):
        tokens = shown_tokens(setup, reply) if reply.steps else tokens_in_text(setup, reply, source)
        scored.append(_score(setup, prompt, reply, tokens, source))
    return scored


def score_with_mistake(
    setup: EndpointSetup, answers: Answers, replies: Sequence[ScoredReply], mistake: str
) -> list[ScoredReply]:
    """Return the same replies as the source rates them when it makes a mistake."""
    probes = [reply.prompt.followed_by(tuple(reply.source.tokens.tolist()), mistake) for reply in replies]
    sources = answers.get_all(ReplyLogits(REFERENCE, probe) for probe in probes)
    pairs = zip(replies, sources, strict=True)
    return [_score(setup, reply.prompt, reply.completion, reply.tokens, source) for reply, source in pairs]


def _source_request(setup: EndpointSetup, prompt: Prompt, reply: Completion) -> ReplyLogits:
    """Return the request that feeds the source the server's tokens. Where it cannot be, it makes its own reply."""
    tokens = shown_tokens(setup, reply)
    if tokens and not setup.source.is_recorded:
        return ReplyLogits(REFERENCE, prompt.followed_by(tokens))
    return ReplyLogits(REFERENCE, prompt.generating(setup.script.reply_tokens))


def _score(setup: EndpointSetup, prompt: Prompt, reply: Completion, tokens: Tokens, source: TopTokens) -> ScoredReply:
    choices = []
    ending = None
    for step, (token, fed_to_source) in enumerate(zip(tokens, source.tokens, strict=False)):
        logprobs = source.logprobs(step)
        ending = _ending(setup, logprobs, tokens, step)
        ends_apart = ending is not None and ending.who != "both"
        if step < len(reply.steps):
            # The log-probabilities show what its weights say, whatever it then did.
            likeliest, kl = _likeliest_and_kl(setup, logprobs, reply.steps[step], token)
            choices.append(_choice(step, logprobs, likeliest, kl))
            if ends_apart and likeliest != token:
                # A penalty has made it end, or go on. That is no stop rule.
                ending = None
        elif ending and not ends_apart:
            choices.append(_choice(step, logprobs, token=next(iter(logprobs))))
        elif not ending and _text_shows(setup, logprobs, token, (*prompt.ids, *tokens[:step])):
            choices.append(_choice(step, logprobs, token))
        # Past a token that the source was not fed, as when it made its own reply, the two have other contexts.
        if ends_apart or token != fed_to_source:
            break
    return ScoredReply(prompt, reply, tokens, source, tuple(choices), ending)


def _ending(setup: EndpointSetup, logprobs: dict[int, float], tokens: Tokens, step: int) -> Ending | None:
    """Return who ends the reply at a step, or None if neither side does."""
    token, best = tokens[step], next(iter(logprobs))
    if token in setup.stop_ids and step < len(tokens) - 1:
        # It has said an end token and gone on, which no rounding explains.
        return Ending("source", step, math.inf)
    if token in setup.stop_ids:
        gap = min(_gap(logprobs, stop_id) for stop_id in setup.stop_ids)
        return Ending("server" if gap else "both", step, gap)
    return Ending("source", step, _gap(logprobs, token)) if best in setup.stop_ids else None


def _likeliest_and_kl(
    setup: EndpointSetup, logprobs: dict[int, float], step: ShownStep, chosen: int
) -> tuple[int, float | None]:
    """Return the server's likeliest token at a step, and the KL divergence over all those that it shows."""
    vocabulary = setup.vocabulary
    identified = [(identify(vocabulary, shown), shown.logprob) for shown in step.top]
    of_server = {token: logprob for token, logprob in reversed(identified) if token is not None}
    if not of_server:
        return chosen, None
    # A token that the source expects counts though it is not shown, unless the server has no way to name it.
    has_ids = step.chosen.id is not None
    expected = [token for token in list(logprobs)[: len(step.top)] if has_ids or vocabulary.is_legible(token)]
    kl = kl_over_shown(logprobs, of_server, {*of_server, *expected})
    of_server.setdefault(chosen, step.chosen.logprob)
    return max(of_server, key=lambda token: (of_server[token], token == chosen)), kl


def _text_shows(setup: EndpointSetup, logprobs: dict[int, float], token: int, context: Tokens) -> bool:
    """Return whether a token that was read from a reply's text shows what the server found likeliest."""
    best = next(iter(logprobs))
    if token == best:
        # Any text agrees with a token that adds nothing to it.
        return bool(setup.vocabulary.visible(token))
    may_be_penalised = best in context and setup.script.repetition_penalty != 1
    return not may_be_penalised


def _choice(step: int, logprobs: dict[int, float], token: int, kl: float | None = None) -> Choice:
    values = np.array(list(logprobs.values()))
    uncertainty = 1 - float(np.exp(2 * values).sum())
    return Choice(step, token, _gap(logprobs, token), values[0] - values, uncertainty, kl)


def _gap(logprobs: dict[int, float], token: int) -> float:
    """Return how far a token is under the best. One that is not listed is at least as far as the last that is."""
    values = list(logprobs.values())
    return values[0] - logprobs.get(token, values[-1])


def where(setup: EndpointSetup, reply: ScoredReply, step: int) -> str:
    """Return a place in a reply, for a message."""
    if not step:
        return f"at the start of its reply to {reply.prompt.name}"
    before = b"".join(map(setup.vocabulary.spell, reply.tokens[:step])).decode(errors="replace")
    quotation = f", after {before[-_QUOTED_CHARACTERS:]!r}"
    return f"at token {step + 1} of its reply to {reply.prompt.name}{reply.prompt.quoting(quotation)}"
