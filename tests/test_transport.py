"""One request to a server: what is retried, what is an error, and where the key goes."""

import time
from contextlib import closing, contextmanager

import pytest
import tenacity

from exportgate.core.errors import ServerLost
from exportgate.core.private import in_full, in_public
from exportgate.models.base import Query
from exportgate.models.http import transport as module
from exportgate.models.http.offers import find_offers, find_served_name
from exportgate.models.http.replies import Refusal
from exportgate.models.http.server import ServerModel
from exportgate.models.http.transport import Transport
from tests.catalogue.handler import Handler, listening

KEY = "sk-secret/0123456789"
HELLO = (200, {"choices": [{"text": "hello", "finish_reason": "stop"}]})


class Scripted(Handler):
    """Sends the replies in the server's `api` in turn, and the last for ever."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append((time.monotonic(), self.headers.get("authorization")))
        replies = self.server.api
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        if reply == "hang":
            time.sleep(0.5)
        elif reply != "hang up":
            self.send(*reply)

    do_POST = do_GET


@contextmanager
def scripted(*replies, key_variable=None, timeout=600):
    with (
        listening(list(replies), Scripted) as listener,
        closing(Transport(listener.url, key_variable, timeout)) as wire,
    ):
        listener.seen = []
        yield ServerModel(wire, "served"), listener


def complete(server):
    return server.complete(Query("hi"), 4)


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(module, "_BACKOFF", tenacity.wait_none())
    monkeypatch.setenv("PROD_KEY", f" {KEY}\n")


def test_what_is_transient_is_retried_and_counted():
    with scripted((503, {}), "hang up", (502, b"<html>"), HELLO) as (server, _):
        assert (complete(server).text, server.transport.sent) == ("hello", 4)


def test_retry_after_is_obeyed():
    with scripted((429, {}, {"Retry-After": "0.3"}), HELLO) as (server, listener):
        complete(server)
    (first, _), (second, _) = listener.seen
    assert second - first >= 0.3


def test_a_refusal_of_one_request_is_an_answer_whose_words_are_private():
    with scripted((400, {"error": {"message": "too long: my secret prompt"}})) as (server, _):
        refusal = complete(server)
    assert isinstance(refusal, Refusal)
    assert (in_full(str(refusal)), in_public(str(refusal))) == ("HTTP 400: too long: my secret prompt", "HTTP 400")
    assert server.transport.sent == 1


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((503, {}), "failed 5 times in a row"),
        ((429, {}, {"Retry-After": "3600"}), "asks to wait 3600 s"),
        ((401, {"error": {"message": f"{KEY} is wrong"}}), "Check the key in PROD_KEY"),
        ((200, b"<html>Welcome</html>"), "a reply of the wrong shape"),
        ((200, {"choices": [], "echo": KEY}), "a reply of the wrong shape"),
        ((200, {"choices": [{"text": 5}]}), "a reply of the wrong shape"),
    ],
)
def test_an_error_names_its_cause_and_never_the_key(reply, words):
    with (
        scripted(reply, key_variable="PROD_KEY") as (server, listener),
        pytest.raises(ServerLost, match=words) as error,
    ):
        complete(server)
    assert "0123456789" not in str(error.value)
    assert {authorization for _, authorization in listener.seen} == {f"Bearer {KEY}"}


def test_a_redirect_is_not_followed():
    with scripted(HELLO) as (_, elsewhere):
        redirect = (307, b"", {"Location": f"{elsewhere.url}/completions"})
        with scripted(redirect, key_variable="PROD_KEY") as (server, _), pytest.raises(ServerLost, match="redirects"):
            complete(server)
    assert elsewhere.seen == []


def test_a_plain_request_does_not_go_through_a_proxy(monkeypatch):
    with scripted(HELLO) as (_, proxy):
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with scripted(HELLO) as (server, listener):
            complete(server)
    assert (len(listener.seen), proxy.seen) == (1, [])


def test_a_server_that_hangs_times_out():
    with scripted("hang", timeout=0.1) as (server, _), pytest.raises(ServerLost, match=r"timed out.*raise"):
        complete(server)


def test_a_server_that_is_not_running_is_named_at_once():
    with scripted(HELLO) as (_, listener):
        pass
    with closing(Transport(listener.url, None, 600)) as wire, pytest.raises(ServerLost, match="Cannot connect"):
        complete(ServerModel(wire, "served"))
    assert wire.sent == 1


def test_the_number_of_requests_is_bounded():
    with scripted(HELLO) as (server, listener):
        server.transport.most_requests = 2
        complete(server), complete(server)
        with pytest.raises(ServerLost, match="limit of 2 requests"):
            complete(server)
    assert len(listener.seen) == 2


def test_a_variable_that_is_not_set_is_named():
    with pytest.raises(ServerLost, match=r"NO_SUCH_KEY.* is not set"):
        Transport("http://127.0.0.1/v1", "NO_SUCH_KEY", 600)


def test_of_several_models_the_one_with_the_sources_name_is_taken():
    with scripted((200, {"data": [{"id": "a/b"}, {"id": "c"}]})) as (server, _):
        assert find_served_name(server.transport, "a/b") == "a/b"
        with pytest.raises(ServerLost, match=r"lists 2 models \(a/b, c\).*--served-name"):
            find_served_name(server.transport, "d")


def test_a_server_that_refuses_twenty_logprobs_is_asked_for_five():
    logprobs = {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [dict.fromkeys("abcde", -1)]}
    with scripted((400, {}), (200, {"choices": [{"text": "a", "logprobs": logprobs}]})) as (server, _):
        assert find_offers(server, None, Query("hi")).raw.top_logprobs == 5
