"""Gets a server's replies to some prompts, and says which of those can be held against the source's."""

from collections.abc import Sequence
from typing import TypeVar

from exportgate.core.errors import GateError, Inconclusive
from exportgate.models.http.replies import Completion, Refusal, Route
from exportgate.plan.answers import Answers
from exportgate.plan.server_requests import Complete
from exportgate.plan.setup import EndpointSetup
from exportgate.probes.script import Prompt

T = TypeVar("T")

# The loss is measured on a route only if this many of the built-in prompts arrive there unchanged.
_FEWEST_UNCHANGED = 8
# A template or a tokenizer of its own makes a count differ by up to this share and so many tokens.
_SHARE_OF_ROOM = 0.03
_TOKENS_OF_ROOM = 40


def request_for(setup: EndpointSetup, route: Route, prompt: Prompt) -> Complete:
    """Return the request for a whole reply, with all the log-probabilities that the route shows."""
    return Complete(prompt.query(route.is_chat), setup.script.reply_tokens, route.top_logprobs)


def replies_to(setup: EndpointSetup, answers: Answers, route: Route, prompts: Sequence[Prompt]) -> list[Completion]:
    """Return the server's replies. It raises a GateError if the server refuses one."""
    results = answers.get_all(request_for(setup, route, prompt) for prompt in prompts)
    return [accepted(result, prompt) for result, prompt in zip(results, prompts, strict=True)]


def accepted(result: T | Refusal, prompt: Prompt) -> T:
    """Return a result, or raise a GateError if it is a refusal."""
    if isinstance(result, Refusal):
        cure = "If the prompt is too long for it, start it with a longer context."
        raise GateError(f"The server refuses {prompt.name}, of {len(prompt.ids):,} tokens: {result}. {cure}")
    return result


def arrived_unchanged(prompt: Prompt, counted: int | None) -> bool:
    """Return whether a server was fed the tokens that the source is, as far as its count of them shows."""
    if counted is not None and counted != len(prompt.ids):
        return False
    if not prompt.other_ids:
        return True
    # The source tokenizes it in two ways, and only a count can show which of them the server took.
    return counted is not None and counted != len(prompt.other_ids)


def was_cut(prompt: Prompt, counted: int | None) -> bool:
    """Return whether a server's count of a prompt is shorter than another template or tokenizer could make it."""
    return counted is not None and counted < (1 - _SHARE_OF_ROOM) * len(prompt.ids) - _TOKENS_OF_ROOM


def answered(
    setup: EndpointSetup, answers: Answers, route: Route, prompts: Sequence[Prompt]
) -> dict[Prompt, Completion]:
    """Return the server's reply to each of the prompts that it does not refuse."""
    results = answers.get_all(request_for(setup, route, prompt) for prompt in prompts)
    return {prompt: result for prompt, result in zip(prompts, results, strict=True) if isinstance(result, Completion)}


def scoring_route(setup: EndpointSetup, answers: Answers) -> Route:
    """Return the route with the strongest evidence, among those on which the source's prompts arrive unchanged."""
    prompts = setup.script.scored
    for route in setup.offers.routes:
        if route.is_chat and setup.script.is_out_of_date:
            continue
        replies = replies_to(setup, answers, route, prompts)
        counts = [reply.prompt_tokens for reply in replies]
        if sum(map(arrived_unchanged, prompts, counts)) >= _FEWEST_UNCHANGED:
            return route
    if setup.script.is_out_of_date:
        raise Inconclusive(
            "The chat template has the date in it, and the recording is of another day. Record it again."
        )
    raise Inconclusive(
        "The server makes other tokens of the prompts than the source does, so its replies cannot be compared. "
        "Mend what test_same_tokens or test_same_template reports."
    )


def usual_route(setup: EndpointSetup) -> Route:
    """Return the route that the server's users take: the chat, if there is one."""
    route = setup.offers.chat or setup.offers.raw
    assert route
    return route
