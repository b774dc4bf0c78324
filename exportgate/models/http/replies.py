"""What a server says, as values. Planning and judging import this, so it needs no HTTP library."""

from dataclasses import dataclass

from exportgate.core.arrays import Array
from exportgate.core.private import private


@dataclass(frozen=True)
class Refusal:
    """A request that the server has answered with an error."""

    status: int
    # The server's own words, marked as private, since they may quote the request.
    message: str

    def __str__(self) -> str:
        return f"HTTP {self.status}{self.message}"


@dataclass(frozen=True)
class ShownToken:
    """A token with the log-probability that the server gives it. Few servers show its id."""

    spelling: bytes
    logprob: float
    id: int | None = None


@dataclass(frozen=True)
class ShownStep:
    """One generated token, and the likeliest tokens at its place."""

    chosen: ShownToken
    top: tuple[ShownToken, ...]


@dataclass(frozen=True)
class Completion:
    """A server's greedy reply. A count is None if the server gives none."""

    text: str
    # Whether it ended by itself, and not at the limit on its length.
    ended: bool
    prompt_tokens: int | None = None
    tokens: int | None = None
    # Empty unless the server shows log-probabilities.
    steps: tuple[ShownStep, ...] = ()
    # For a streamed reply: the seconds from the request to each piece of its text.
    arrivals: tuple[float, ...] = ()


@dataclass(frozen=True)
class Embeddings:
    """A server's vectors [text, column], and its count of all the texts' tokens, if it gives one."""

    vectors: Array
    prompt_tokens: int | None = None


@dataclass(frozen=True)
class Route:
    """One way to ask a server for a reply: /chat/completions, or /completions."""

    is_chat: bool
    # How many of the likeliest tokens it shows at each step. With 0, there is only the text.
    top_logprobs: int

    def __str__(self) -> str:
        return "/chat/completions" if self.is_chat else "/completions"


@dataclass(frozen=True)
class Offers:
    """What a server can be asked. A route that it lacks, or that the source has no use for, is None."""

    chat: Route | None = None
    raw: Route | None = None
    # What it answered to a chat, if it has no route for one.
    chat_refusal: Refusal | None = None

    @property
    def routes(self) -> list[Route]:
        """Those that it has, with the strongest evidence first. Of two alike, that is the chat, which users send."""
        routes = [route for route in (self.chat, self.raw) if route]
        return sorted(routes, key=lambda route: not route.top_logprobs)


def address(url: str) -> str:
    """Return a URL for a message. A published file has "the server" in its place."""
    return private(url, instead="the server")
