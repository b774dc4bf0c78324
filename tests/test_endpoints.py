"""Servers through the real command: the matrix, the options, the reports, baselines and history."""

from dataclasses import replace

import pytest

from exportgate.core.errors import MatrixError
from exportgate.matrix.endpoint_tables import endpoint_from_options
from tests import endpoints, gate
from tests.catalogue.handler import listening
from tests.catalogue.server import Api, Deployment
from tests.catalogue.server_faults import ROUNDED

KEY = "sk-secret-0123456789"
SECRET_INPUT = "Where is parcel 4711?"
# The checks that fail here, and in no planted fault.
REFUTED = {"test_same_model_on_own_inputs", "test_endpoint_no_worse"}
MATRIX = """
[models.chat]
source = "chat"
inputs = "prompts.txt"
probe_length = {probe_length}
workload = {{ new_tokens = 8 }}
budgets.prod.decode_ms = {decode_ms}

[models.chat.endpoints.prod]
url = "{url}/chat/completions"
api_key_env = "PROD_KEY"
precision = "fp32"
"""


@pytest.fixture(scope="module")
def history(tmp_path_factory, store):
    """One server when it is sound and its baseline is saved, and again when it has changed for the worse."""
    folder = tmp_path_factory.mktemp("endpoint")
    checkpoint = endpoints.write_chat_model(folder / "chat")
    (folder / "prompts.txt").write_text(f"{SECRET_INPUT}\nHello.\n")
    sound = Deployment(key=KEY, seconds_per_token=0.002)

    def run(*options):
        arguments = f"--store={store}", "--benchmark-autosave", "--junitxml=reports/junit.xml", *options
        return gate.run(folder, *arguments, timed=True, environment={"PROD_KEY": KEY})

    with listening(Api(checkpoint, sound)) as server:
        gate.write_matrix(folder, MATRIX.format(url=server.url, probe_length=endpoints.PROBE_LENGTH, decode_ms=20))
        before = run("--save-baseline=baseline.json")
        requests = server.api.requests
        server.api = Api(checkpoint, replace(sound, noise=ROUNDED, seconds_per_token=0.04))
        after = run("--baseline=baseline.json", "-k", "own_inputs or latency or upgrade")
    return folder, before, requests, after


def test_a_sound_server_passes_and_the_report_says_on_what_evidence(history):
    _, before, requests, _ = history
    cell = before.cells["chat/prod"]
    assert (before.code, cell["status"], cell["artifact"]) == (0, "passed", None), before.output
    assert {check["status"] for check in cell["checks"]} == {"passed"}
    assert "20 likeliest tokens, on /chat/completions. Its error looks like fp32 or fp16" in before.output
    assert f"was sent {len(requests)} requests. The limit is 500" in before.output
    assert "ship" not in before.output


def test_a_server_that_has_become_worse_and_slower_fails(history):
    *_, after = history
    assert after.failed("chat/prod") == {*REFUTED, "test_latency", "test_no_slowdown"}, after.output
    assert "looks like bf16 or int8, and it is said to be fp32" in after.output


def test_no_file_has_the_key_and_no_published_one_has_an_input_or_the_url(history):
    folder, before, _, after = history
    written = [file for name in ("reports", ".benchmarks") for file in (folder / name).rglob("*") if file.is_file()]
    assert not any(KEY in text for text in (before.output, after.output, *(file.read_text() for file in written)))
    for name in ("reports/summary.md", "reports/junit.xml", "baseline.json"):
        text = (folder / name).read_text()
        assert ("4711" in text, "127.0.0.1" in text) == (False, False), name


def test_history_has_a_servers_times_and_verdicts(history):
    shown = gate.run(history[0], command=("exportgate", "history"))
    assert shown.code == 0, shown.output
    assert all(
        words in shown.output for words in ("chat/prod", "1 of 2 passed", "first_token_ms", "decode_ms", "mean_kl")
    )


def test_one_embedder_is_checked_from_the_command_line(tmp_path, store):
    with listening(Api(endpoints.write_embedder(tmp_path / "bert"), Deployment())) as server:
        options = "--model=bert", f"--endpoint={server.url}/", f"--store={store}"
        outcome = gate.run(tmp_path, *options, "-k", "test_same_model or latency", timed=True)
    assert (outcome.code, outcome.statuses()) == (0, {"bert/endpoint": "passed"}), outcome.output
    assert outcome.check("bert/endpoint", "test_latency")["metrics"]["latency_ms"] > 0


@pytest.mark.parametrize(
    ("url", "options", "words"),
    [
        ("127.0.0.1:8080/v1", {}, "must have http://"),
        ("http://127.0.0.1:port/v1", {}, "must have http://"),
        (f"http://me:{KEY}@127.0.0.1/v1", {}, "has a user, a password or a query"),
        (f"http://127.0.0.1/v1?key={KEY}", {}, "has a user, a password or a query"),
        ("http://127.0.0.1/v1", {"api_key_env": KEY}, "not the key itself"),
        ("http://127.0.0.1/v1", {"api_key_env": "gsk_aB3dE5fG7hI9jK1lM3nO5"}, "not the key itself"),
        ("http://127.0.0.1/v1", {"precision": "q4"}, "precision cannot be 'q4'"),
    ],
)
def test_a_wrong_endpoint_is_refused_without_repeating_a_secret(url, options, words):
    with pytest.raises(MatrixError, match=words) as error:
        endpoint_from_options(url, options)
    assert KEY not in str(error.value)


def test_a_server_that_is_down_is_an_error_that_publishes_no_url(tmp_path, store):
    endpoints.write_embedder(tmp_path / "bert")
    with listening(None) as stopped:
        pass
    outcome = gate.run(
        tmp_path, "--model=bert", f"--endpoint={stopped.url}", f"--store={store}", "--junitxml=junit.xml"
    )
    assert (outcome.code, f"Cannot connect to {stopped.url}" in outcome.output) == (1, True), outcome.output
    assert not any("127.0.0.1" in (tmp_path / name).read_text() for name in ("junit.xml", "reports/summary.md"))
