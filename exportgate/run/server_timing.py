"""Times a server as its users meet it: over the network, with a prompt that its cache has not seen."""

import math
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from exportgate.core.errors import GateError, NotApplicable
from exportgate.matrix.budget_keys import TIME_BUDGETS
from exportgate.models.base import Query
from exportgate.models.http.replies import Completion, Refusal
from exportgate.plan.asks import TIMED_LOADS
from exportgate.plan.measurements import TimedLoad
from exportgate.plan.setup import EndpointSetup
from exportgate.samples import server_texts
from exportgate.timing.stopwatch import RequestTimes
from exportgate.timing.workload import Workload

if TYPE_CHECKING:
    from exportgate.models.http.server import ServerModel

# Pieces that come quicker than this, in seconds, have been held back by a proxy and let go together.
_QUICKEST_TOKEN = 0.0002


def time_server(server: "ServerModel", setup: EndpointSetup, rounds: int) -> TimedLoad:
    """Return the times of one round's share of the requests. A server is not ours to load, so that takes no time."""
    time_request = _time_embeddings if setup.script.embeds else _time_replies
    workload = setup.workloads.budgeted
    return TimedLoad(None, [time_request(server, setup, workload) for _ in range(math.ceil(rounds / TIMED_LOADS))])


def _time_embeddings(server: "ServerModel", setup: EndpointSetup, workload: Workload) -> RequestTimes:
    texts = [_fresh_text(setup, workload.prompt_tokens) for _ in range(workload.batch)]
    started = time.perf_counter()
    reply = server.embed(texts)
    if isinstance(reply, Refusal):
        raise _cannot_be_timed(setup, f"it answers the timed request with {reply}")
    return RequestTimes(encode=time.perf_counter() - started, prompt=0, steps=())


def _time_replies(server: "ServerModel", setup: EndpointSetup, workload: Workload) -> RequestTimes:
    """Return the times of the workload's streams, which run at once: the last first token, and the mean later one."""
    queries = [_fresh_query(setup, workload.prompt_tokens) for _ in range(workload.batch)]
    with ThreadPoolExecutor(len(queries)) as threads:
        results = list(threads.map(lambda query: server.stream(query, workload.new_tokens), queries))
    replies = []
    for result in results:
        if isinstance(result, Refusal):
            raise _cannot_be_timed(setup, f"it answers the timed stream with {result}")
        if not result.arrivals:
            raise _cannot_be_timed(setup, "it streams no text for the timed prompt")
        replies.append(result)

    per_token = [_seconds_per_token(reply) for reply in replies if len(reply.arrivals) > 1]
    steps = (statistics.mean(per_token),) if per_token and min(per_token) > _QUICKEST_TOKEN else ()
    return RequestTimes(encode=0, prompt=max(reply.arrivals[0] for reply in replies), steps=steps)


def _seconds_per_token(reply: Completion) -> float:
    """Return the mean time of a reply's later tokens. One piece of a stream may hold several of them."""
    tokens = reply.tokens or len(reply.arrivals)
    return (reply.arrivals[-1] - reply.arrivals[0]) / max(1, tokens - 1)


def _fresh_query(setup: EndpointSetup, tokens: int) -> Query:
    text = _fresh_text(setup, tokens)
    if setup.offers.chat:
        return Query(chat=({"role": "user", "content": f"{text}\n\n{server_texts.CONTINUATION}"},))
    return Query(text)


def _fresh_text(setup: EndpointSetup, tokens: int) -> str:
    """Return prose of about so many tokens. It starts with a random number, so that no prompt cache has it."""
    prose = setup.script.prose
    assert prose
    characters = tokens * len(prose.text) // len(prose.ids)
    repeated = " ".join([prose.text] * (1 + tokens // len(prose.ids)))
    number = f"{random.SystemRandom().randrange(10**6)}. "
    return (number + repeated)[: max(characters, len(number))]


def _cannot_be_timed(setup: EndpointSetup, why: str) -> GateError | NotApplicable:
    if budgets := [key for key in setup.budgets if key in TIME_BUDGETS]:
        return GateError(f"{budgets[0]} cannot be measured, since {why}. Lower `workload`, or remove that budget.")
    return NotApplicable(why)
