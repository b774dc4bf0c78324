"""In the library that serves it, with that library's defaults, the folder answers as transformers does."""

from collections.abc import Callable

import pytest

from exportgate.checks.claims import claim
from exportgate.checks.clients import InClients
from exportgate.checks.defaults import rounds_by_default

pytestmark = pytest.mark.serving
_served = claim(against_reference="natural", only_for=lambda cell: cell.clients)


@claim(only_for=lambda cell: cell.clients)
def test_client_loads(clients: InClients) -> None:
    """Each client loads the folder as it is."""
    clients.assert_loads()


@claim(only_for=lambda cell: cell.clients)
def test_client_tokens(clients: InClients) -> None:
    """Its own tokenizer and chat template make the source's ids, and its preprocessing the source's features."""
    clients.assert_same_inputs()


@_served
def test_client_answers(clients: InClients) -> None:
    """Its greedy text, or its outputs, are the source's, with near-ties allowed for."""
    clients.assert_same_answers(lambda transcript: transcript.alone)


@_served
def test_client_stops(clients: InClients) -> None:
    """It has the source's end tokens, and ends its replies where the source does."""
    clients.assert_same_stops()


@_served
def test_client_batch(clients: InClients) -> None:
    """So does each row of a batch that it pads itself."""
    clients.assert_same_answers(lambda transcript: transcript.batch, like=("padded", "padded_decode"))


@_served
def test_client_second_turn(clients: InClients) -> None:
    """So does a second turn, on the cache that it kept from the first."""
    clients.assert_same_answers(lambda transcript: transcript.second_turn, like=("chunks",))


@claim(only_for=rounds_by_default)
def test_runtime_defaults(defaults: Callable[[], None]) -> None:
    """Loaded with no hints, the runtime computes as it did in the other checks, or loses no more than the budgets."""
    defaults()
