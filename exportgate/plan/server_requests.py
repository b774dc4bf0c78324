"""Requests that a running server answers. A `Refusal` is an answer too, since some prompts should be refused."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from exportgate.models.base import Query
from exportgate.models.http.replies import Completion, Embeddings, Refusal
from exportgate.plan.request import Request, T_co

if TYPE_CHECKING:
    from exportgate.models.http.server import ServerModel


@dataclass(frozen=True)
class ServerRequest(Request[T_co], ABC):
    """A request that is sent to the cell's endpoint."""

    @abstractmethod
    def ask(self, server: "ServerModel") -> T_co:
        """Return the result."""


@dataclass(frozen=True)
class Complete(ServerRequest[Completion | Refusal]):
    """A greedy reply of up to `limit` tokens, with this many of the likeliest tokens at each step."""

    query: Query
    limit: int
    top_logprobs: int = 0
    # A token that logit_bias makes it say.
    favoured: int | None = None
    # Above 0, it is sent again though it has been sent before. Each number is one more request.
    repeat: int = 0

    def ask(self, server: "ServerModel") -> Completion | Refusal:
        return server.complete(self.query, self.limit, self.top_logprobs, self.favoured)


@dataclass(frozen=True)
class CompleteTogether(ServerRequest[list[Completion | Refusal]]):
    """The replies to some queries that are all sent at the same time."""

    queries: tuple[Query, ...]
    limit: int
    top_logprobs: int

    def ask(self, server: "ServerModel") -> list[Completion | Refusal]:
        return server.complete_together(self.queries, self.limit, self.top_logprobs)


@dataclass(frozen=True)
class Stream(ServerRequest[Completion | Refusal]):
    """A greedy reply, put together from its streamed pieces."""

    query: Query
    limit: int
    repeat: int = 0

    def ask(self, server: "ServerModel") -> Completion | Refusal:
        return server.stream(self.query, self.limit)


@dataclass(frozen=True)
class Embed(ServerRequest[Embeddings | Refusal]):
    """The vectors of some texts that are sent in one request."""

    texts: tuple[str, ...]

    def ask(self, server: "ServerModel") -> Embeddings | Refusal:
        return server.embed(self.texts)


@dataclass(frozen=True)
class EmbedTogether(ServerRequest[list[Embeddings | Refusal]]):
    """The vectors of some texts that are each sent alone, all at the same time."""

    texts: tuple[str, ...]

    def ask(self, server: "ServerModel") -> list[Embeddings | Refusal]:
        return server.embed_together(self.texts)


@dataclass(frozen=True)
class ShowTokens(ServerRequest[list[int] | None]):
    """The server's ids for a text, or None if it does not show them."""

    text: str

    def ask(self, server: "ServerModel") -> list[int] | None:
        return server.tokenize(self.text)


@dataclass(frozen=True)
class ShowPrompt(ServerRequest[str | None]):
    """The text that the server's template makes of a chat, or None if it does not show that."""

    query: Query

    def ask(self, server: "ServerModel") -> str | None:
        return server.render(self.query)
