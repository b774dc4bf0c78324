"""Our folders, untouched, in the libraries that serve them. tests/catalogue/serving_faults.py has wrong ones."""

import json
import re
import subprocess
import sys

import pytest

from exportgate.models.clients import CLIENTS
from exportgate.models.clients.interpreters import interpreter
from tests import gate

GENAI, INTEL, OPTIMUM, SENTENCES = "onnxruntime-genai", "openvino-genai", "optimum", "sentence-transformers"
# By model: its miniature and task, its targets, and its clients.
MODELS = {
    "llama": ("llama", None, ["onnx", "genai-int8", "openvino"], [GENAI, INTEL]),
    "t5": ("t5", None, ["onnx"], [OPTIMUM]),
    "bert": ("bert", None, ["onnx"], [SENTENCES]),
}
if gate.ALL:
    MODELS |= {
        "causal": ("llama", None, ["onnx", "genai"], [OPTIMUM]),
        "gemma2": ("gemma2", None, ["genai", "openvino"], [GENAI, INTEL]),
        "hybrid": ("qwen3_5_text", None, ["onnx", "genai"], [GENAI]),
        "ranker": ("bert", "text-ranking", ["onnx", "openvino"], [OPTIMUM, SENTENCES]),
    }
CELLS = [f"{model}/{target}" for model, (_, _, targets, _) in MODELS.items() for target in targets]
OWN_CLIENT = """
import tokenizers
from exportgate import Client, Server

class Tokens(Server):
    def tokens(self, query):
        text = query.text or query.chat[0]["content"]
        return tokenizers.Tokenizer.from_file(str(self.serving.folder / "tokenizer.json")).encode(text).ids

def pytest_exportgate_clients():
    return [Client("mine", Tokens, (".onnx",)), Client("absent", Tokens, (".onnx",), requires=("no-such-engine",))]
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, store):
    text = "workload = { prompt_tokens = 8, new_tokens = 3 }\n"
    for model, (kind, task, targets, clients) in MODELS.items():
        text += f'[models.{model}]\nminiature = "{kind}"\ntargets = {json.dumps(targets)}\n'
        text += f"clients = {json.dumps(clients)}\n" + f'task = "{task}"\n' * bool(task)
    folder = gate.write_matrix(tmp_path_factory.mktemp("serving"), text)
    selection = "test_serving or (test_latency[ and llama/genai)"
    return gate.run(folder, f"--store={store}", "--benchmark-max-time=0.05", "-k", selection, timed=True)


@pytest.mark.parametrize("cell", CELLS)
def test_the_folder_answers_as_transformers_does(outcome, cell):
    assert outcome.cells[cell]["status"] == "passed", outcome.output
    for name in ("loads", "tokens", "answers", "batch"):
        assert outcome.check(cell, f"test_client_{name}")["compared"], name


def test_a_conversation_goes_on_and_stops(outcome):
    for cell in (cell for cell in CELLS if cell.startswith("llama/")):
        found = [outcome.check(cell, f"test_client_{name}")["status"] for name in ("stops", "second_turn")]
        assert found == ["passed", "passed"], cell


def test_latency_is_measured_through_the_client(outcome):
    check = outcome.check("llama/genai-int8", "test_latency")
    assert (check["client"], check["metrics"]["decode_ms"] > 0) == (GENAI, True)


def test_only_the_genai_targets_share_one_buffer(outcome, store):
    configs = (
        json.loads((store / "llama" / name / "genai_config.json").read_bytes()) for name in ("onnx", "genai-int8")
    )
    assert [config["search"]["past_present_share_buffer"] for config in configs] == [False, True]


@pytest.mark.parametrize("cell", CELLS)
def test_the_lines_in_the_readme_run(outcome, store, cell):
    """CI runs those of one client for each cell, and those that need none."""
    found = re.findall(r"(?s)### (\S+).*?```python\n(.*?)```", (store / cell / "README.md").read_text())
    wanted = [name for name, _ in found if gate.ALL or name in MODELS[cell.partition("/")[0]][3] or name not in CLIENTS]
    assert wanted
    for name, lines in (pair for pair in found if pair[0] in wanted):
        python = interpreter(CLIENTS[name]) if name in CLIENTS else sys.executable
        result = subprocess.run([python, "-I", "-c", lines], cwd=store / cell, capture_output=True)
        assert (result.returncode, bool(result.stdout)) == (0, True), result.stderr.decode()


def test_a_client_of_the_users_own_is_held_to_the_source_and_a_missing_one_is_no_pass(tmp_path, store):
    text = "".join(f'[models.{name}]\nminiature = "llama"\nclients = ["{name}"]\n' for name in ("mine", "absent"))
    (gate.write_matrix(tmp_path, text) / "conftest.py").write_text(OWN_CLIENT)
    outcome = gate.run(tmp_path, f"--store={store}", "-m", "serving")
    assert outcome.check("mine/onnx", "test_client_loads")["status"] == "passed"
    assert "mine: the fault is in the chat template" in outcome.check("mine/onnx", "test_client_tokens")["message"]
    assert {check["status"] for check in outcome.cells["absent/onnx"]["checks"]} == {"error"}
    assert (outcome.code, outcome.output.count("The client absent is missing")) == (1, 1), outcome.output


@pytest.mark.parametrize(("client", "words"), [(INTEL, "suits none of the selected"), ("optimun", "'optimum'")])
def test_a_client_that_would_run_nowhere_is_a_wrong_option(tmp_path, client, words):
    outcome = gate.run(gate.write_matrix(tmp_path, '[models.a]\nminiature = "llama"\n'), f"--client={client}")
    assert (outcome.code, words in outcome.output) == (4, True), outcome.output
