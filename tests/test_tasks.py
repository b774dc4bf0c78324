"""Models that are not causal language models: each task's miniature, and the smallest real ones."""

import json

import numpy as np
import pytest
import soundfile
from huggingface_hub import snapshot_download
from PIL import Image

from exportgate.core import libraries
from exportgate.runtimes.tensorrt import DISTRIBUTIONS
from exportgate.tasks.heads.error_rates import CER, WER, error_rate
from exportgate.tasks.modalities.image_files import render_line
from tests import gate

TARGETS = {
    "trocr": ["onnx", *["onnx-int8-dynamic", "optimum-int8"] * gate.ALL],
    "t5": ["onnx-fp16", "openvino"],
    "whisper": ["onnx-int8"],
    "bert": ["openvino-int8"],
    "distilbert": ["onnx", *["safetensors"] * gate.ALL],
    "vit": ["onnx"],
}
CELLS = [f"{model}/{target}" for model, targets in TARGETS.items() for target in targets]
INPUTS = {"trocr": "scans", "whisper": "sounds"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for name in INPUTS.values():
        (folder / name).mkdir()
        (folder / name / "Thumbs.db").write_bytes(b"stray")
    render_line("Total 14.20", 0).convert("P").save(folder / "scans" / "till.PNG")
    Image.new("LA", (40, 20)).save(folder / "scans" / "clear.png")
    (folder / "scans" / "till.txt").write_text("Total 14.20")
    soundfile.write(folder / "sounds" / "stereo.wav", np.sin(np.arange(88200) / 9).reshape(-1, 2), 44100)
    return folder


@pytest.fixture(scope="module")
def outcome(folder, store):
    text = ""
    for model, targets in TARGETS.items():
        text += f'[models.{model}]\nminiature = "{model}"\ntargets = {json.dumps(targets)}\n'
        text += f'inputs = "{INPUTS[model]}"\n' if model in INPUTS else ""
    text += '[models.misread]\nminiature = "trocr"\ninputs = "scans"\nbudgets.onnx.max_cer = 0.02\n'
    selection = "(not misread or own_inputs_within) and (not latency or whisper or vit)"
    return gate.run(gate.write_matrix(folder, text), f"--store={store}", "-k", selection, timed=True)


@pytest.mark.parametrize("cell", CELLS)
def test_the_miniature_passes(outcome, cell):
    assert outcome.cells[cell]["status"] == "passed", [check["message"] for check in outcome.cells[cell]["checks"]]
    assert outcome.check(cell, "test_drawn_shapes")["metrics"]["cases"] >= 20


def test_cross_attention_is_a_graph_of_its_own_and_no_weight_is_stored_twice(outcome):
    files = outcome.cells["trocr/onnx"]["artifact"]["files"]
    assert {"encoder_model.onnx", "cross_attention_model.onnx", "decoder_model.onnx"} <= set(files)
    assert outcome.check("trocr/onnx", "test_weights_stored_once")["metrics"]["repeated_weights"] == 0


def test_a_model_that_does_not_generate_has_one_latency(outcome):
    assert "latency_ms" in outcome.check("vit/onnx", "test_latency")["metrics"]
    assert "decode_ms" in outcome.check("whisper/onnx-int8", "test_latency")["metrics"]


def test_a_misreading_shows_both_texts_and_the_report_shows_the_image(outcome, folder):
    check = outcome.check("misread/onnx", "test_own_inputs_within_budget")
    assert check["status"] == "failed"
    assert all(word in check["message"] for word in ("artifact:", "reference:", "'Total 14.20'"))
    assert '<img src="data:image/jpeg;base64,' in (folder / "reports" / "index.html").read_text()


def test_error_rates_by_hand():
    assert error_rate(["kitten", "ab"], ["sitting", "abc"], CER) == 4 / 10
    assert error_rate(["The cat, sat."], ["the cat sat down"], WER) == 1 / 4


def test_a_target_that_is_not_for_the_task_is_an_error_only_where_it_is_named(tmp_path):
    text = 'targets = ["onnx-split"]\n[models.vit]\nminiature = "vit"\n'
    assert "Left out (not for its task): vit/onnx-split" in gate.run(gate.write_matrix(tmp_path, text)).output
    named = gate.run(gate.write_matrix(tmp_path, text + 'targets = ["onnx-split"]\n'))
    assert (named.code, "makes no sense for the task image-classification" in named.output) == (4, True)


@pytest.mark.skipif(not libraries.version(DISTRIBUTIONS), reason="TensorRT does not install on this platform")
def test_engines_build_for_each_task(tmp_path, store):
    text = '[targets.short]\nbase = "tensorrt"\nmax_length = 64\n'
    graphs = {"vit": 1} | ({"t5": 3, "trocr": 3, "whisper": 3, "bert": 1, "distilbert": 1} if gate.ALL else {})
    text += "".join(f'[models.{model}]\nminiature = "{model}"\n' for model in graphs)
    outcome = gate.run(gate.write_matrix(tmp_path, text), f"--store={store}", "--target=short", "-k", "test_valid")
    assert set(outcome.statuses().values()) in ({"built"}, {"passed"}), outcome.output
    engines = [sum(name.endswith(".engine") for name in cell["artifact"]["files"]) for cell in outcome.cells.values()]
    assert engines == list(graphs.values())


@pytest.mark.skipif(not gate.ALL, reason="only in make test-all")
def test_real_embeddings_ours_and_xenovas(tmp_path, store):
    files = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["onnx/model_quantized.onnx"])
    text = '[models.minilm]\nsource = "sentence-transformers/all-MiniLM-L6-v2"\ntargets = ["onnx"]\n'
    text += f'artifacts.xenova.path = "{files}/onnx/model_quantized.onnx"\n'
    outcome = gate.run(gate.write_matrix(tmp_path, text), f"--store={store}", "-k", "not xenova or quality")
    assert outcome.code == 0, outcome.output
    assert outcome.cells["minilm/onnx"]["task"] == "feature-extraction"
    ours, theirs = (outcome.check(f"minilm/{name}", "test_within_budget")["metrics"] for name in ("onnx", "xenova"))
    assert ours["cosine"] > 0.99999 > theirs["cosine"]
