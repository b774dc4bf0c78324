"""Finds out which model a server is to be asked for, and what it shows of that model's answers."""

import re

from exportgate.core.errors import ServerLost
from exportgate.models.base import Query
from exportgate.models.http import wire
from exportgate.models.http.replies import Completion, Offers, Refusal, Route, address
from exportgate.models.http.server import ServerModel
from exportgate.models.http.transport import Transport

# The API's own limits on the likeliest tokens: that of a chat, and that of a completion.
_TOP_LOGPROBS = (20, 5)
# With fewer of them, they say no more than the text does.
_FEWEST_TOP_LOGPROBS = 3
_TRIAL_TOKENS = 8
_MOST_NAMES_LISTED = 8
# At temperature 0, a server that shows its probabilities after sampling gives all but the first less than this.
_IMPOSSIBLE = -1000


def find_served_name(transport: Transport, source_name: str) -> str:
    """Return the name of the one model that a server lists, or of the one that is named as the source is."""
    url = f"{transport.url}/models"
    cure = "Name the model with `served_name` or --served-name."
    reply = transport.ask(url, None, wire.Models)
    if isinstance(reply, Refusal):
        raise ServerLost(f"{address(url)} answers {reply}. {_url_advice(transport)} {cure}")
    names = [model.id for model in reply.data or ()]
    if len(names) == 1:
        return names[0]
    if source_name in names:
        return source_name
    listed = ", ".join(names[:_MOST_NAMES_LISTED]) + (", ..." if len(names) > _MOST_NAMES_LISTED else "")
    raise ServerLost(f"{address(url)} lists {len(names)} models ({transport.without_key(listed) or 'none'}). {cure}")


def find_offers(server: ServerModel, chat: Query | None, raw: Query) -> Offers:
    """Return the routes on which a server generates. `chat` is None if the source has no chat template."""
    by_chat = _try_route(server, chat) if chat else None
    by_text = _try_route(server, raw)
    offers = Offers(
        chat=by_chat if isinstance(by_chat, Route) else None,
        raw=by_text if isinstance(by_text, Route) else None,
        chat_refusal=by_chat if isinstance(by_chat, Refusal) else None,
    )
    if offers.routes:
        return offers
    page, refusal = ("chat/completions", by_chat) if chat else ("completions", by_text)
    raise ServerLost(f"{address(f'{server.transport.url}/{page}')} answers {refusal}. {_advice(server)}")


def require_embeddings(server: ServerModel, text: str) -> None:
    """Raise ServerLost unless a server embeds a text."""
    reply = server.embed([text])
    if isinstance(reply, Refusal):
        raise ServerLost(f"{address(f'{server.transport.url}/embeddings')} answers {reply}. {_advice(server)}")


def _try_route(server: ServerModel, query: Query) -> Route | Refusal:
    """Return the route that a query takes, with as many log-probabilities as the server shows there."""
    for count in _TOP_LOGPROBS:
        reply = server.complete(query, _TRIAL_TOKENS, count)
        if isinstance(reply, Completion):
            return Route(bool(query.chat), min(count, _usable_logprobs(reply)))
    reply = server.complete(query, _TRIAL_TOKENS)
    return reply if isinstance(reply, Refusal) else Route(bool(query.chat), top_logprobs=0)


def _usable_logprobs(reply: Completion) -> int:
    """Return how many of the likeliest tokens a reply shows, or 0 if they cannot be held against the source's."""
    shown = max((sum(token.logprob > _IMPOSSIBLE for token in step.top) for step in reply.steps), default=0)
    if shown < _FEWEST_TOP_LOGPROBS:
        return 0
    if all(step.chosen.id is not None for step in reply.steps):
        return shown
    # Without ids, tokens are known by their spelling, from which some servers drop the spaces.
    spelt = b"".join(step.chosen.spelling for step in reply.steps)
    return shown if _ascii(reply.text.encode()).strip() in _ascii(spelt) else 0


def _ascii(text: bytes) -> bytes:
    return re.sub(rb"[^ -~]", b"", text)


def _advice(server: ServerModel) -> str:
    name = server.transport.without_key(server.served_name)
    return f"{_url_advice(server.transport)} Check that it serves a model named {name!r}, of the source's kind."


def _url_advice(transport: Transport) -> str:
    if transport.url.endswith("/v1"):
        return "Check the URL."
    return "Most servers have their API under /v1, so add that to the URL."
