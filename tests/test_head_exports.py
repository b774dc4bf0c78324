"""Each task with a head of its own, exported and gated."""

import json

import numpy as np
import pytest
import soundfile

from exportgate.tasks.modalities.image_files import draw_image
from tests import gate
from tests.catalogue.head_faults import GAPS, RANKER, SPANS, TAGGER, TOWERS, VECTORS

# Each one's inputs, and the score that is its own.
MODELS = {SPANS: ("pairs.jsonl", "span_agreement"), "wav2vec2": ("sounds", "wer")}
if gate.ALL:
    MODELS |= {TOWERS: ("images", "text_cosine"), "detr": ("images", "box_agreement")}
    MODELS |= {RANKER: ("pairs.jsonl", "rank_agreement"), TAGGER: ("texts.txt", "entity_f1")}
    MODELS |= {GAPS: ("texts.txt", "top5"), VECTORS: ("images", "cosine")}
TARGETS = ["onnx", "onnx-int8", "openvino-fp16"] if gate.ALL else ["onnx"]
CHECKS = "onnx or openvino" if gate.ALL else "own_inputs or rows_match or signature or tokenizer"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("heads"), f"targets = {json.dumps(TARGETS)}\n"
    for name in ("images", "sounds"):
        (folder / name).mkdir()
    for number in range(3):
        draw_image(50 + number).save(folder / "images" / f"{number}.jpg")
        soundfile.write(folder / "sounds" / f"{number}.wav", np.sin(np.arange(3000 << number) ** 1.1 / 9), 22050)
    (folder / "images" / "labels.txt").write_text("a cat\nthe open sea\n")
    (folder / "texts.txt").write_text("Ann lives in [MASK].\n" + "Bob went on and on. " * 200)
    (folder / "pairs.jsonl").write_text(json.dumps({"query": "Who rows?", "passages": ["Ann rows.", "Rain. " * 300]}))
    for model, (inputs, _) in MODELS.items():
        kind, _, task = model.partition("+")
        text += f'[models."{model}"]\nminiature = "{kind}"\ninputs = "{inputs}"\n' + f'task = "{task}"\n' * bool(task)
        text += "".join(f"budgets.{target}.max_drift = 0.001\n" for target in TARGETS)
    return gate.write_matrix(folder, text)


@pytest.fixture(scope="module")
def outcome(folder, store):
    return gate.run(folder, f"--store={store}", "-k", CHECKS, *["--save-baseline=old.json"] * gate.ALL)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("model", MODELS)
def test_the_miniature_passes_and_is_scored_in_its_own_terms(outcome, model, target):
    cell = f"{model}/{target}"
    assert outcome.cells[cell]["status"] == "passed", outcome.output
    assert outcome.check(cell, "test_own_inputs")["status"] == "passed"
    assert outcome.check(cell, "test_rows_match_themselves_alone")["status"] == "passed"
    assert MODELS[model][1] in outcome.check(cell, "test_own_inputs_within_budget")["metrics"]
    assert not any("not checked" in note for note in outcome.cells[cell]["notes"])


if gate.ALL:

    def test_each_is_timed_and_holds_to_its_baseline(outcome, folder, store):
        checks = "test_latency or test_other_sizes or test_drift or test_no_worse or test_same_signature"
        later = gate.run(folder, f"--store={store}", "--target=onnx", "--baseline=old.json", "-k", checks, timed=True)
        assert later.code == 0, later.output
        for cell in (f"{model}/onnx" for model in MODELS):
            assert later.check(cell, "test_latency")["metrics"]["latency_ms"] > 0
            assert (later.check(cell, "test_drift")["status"], later.check(cell, "test_drift")["metrics"]["drift"]) == (
                "passed",
                0,
            )
