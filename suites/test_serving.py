"""In the library that serves it, with that library's defaults, the folder answers as transformers does."""

import pytest

from exportgate.judge.proving import Prove
from exportgate.judge.runtime_defaults import defaults_within_budget
from exportgate.judge.serving import in_clients
from exportgate.matrix.schema import Cell
from exportgate.plan import asks
from exportgate.plan.claims import claim
from exportgate.run.foreign import runtime_of
from exportgate.verdict.roles import Role

pytestmark = pytest.mark.serving


def has_clients(cell: Cell) -> bool:
    return bool(cell.clients)


def rounds_by_default(cell: Cell) -> bool:
    runtime = runtime_of(cell)
    return runtime is not None and runtime.rounds_by_default


# Where a client and the source differ, the graph is asked too, under the limits that natural input sets.
served_claim = claim(asks.against_reference("natural"), asks.CASES, only_for=has_clients, interleaves_sides=True)


@claim(asks.CASES, only_for=has_clients, role=Role.CLIENTS)
def test_client_loads(prove: Prove) -> None:
    """Each client loads the folder as it is."""
    prove(in_clients.load_the_folder)


@claim(asks.CASES, only_for=has_clients)
def test_client_tokens(prove: Prove) -> None:
    """Its own tokenizer and chat template make the source's ids, and its preprocessing the source's features."""
    prove(in_clients.prepare_the_same_inputs)


@served_claim
def test_client_answers(prove: Prove) -> None:
    """Its greedy text, or its outputs, are the source's, with near-ties allowed for."""
    prove(in_clients.answer_alone)


@served_claim
def test_client_stops(prove: Prove) -> None:
    """It has the source's end tokens, and ends its replies where the source does."""
    prove(in_clients.stop_alike)


@served_claim
def test_client_batch(prove: Prove) -> None:
    """It answers as the source does in each row of a batch that it pads itself."""
    prove(in_clients.answer_in_a_batch)


@served_claim
def test_client_second_turn(prove: Prove) -> None:
    """It answers a second turn as the source does, on the cache that it kept from the first."""
    prove(in_clients.answer_a_second_turn)


@claim(asks.RUNTIME_SETTINGS, only_for=rounds_by_default)
def test_runtime_defaults(prove: Prove) -> None:
    """Loaded with no hints, the runtime computes as it did in the other checks, or loses no more than the budgets."""
    prove(defaults_within_budget)
