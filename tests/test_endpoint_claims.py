"""The endpoint suite's claims against a stand-in server: each planted fault fails, and each sound deployment passes."""

from dataclasses import replace

import pytest

from tests import endpoints
from tests.catalogue.server import Deployment
from tests.catalogue.server_faults import NO_IDS, ROUNDED, SERVER_FAULTS, SOUND, TEXT_ONLY

pytestmark = pytest.mark.exports


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return endpoints.Bench(endpoints.write_chat_model(tmp_path_factory.mktemp("served") / "chat"), "text-generation")


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return endpoints.Bench(endpoints.write_embedder(tmp_path_factory.mktemp("served") / "bert"), "feature-extraction")


def having(status, endings):
    return {check: message for check, (its_status, message, _) in endings.items() if its_status == status}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_server_passes(chat, name):
    endings = chat.run(SOUND[name])
    without_logprobs = set() if SOUND[name].logprobs else {"test_greedy_choice", "test_reply_text"}
    assert set(having("passed", endings)) == set(endpoints.CHECKS) - without_logprobs, endings


@pytest.mark.parametrize("noise", [0, ROUNDED])
def test_a_sound_embedder_passes(embedder, noise):
    endings = embedder.run(Deployment(noise=noise))
    assert len(having("passed", endings)) == 5, endings
    assert len(having("n/a", endings)) == 5


@pytest.mark.parametrize("fault", SERVER_FAULTS, ids=[fault.summary for fault in SERVER_FAULTS])
def test_the_fault_is_caught_and_blamed(chat, embedder, fault):
    bench = embedder if fault.embeds else chat
    status, message, _ = bench.run(fault.deployment, [fault.check], fault.precision)[fault.check]
    assert (status, message.partition(":")[0]) == ("failed", fault.blames), message


@pytest.mark.parametrize(
    "deployment",
    [
        replace(NO_IDS, drops_system=True),
        Deployment(template=("assistant", "model")),
        replace(TEXT_ONLY, stop_string="1"),
        Deployment(repeat_penalty=1.3),
    ],
)
def test_the_weights_are_not_blamed_for_another_fault(chat, deployment):
    assert not having("failed", chat.run(deployment, ["test_same_model"], precision="fp16"))


def test_both_kinds_of_evidence_find_about_the_same_loss_and_say_which_they_are(chat):
    found = [
        chat.run(replace(offers, noise=ROUNDED), ["test_same_model"])["test_same_model"][2]
        for offers in (Deployment(), TEXT_ONLY)
    ]
    by_logprobs, by_text = found
    low, high = by_text.details["intervals"]["mean_kl"]
    assert low / 2 < by_logprobs.metrics["mean_kl"] < 2 * high
    assert "20 likeliest tokens" in by_logprobs.details["evidence"]
    assert "greedy text" in by_text.details["evidence"]
    assert by_logprobs.details["looks_like"] == "bf16 or int8"


def test_a_budget_inside_the_interval_is_inconclusive_after_more_prompts(chat):
    deployment = Deployment(noise=ROUNDED)
    loss = chat.run(deployment, ["test_same_model"])["test_same_model"][2].metrics["mean_kl"]
    status, message, _ = chat.run(deployment, ["test_same_model"], budgets={"max_kl": loss})["test_same_model"]
    assert (status, "On 48 built-in prompts" in message) == ("inconclusive", True)


def test_a_server_that_counts_nothing_passes_no_check_that_rests_on_counts(chat):
    endings = chat.run(replace(TEXT_ONLY, counts=False, cuts_at=1500), ["test_same_tokens", "test_whole_prompt"])
    assert set(having("not checked", endings)) == {"test_same_tokens", "test_whole_prompt"}
