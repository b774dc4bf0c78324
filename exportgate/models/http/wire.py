"""The JSON of the OpenAI API, as far as we read it, and how it becomes the values of replies.py."""

from collections.abc import Iterable

import msgspec

from exportgate.models.http.replies import Completion, ShownStep, ShownToken

# The values of finish_reason that are neither the model's doing nor the limit's.
_BROKEN_OFF = ("error", "abort", "content_filter")


class _Token(msgspec.Struct):
    token: str = ""
    # llama-server writes null for minus infinity.
    logprob: float | None = None
    utf8: list[int] | None = msgspec.field(default=None, name="bytes")
    id: int | None = None
    top_logprobs: list["_Token"] | None = None

    def shown(self) -> ShownToken:
        spelling = bytes(self.utf8) if self.utf8 else self.token.encode()
        return ShownToken(spelling, _finite(self.logprob), self.id)


class _Logprobs(msgspec.Struct):
    """A chat has `content`. So has a completion of llama-server, and that of other servers has the three lists."""

    content: list[_Token] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def steps(self) -> tuple[ShownStep, ...]:
        steps = []
        for entry in self.content or ():
            steps.append(ShownStep(entry.shown(), tuple(each.shown() for each in entry.top_logprobs or ())))
        lists = zip(self.tokens or (), self.token_logprobs or (), self.top_logprobs or (), strict=False)
        for token, logprob, top in lists:
            others = tuple(ShownToken(text.encode(), _finite(value)) for text, value in (top or {}).items())
            steps.append(ShownStep(ShownToken(token.encode(), _finite(logprob)), others))
        return tuple(steps)


class _Message(msgspec.Struct):
    content: str | None = None
    # Servers move a reasoning model's thoughts to one of these.
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    """It has `text` for a completion, `message` for a chat, and `delta` for a piece of a streamed chat."""

    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None

    @property
    def said(self) -> str:
        message = self.message or self.delta
        if message is None:
            return self.text or ""
        return (message.reasoning_content or message.reasoning or "") + (message.content or "")


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Chunk(msgspec.Struct):
    """One event of a stream."""

    choices: list[_Choice] = []
    usage: _Usage | None = None
    # A server that fails in the middle of a stream has already sent its status.
    error: object = None

    def __post_init__(self) -> None:
        reasons = {choice.finish_reason for choice in self.choices}
        if self.error or not reasons.isdisjoint(_BROKEN_OFF):
            raise ValueError("it says that it broke off")

    @property
    def said(self) -> str:
        """The text that it adds to the reply."""
        return self.choices[0].said if self.choices else ""


class Whole(Chunk):
    """A reply that is not streamed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.choices or (self.choices[0].text is None and self.choices[0].message is None):
            raise ValueError("`choices` holds neither a `message` nor a `text`")


class _Vector(msgspec.Struct):
    embedding: list[float]
    index: int = 0


class Vectors(msgspec.Struct):
    """The reply of /embeddings."""

    data: list[_Vector]
    usage: _Usage | None = None


class _Named(msgspec.Struct):
    id: str


class Models(msgspec.Struct):
    """The reply of /models."""

    data: list[_Named] | None


class Tokenized(msgspec.Struct):
    """The reply of /tokenize, which llama-server and vLLM have."""

    tokens: list[int]


class Rendered(msgspec.Struct):
    """The reply of /apply-template, which llama-server has."""

    prompt: str


def completion_of(chunks: Iterable[Chunk], limit: int, arrivals: tuple[float, ...] = ()) -> Completion:
    """Return the reply that some chunks make, or one whole reply. It was asked for at most `limit` tokens."""
    text = ""
    steps: list[ShownStep] = []
    finish_reason = None
    usage = _Usage()
    for chunk in chunks:
        text += chunk.said
        usage = chunk.usage or usage
        for choice in chunk.choices[:1]:
            finish_reason = choice.finish_reason or finish_reason
            steps += choice.logprobs.steps() if choice.logprobs else ()
    if finish_reason:
        ended = finish_reason != "length"
    else:
        ended = usage.completion_tokens is not None and usage.completion_tokens < limit
    # A server that does not count may write 0.
    return Completion(text, ended, usage.prompt_tokens or None, usage.completion_tokens or None, tuple(steps), arrivals)


def _finite(logprob: float | None) -> float:
    """Return a log-probability, with the API's own stand-in for that of an impossible token."""
    return -9999.0 if logprob is None else logprob
