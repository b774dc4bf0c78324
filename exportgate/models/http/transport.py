"""One request to a server: its key, its retries, its time-out, and the error that says what went wrong.

No redirect is followed, and only encrypted requests pass through a proxy. So the key and the prompts reach the host
that the user named, and no other.
"""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

import httpx2
import msgspec
import tenacity

from exportgate.core.errors import ServerLost
from exportgate.core.private import private
from exportgate.models.http.replies import Refusal, address

T = TypeVar("T")
Body = Mapping[str, object]

_ATTEMPTS = 5
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, 529)
# In seconds.
_LONGEST_RETRY_AFTER = 120
_CONNECT_TIMEOUT = 10
_LEAST_PATIENCE = 30
# A short request may take this share of the cell's `timeout`: two minutes by default.
_SHARE_OF_TIMEOUT = 1 / 30
# A long one gets a second more for so many bytes, which is about ten tokens.
_BYTES_PER_SECOND = 40
_LARGEST_REPLY_BYTES = 100_000_000
_QUOTED_CHARACTERS = 300
_BACKOFF = tenacity.wait_exponential(multiplier=0.5)


class _Transient(Exception):
    """A failure that a later attempt may not have."""

    def __init__(self, what: str, refusal: Refusal | None = None, retry_after: float | None = None) -> None:
        super().__init__(what)
        self.refusal = refusal
        self.retry_after = retry_after


class Transport:
    """The connection to one server. Several threads may use it at once."""

    # The most requests that one run sends to one server, retries included.
    most_requests = 500

    def __init__(self, url: str, api_key_env: str | None, timeout: int) -> None:
        """`url` is the API's base, such as http://127.0.0.1:8080/v1. All requests together get `timeout` seconds."""
        self.url = url
        # How many requests have been sent.
        self.sent = 0
        self._api_key_env = api_key_env
        self._key = _key_in(api_key_env) if api_key_env else ""
        self._timeout = timeout
        self._seconds_left = float(timeout)
        self._counting = threading.Lock()
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            self._client = httpx2.Client(headers=headers, follow_redirects=False, trust_env=url.startswith("https:"))
        except (ImportError, ValueError, OSError) as error:
            cure = "Check the variables HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE."
            raise ServerLost(f"Cannot set up a connection ({self._described(error)}). {cure}") from None

    def close(self) -> None:
        """Close its connections."""
        self._client.close()

    def ask(self, url: str, body: Body | None, shape: type[T]) -> T | Refusal:
        """Post a body, or with None get a page. Return the reply, which must have the given shape."""
        content = self.fetch(url, body)
        return content if isinstance(content, Refusal) else self._decoded(url, content, shape)

    def fetch(self, url: str, body: Body | None) -> bytes | Refusal:
        """Return a reply as it is."""
        return self._with_retries(url, body, lambda response, started, deadline: _read(response, deadline))

    def stream(self, url: str, body: Body, shape: type[T]) -> list[tuple[float, T]] | Refusal:
        """Post a body. Return each event of the reply, with the seconds from the request to its arrival."""

        def read_events(response: httpx2.Response, started: float, deadline: float) -> list[tuple[float, T]] | Refusal:
            if "text/event-stream" not in response.headers.get("content-type", ""):
                return Refusal(response.status_code, " with a reply that is not a stream")
            events = []
            for event in _until(deadline, iter(httpx2.EventSource(response))):
                if event.data.strip() not in ("", "[DONE]"):
                    events.append((time.perf_counter() - started, self._decoded(url, event.data.encode(), shape)))
            return events

        return self._with_retries(url, body, read_events)

    def without_key(self, text: str) -> str:
        """Return a text of the server's with the key hidden. Some servers quote a key that they reject."""
        if not self._key:
            return text
        for spelling in (self._key, json.dumps(self._key).strip('"'), self._key.replace("/", "\\/")):
            text = text.replace(spelling, "***")
        return text

    def _with_retries(
        self, url: str, body: Body | None, read: Callable[[httpx2.Response, float, float], T]
    ) -> T | Refusal:
        """Send a request until it is answered or refused. `read` gets the response, its start and its deadline."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Transient),
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            wait=_seconds_to_wait,
            reraise=True,
        )
        started = time.perf_counter()
        try:
            return retrying(self._attempt, url, body, read)
        except _Transient as failure:
            # Some servers refuse what they cannot do with 500.
            if failure.refusal and failure.refusal.status == httpx2.codes.INTERNAL_SERVER_ERROR:
                return failure.refusal
            cure = "Check that it is up and has room for more requests, and run again."
            raise ServerLost(
                f"{address(url)} failed {_ATTEMPTS} times in a row, the last with {failure}. {cure}"
            ) from None
        finally:
            self._seconds_left -= time.perf_counter() - started

    def _attempt(self, url: str, body: Body | None, read: Callable[[httpx2.Response, float, float], T]) -> T | Refusal:
        self._count_request()
        patience = self._patience(body)
        timeout = httpx2.Timeout(patience, connect=_CONNECT_TIMEOUT)
        started = time.perf_counter()
        try:
            with self._client.stream("GET" if body is None else "POST", url, json=body, timeout=timeout) as response:
                if response.is_success:
                    return read(response, started, started + patience)
                return self._refusal(url, response, _read(response, started + patience))
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            if self.sent > 1:
                raise _Transient(self._described(error)) from None
            cure = "Check that the server is running, and the URL's host and port."
            raise ServerLost(f"Cannot connect to {address(self.url)} ({self._described(error)}). {cure}") from None
        except (httpx2.TimeoutException, TimeoutError):
            cure = "If the server is only slow, raise the model's `timeout` in models.toml."
            raise ServerLost(
                f"{address(url)} timed out: it gave no whole reply within {patience:.0f} s. {cure}"
            ) from None
        except httpx2.HTTPError as error:
            raise _Transient(self._described(error)) from None

    def _count_request(self) -> None:
        with self._counting:
            if self.sent >= self.most_requests:
                cure = (
                    "If it is busy, so that many were retries, run again later. Otherwise lower the workload's `batch`."
                )
                raise ServerLost(
                    f"Stopped at the limit of {self.most_requests} requests to {address(self.url)}. {cure}"
                )
            self.sent += 1
        if self._seconds_left <= 0:
            cause = f"Stopped waiting for {address(self.url)}, at the cell's limit of {self._timeout} s."
            raise ServerLost(f"{cause} If it needs longer, raise `timeout`.")

    def _patience(self, body: Body | None) -> float:
        """Return how many seconds one request may take."""
        for_any_request = max(_LEAST_PATIENCE, _SHARE_OF_TIMEOUT * self._timeout)
        return min(self._seconds_left, for_any_request + len(json.dumps(body)) / _BYTES_PER_SECOND)

    def _refusal(self, url: str, response: httpx2.Response, content: bytes) -> Refusal:
        """Return a refusal of this one request. It raises for one that is transient, or that any request would get."""
        status = response.status_code
        refusal = Refusal(status, self._quoted(_message_in(content)))
        if status in (httpx2.codes.UNAUTHORIZED, httpx2.codes.FORBIDDEN):
            cure = "Name the variable that holds your key, with `api_key_env` or --api-key-env."
            if self._api_key_env:
                cure = f"Check the key in {self._api_key_env}, and that it may use this model."
            raise ServerLost(f"{address(url)} denies access: {refusal}. {cure}")
        if response.is_redirect:
            elsewhere = self._quoted(response.headers.get("location", ""))
            cure = "Redirects are not followed. If you trust that address, give it as the URL."
            raise ServerLost(f"{address(url)} redirects to another address{elsewhere}. {cure}")
        if status not in _TRANSIENT_STATUSES:
            return refusal
        retry_after = _retry_after(response.headers.get("retry-after", ""))
        if retry_after is not None and retry_after > min(_LONGEST_RETRY_AFTER, self._seconds_left):
            raise ServerLost(
                f"{address(url)} answers {refusal}, and asks to wait {retry_after:.0f} s. Run again after that."
            )
        raise _Transient(str(refusal), refusal, retry_after)

    def _decoded(self, url: str, content: bytes, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(content, type=shape)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            begins = self._quoted(content.decode(errors="replace"))
            cause = f"{address(url)} gave a reply of the wrong shape ({self.without_key(str(error))}){begins}."
            raise ServerLost(f"{cause} Check that the URL is that of an OpenAI-compatible API.") from None

    def _described(self, error: Exception) -> str:
        # It may name the host.
        return private(self.without_key(str(error)) or type(error).__name__, instead=type(error).__name__)

    def _quoted(self, text: str) -> str:
        """Return the start of a server's text, to follow a clause. It may quote an input, so it is private."""
        start = " ".join(self.without_key(text).split())[:_QUOTED_CHARACTERS].removesuffix(".")
        return private(f": {start}") if start else ""


def _key_in(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key:
        # Somebody may have given the key itself for its name.
        name = private(f" {variable}")
        raise ServerLost(f"The variable{name} that `api_key_env` names is not set. Set it to the server's key.")
    if not re.fullmatch(r"[!-~]+", key):
        raise ServerLost(f"The variable {variable} has a space or an unusual character in it. Set it to the key alone.")
    return key


def _read(response: httpx2.Response, deadline: float) -> bytes:
    content = bytearray()
    for piece in _until(deadline, response.iter_bytes()):
        content += piece
        if len(content) > _LARGEST_REPLY_BYTES:
            raise ServerLost(f"The server sent over {_LARGEST_REPLY_BYTES / 1e6:.0f} MB in one reply. Check the URL.")
    return bytes(content)


def _until(deadline: float, pieces: Iterator[T]) -> Iterator[T]:
    """Yield the pieces of a reply. httpx2's time-out is for each piece, so one that drips on would never end."""
    for piece in pieces:
        if time.perf_counter() > deadline:
            raise TimeoutError
        yield piece


def _message_in(content: bytes) -> str:
    """Return the message in an error's body, which OpenAI's has under error.message, or else all of the body."""
    text = content.decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(text)["error"]["message"])
    return text


def _retry_after(header: str) -> float | None:
    """Return the seconds that a Retry-After header asks for, as a number or as a date."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return None


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    failure = state.outcome.exception() if state.outcome else None
    if isinstance(failure, _Transient) and failure.retry_after is not None:
        return failure.retry_after
    return _BACKOFF(state)
