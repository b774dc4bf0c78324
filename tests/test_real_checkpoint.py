"""distilgpt2, from the hub to files that others can use."""

import shutil

import pytest
from transformers import AutoModelForCausalLM

from tests import gate

MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, store):
    arguments = ["--model", MODEL, f"--store={store}", "--benchmark-min-rounds=3", "--client=onnxruntime-genai"]
    arguments += ["--client=optimum"] * gate.ALL
    slow = "drawn or windows or vocabulary or edges or long_prompt or memory or other_sizes or speedup"
    arguments += [] if gate.ALL else ["-k", f"not ({slow})"]
    return gate.run(tmp_path_factory.mktemp("real"), *arguments, command=("exportgate", "run"), timed=True)


def test_it_passes_everything(outcome):
    assert outcome.code == 0, outcome.output
    assert outcome.statuses() == {"distilgpt2/onnx": "passed"}
    for cell in outcome.cells.values():
        assert (cell["complete"], cell["miniature"], len(cell["commit"])) == (gate.ALL, False, 40)
        assert cell["coverage"]["longest"] == 1024
        assert cell["artifact"]["bytes"] < 340e6
    assert outcome.check("distilgpt2/onnx", "test_cache_saves_time")["metrics"]["compared"]
    assert outcome.check("distilgpt2/onnx", "test_client_answers")["status"] == "passed"
    assert "distilgpt2: ship onnx" in outcome.output


@pytest.mark.skipif(not gate.ALL, reason="only in make test-all")
def test_a_lost_artifact_is_rebuilt_from_its_revision_and_timed(tmp_path):
    gate.write_matrix(tmp_path, f'[models.m]\nsource = "{MODEL}"\n')
    assert gate.run(tmp_path, "--save-baseline=base.json", "-k", "test_signature").code == 0
    shutil.rmtree(tmp_path / "artifacts")
    AutoModelForCausalLM.from_pretrained(MODEL, n_layer=3).save_pretrained(tmp_path / "pruned")
    gate.write_matrix(tmp_path, '[models.m]\nsource = "pruned"\n')
    outcome = gate.run(tmp_path, "--baseline=base.json", "-k", "test_no_slowdown")
    assert "rebuilding the baseline's artifact" in outcome.output
    speed = outcome.check("m/onnx", "test_no_slowdown")["speed"]
    assert (speed["verdict"], "interleaved" in speed["how"]) == ("faster", True), outcome.output
