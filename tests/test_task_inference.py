"""A checkpoint is checked for what it is for, which its class alone does not say, and its card feeds it so."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from exportgate.miniatures.miniature import write_miniature
from exportgate.miniatures.tokenizer import make_tokenizer
from exportgate.models.clients import CLIENTS
from exportgate.models.clients.interpreters import interpreter
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.inference import infer_task
from tests import gate

PAIR = ("When does the ferry leave?", "The ferry leaves at nine.")
ONE_SCORE = {"id2label": {"0": "LABEL_0"}}
SAVED_BY_RELEASE_2 = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
SAVED_BY_RELEASE_4 = {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}}
REGRESSION = {"problem_type": "regression"}
ENTAILMENT = {"id2label": {"0": "contradiction", "1": "entailment", "2": "neutral"}}


def save_config(folder, model_type, class_name, values=None):
    config = {"model_type": model_type, "architectures": [class_name], **(values or {})}
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(folder, "")


def save_modules(folder, *names):
    paths = ["", *(f"{index}_{name}" for index, name in enumerate(names, 1))]
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (path, name) in enumerate(zip(paths, ("Transformer", *names), strict=True))
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


def run_card(artifact, heading):
    """Run the card's lines under `heading`, and return the numbers that they print."""
    lines = re.search(rf"(?s)### {heading}\n.*?```python\n(.*?)```", (artifact / "README.md").read_text())[1]
    python = interpreter(CLIENTS[heading]) if heading in CLIENTS else sys.executable
    result = subprocess.run([python, "-I", "-c", lines], cwd=artifact, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return np.array(re.findall(r"-?\d+\.\d*(?:e[-+]\d+)?", result.stdout), float)


@pytest.mark.parametrize(
    ("model_type", "class_name", "module", "task"),
    [
        ("qwen3", "Qwen3ForCausalLM", "Pooling", "feature-extraction"),
        ("t5", "T5ForConditionalGeneration", "Pooling", "feature-extraction"),
        # It is then refused by its name, which is better than a pass as a generator.
        ("qwen3", "Qwen3ForCausalLM", "WeightedLayerPooling", "feature-extraction"),
        # This reranker reads the logits of "yes" and "no".
        ("qwen3", "Qwen3ForCausalLM", "LogitScore", "text-generation"),
        # A classifier that was trained from an embedder may still have its base's files.
        ("bert", "BertForSequenceClassification", "Pooling", "text-classification"),
    ],
)
def test_a_generator_whose_states_are_pooled_is_an_embedder(tmp_path, model_type, class_name, module, task):
    save_modules(tmp_path, module)
    assert infer_task(save_config(tmp_path, model_type, class_name)) == task


@pytest.mark.parametrize(
    ("model_type", "values", "task"),
    [
        ("bert", ONE_SCORE | SAVED_BY_RELEASE_2, "text-ranking"),
        ("bert", ONE_SCORE | SAVED_BY_RELEASE_2 | REGRESSION, "text-ranking"),
        ("qwen3", ONE_SCORE | SAVED_BY_RELEASE_4, "text-ranking"),
        ("xlm-roberta", ONE_SCORE, "text-ranking"),
        ("bert", ONE_SCORE | REGRESSION, "text-classification"),
        ("bert", {"id2label": {"0": "toxic"}}, "text-classification"),
        ("llama", ONE_SCORE, "text-classification"),
        ("bert", ENTAILMENT | SAVED_BY_RELEASE_2, "text-classification"),
    ],
)
def test_a_cross_encoder_with_one_score_is_a_reranker(tmp_path, model_type, values, task):
    assert infer_task(save_config(tmp_path, model_type, "AnyForSequenceClassification", values)) == task


def test_so_is_one_that_the_library_saves_today(tmp_path):
    write_miniature("bert", "text-ranking", tmp_path / "base")
    model = CrossEncoder(str(tmp_path / "base"), config_kwargs=REGRESSION)
    model.save_pretrained(str(tmp_path / "saved"), create_model_card=False)
    assert infer_task(Checkpoint(tmp_path / "saved", "")) == "text-ranking"


@pytest.mark.parametrize(("rows", "task"), [([PAIR], "text-ranking"), ([PAIR, {"text": "Hi"}], "text-classification")])
def test_with_single_texts_as_inputs_it_stays_a_classifier(tmp_path, rows, task):
    inputs = tmp_path / "inputs.jsonl"
    inputs.write_text("\n".join(map(json.dumps, rows)))
    assert infer_task(save_config(tmp_path, "bert", "BertForSequenceClassification", ONE_SCORE), inputs) == task


def test_a_causal_embedder_passes_and_its_card_embeds_as_the_library_does(tmp_path, store):
    folder = tmp_path / "checkpoint"
    write_miniature("qwen3", "text-generation", folder)
    # As in Qwen3-Embedding: the last token is pooled, and a batch may be padded on the left.
    (folder / "chat_template.jinja").unlink()
    tokenizer = make_tokenizer(pairs=True)
    tokenizer.init_kwargs["padding_side"] = tokenizer.padding_side = "left"
    tokenizer.save_pretrained(folder)
    save_modules(folder, "Pooling", "Normalize")
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 64, "pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    gate.write_matrix(tmp_path, '[models.causal-embedder]\nsource = "checkpoint"\n')
    outcome = gate.run(tmp_path, f"--store={store}", *(() if gate.ALL else ("-k", "test_other_outputs")))
    assert outcome.code == 0, outcome.output
    assert outcome.cells["causal-embedder/onnx"]["task"] == "feature-extraction"
    expected = SentenceTransformer(str(folder), device="cpu").encode(["Hello", "Good morning"])
    np.testing.assert_allclose(run_card(store / "causal-embedder/onnx", "onnxruntime"), expected.ravel(), atol=1e-4)


@pytest.mark.parametrize("kind", ["reranker", "named-classifier", "entailment"] if gate.ALL else ["reranker"])
def test_the_card_of_a_cross_encoder_scores_the_pair(tmp_path, store, kind):
    folder = tmp_path / "checkpoint"
    write_miniature("bert", "text-ranking", folder)
    if kind == "entailment":
        config = transformers.AutoConfig.from_pretrained(folder, num_labels=3, **ENTAILMENT)
        transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    text = f'[models.{kind}]\nsource = "checkpoint"\n'
    if kind == "named-classifier":
        text += 'task = "text-classification"\n'
    # A classifier's budgets hold for a reranker too.
    gate.write_matrix(tmp_path, text + f"[models.{kind}.budgets.onnx]\nmax_kl = 0.01\nmin_top1 = 0.5\n")
    outcome = gate.run(tmp_path, f"--store={store}", "-k", "test_within_budget")
    assert outcome.code == 0, outcome.output
    assert outcome.cells[f"{kind}/onnx"]["task"] == ("text-ranking" if kind == "reranker" else "text-classification")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        expected = model(**tokenizer(*PAIR, return_token_type_ids=True, return_tensors="pt")).logits[0]
    for heading in ("onnxruntime", "optimum") if gate.ALL else ("onnxruntime",):
        np.testing.assert_allclose(run_card(store / kind / "onnx", heading), expected, atol=1e-3, err_msg=heading)
