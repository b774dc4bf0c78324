"""The calls of a server with the OpenAI API."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
import numpy as np

from exportgate.core.errors import ServerLost
from exportgate.models.base import Model, Query
from exportgate.models.http import wire
from exportgate.models.http.replies import Completion, Embeddings, Refusal, address
from exportgate.models.http.transport import Body, Transport

T = TypeVar("T")
# The API's largest logit_bias, which leaves a model no other token to choose.
_FORCING_BIAS = 100


class ServerModel(Model):
    """One model of a running server. Each call is one request, and leaves all but the temperature to the server."""

    def __init__(self, transport: Transport, served_name: str) -> None:
        self.transport = transport
        self.served_name = served_name

    def complete(
        self, query: Query, limit: int, top_logprobs: int = 0, favoured: int | None = None
    ) -> Completion | Refusal:
        """Return its greedy reply of up to `limit` tokens. A `favoured` token gets the largest logit_bias."""
        url, body = self._request(query, limit)
        if top_logprobs and query.chat:
            body |= {"logprobs": True, "top_logprobs": top_logprobs}
        elif top_logprobs:
            body["logprobs"] = top_logprobs
        if favoured is not None:
            body["logit_bias"] = {str(favoured): _FORCING_BIAS}
        reply = self.transport.ask(url, body, wire.Whole)
        if isinstance(reply, Refusal):
            return reply
        try:
            return wire.completion_of([reply], limit)
        except ValueError as error:
            raise ServerLost(f"{address(url)} gave log-probabilities of the wrong shape ({error}).") from None

    def complete_together(self, queries: Sequence[Query], limit: int, top_logprobs: int) -> list[Completion | Refusal]:
        """Return its replies to some queries, which are all sent at the same time."""
        with ThreadPoolExecutor(len(queries)) as threads:
            return list(threads.map(lambda query: self.complete(query, limit, top_logprobs), queries))

    def stream(self, query: Query, limit: int) -> Completion | Refusal:
        """Return its greedy reply as it streams it, with the time at which each piece arrived."""
        url, body = self._request(query, limit)
        events = self.transport.stream(
            url, body | {"stream": True, "stream_options": {"include_usage": True}}, wire.Chunk
        )
        if isinstance(events, Refusal):
            # Not every server knows stream_options.
            events = self.transport.stream(url, body | {"stream": True}, wire.Chunk)
        if isinstance(events, Refusal):
            return events
        arrivals = tuple(seconds for seconds, chunk in events if chunk.said)
        return wire.completion_of((chunk for _, chunk in events), limit, arrivals)

    def embed(self, texts: Sequence[str]) -> Embeddings | Refusal:
        """Return its vectors for some texts, which are sent in one request."""
        url = f"{self.transport.url}/embeddings"
        body = {"model": self.served_name, "input": list(texts), "encoding_format": "float"}
        reply = self.transport.ask(url, body, wire.Vectors)
        if isinstance(reply, Refusal):
            return reply
        vectors = [each.embedding for each in sorted(reply.data, key=lambda each: each.index)]
        widths = {len(vector) for vector in vectors}
        if len(vectors) != len(texts) or len(widths) != 1:
            found = f"{len(vectors)} vectors of widths {sorted(widths)} for {len(texts)} texts"
            raise ServerLost(
                f"{address(url)} gave a reply of the wrong shape: {found}. Check that it serves an embedder."
            )
        return Embeddings(np.array(vectors), (reply.usage and reply.usage.prompt_tokens) or None)

    def embed_together(self, texts: Sequence[str]) -> list[Embeddings | Refusal]:
        """Return its vectors for some texts, which are each sent in a request of their own, all at the same time."""
        with ThreadPoolExecutor(len(texts)) as threads:
            return list(threads.map(lambda text: self.embed([text]), texts))

    def tokenize(self, text: str) -> list[int] | None:
        """Return its ids for a text, with the special tokens that it adds, or None if it does not show them."""
        # llama-server reads `content` and `add_special`, and vLLM reads `prompt`.
        body = {"model": self.served_name, "content": text, "add_special": True, "prompt": text}
        reply = self._beside_the_api("tokenize", body, wire.Tokenized)
        return reply.tokens if reply else None

    def render(self, query: Query) -> str | None:
        """Return the text that its template makes of a chat, or None if it does not show that."""
        _, body = self._request(query, 1)
        reply = self._beside_the_api("apply-template", body, wire.Rendered)
        return reply.prompt if reply else None

    def _request(self, query: Query, limit: int) -> tuple[str, dict[str, object]]:
        """Return the address and the body of a request for a greedy reply."""
        body: dict[str, object] = {"model": self.served_name, "max_tokens": limit, "temperature": 0}
        if not query.chat:
            return f"{self.transport.url}/completions", body | {"prompt": query.text}
        if query.tools:
            body["tools"] = list(query.tools)
        return f"{self.transport.url}/chat/completions", body | {"messages": list(query.chat)}

    def _beside_the_api(self, page: str, body: Body, shape: type[T]) -> T | None:
        """Return the reply of a page that some servers have beside /v1. On another server, it may be anything."""
        try:
            content = self.transport.fetch(f"{self.transport.url.removesuffix('/v1')}/{page}", body)
            return None if isinstance(content, Refusal) else msgspec.json.decode(content, type=shape)
        except (msgspec.DecodeError, ServerLost):
            # A gateway may deny or redirect all that is outside the API. If the server has gone, the next call says so.
            return None
