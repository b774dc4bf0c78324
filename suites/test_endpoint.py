"""A running server answers as the original does."""

import pytest

from exportgate.judge.endpoint import prompts, replies, same_model, truncation
from exportgate.judge.proving import Prove
from exportgate.plan.claims import claim
from exportgate.verdict.roles import Role

pytestmark = pytest.mark.endpoint

endpoint_claim = claim(about="endpoints")


@endpoint_claim
def test_same_tokens(prove: Prove) -> None:
    """Its tokenizer makes the original's tokens of a text."""
    prove(prompts.same_tokens)


@endpoint_claim
def test_same_template(prove: Prove) -> None:
    """It makes the original's prompt of a chat: with and without a system message, in several turns, with tools."""
    prove(prompts.same_template)


@claim(about="endpoints", role=Role.SERVED_SCORE)
def test_same_model(prove: Prove) -> None:
    """Its log-probabilities, its greedy text or its embeddings are the original's, within the budgets."""
    prove(same_model.within_budget)


@claim(about="endpoints", only_for=lambda cell: cell.model.inputs, role=Role.SERVED_OWN_SCORE)
def test_same_model_on_own_inputs(prove: Prove) -> None:
    """So they are on the user's own inputs."""
    prove(same_model.own_inputs_within_budget)


@endpoint_claim
def test_same_model_at_length(prove: Prove) -> None:
    """It is about as near to the original on long prompts, past any window, as on short ones."""
    prove(same_model.holds_at_length)


@endpoint_claim
def test_concurrent_requests(prove: Prove) -> None:
    """Requests that arrive at once are answered as single ones are."""
    prove(same_model.holds_under_load)


@endpoint_claim
def test_greedy_choice(prove: Prove) -> None:
    """At temperature 0 it says its likeliest token, with no penalty of its own."""
    prove(replies.picks_its_likeliest_token)


@endpoint_claim
def test_reply_text(prove: Prove) -> None:
    """The text of a reply is that of the tokens which it chose."""
    prove(replies.spells_its_tokens)


@endpoint_claim
def test_stop_rules(prove: Prove) -> None:
    """It ends a reply where the original does."""
    prove(replies.stops_alike)


@endpoint_claim
def test_streaming(prove: Prove) -> None:
    """A streamed reply is the unstreamed one."""
    prove(replies.streams_alike)


@endpoint_claim
def test_whole_prompt(prove: Prove) -> None:
    """A long prompt is read whole or refused, and never cut in silence."""
    prove(truncation.reads_whole_prompt)
