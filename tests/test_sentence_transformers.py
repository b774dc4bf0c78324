"""`sentence_embedding` is what the library's `encode` gives: in the reference, in our exports, and in their scores."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from exportgate.core.errors import GateError
from exportgate.miniatures.tokenizer import make_tokenizer
from exportgate.models.pytorch.loading import load_model
from exportgate.pipelines.probe import Probe
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS
from exportgate.tasks.heads.sentence_modules import SentenceModules
from tests import gate
from tests.catalogue import surgery

TASK, WIDTH = TASKS["feature-extraction"], 32
TEXTS = ["The Ferry leaves at noon.", "Tea", "Grown giraffes stand about five metres tall. " * 4]
PROMPTS = {"prompts": {"query": "Query: ", "document": "A passage: "}, "default_prompt_name": "query"}
MODES = modules.Pooling.POOLING_MODES


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, vocab_size=384, max_position_embeddings=128, initializer_range=0.2)
    transformers.BertModel(config).save_pretrained(folder := tmp_path_factory.mktemp("bert"))
    make_tokenizer(pairs=True).save_pretrained(folder)
    return folder


def save(bert, folder, mode="mean", later=(), include_prompt=True, safe=True, lower=False, **settings):
    text = {"modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}}
    first = modules.Transformer(str(bert), **text, module_output_name="token_embeddings", max_seq_length=60)
    chain = [first, modules.Pooling(WIDTH, mode, include_prompt), *later]
    SentenceTransformer(modules=chain, **settings).save(str(folder), create_model_card=False, safe_serialization=safe)
    edit(folder / "sentence_bert_config.json", {"do_lower_case": True, "max_seq_length": 40} if lower else {})
    return folder


def edit(file, values):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | values))


def layers(width=WIDTH):
    torch.manual_seed(1)
    norm = modules.LayerNorm(24)
    norm.norm.weight.data += torch.rand(24)
    last = modules.Dense(48, 24, bias=False, activation_function=None, use_residual=True)
    return [modules.Dense(width, 48), modules.Dropout(0.5), last, norm, modules.Normalize()]


def feeds(folder, left=False):
    """The texts as the gate feeds them."""
    (own := folder.parent / "texts.txt").write_text("\n".join(TEXTS))
    checkpoint = Checkpoint(folder, "")
    model = load_model(TASK, checkpoint, whole=True)
    samples = TASK.modality.read(checkpoint, model, TASK.pipeline, own)
    return model, TASK.modality.feeds(Probe("", samples.own, left=left), checkpoint, own, 0), samples.notes


def encoded(folder):
    return SentenceTransformer(str(folder), device="cpu").encode([text.strip() for text in TEXTS])


CASES = {
    "every mode": {"mode": MODES[::-1]},
    "every mode after a prompt": {"mode": MODES, **PROMPTS},
    "every mode without the prompt": {"mode": MODES, "include_prompt": False, **PROMPTS},
    "layers": {"mode": "cls", "later": layers()},
    "pickled layers, cut short": {"later": layers(), "safe": False, "truncate_dim": 16},
    "lower case": {"lower": True, "include_prompt": False, **PROMPTS},
}


@pytest.mark.exports
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_the_reference_embeds_as_the_library_does(bert, tmp_path, case):
    folder = save(bert, tmp_path / "model", **CASES[case])
    (model, given, notes), right = feeds(folder), encoded(folder)
    outputs = model(**{name: torch.from_numpy(value) for name, value in given.items()})
    np.testing.assert_allclose(outputs["sentence_embedding"], right, atol=1e-5)
    states, mask = outputs["last_hidden_state"], torch.from_numpy(given["attention_mask"])
    np.testing.assert_allclose(SentenceModules.read(folder).embed(states.numpy(), mask.numpy()), right, atol=1e-5)
    shifted = [
        torch.stack([row.roll(int((real == 0).sum()), 0) for row, real in zip(each, mask, strict=True)])
        for each in (states, mask)
    ]
    np.testing.assert_allclose(model.sentence(*shifted), right, atol=1e-5)
    assert f"1 of your inputs cut to max_seq_length = {40 if case == 'lower case' else 60}" in notes


def test_the_flags_of_older_folders_are_joined_in_the_librarys_order(bert, tmp_path):
    folder = save(bert, tmp_path / "model")
    flags = {f"pooling_mode_{flag}": True for flag in ("lasttoken", "weightedmean_tokens", "cls_token", "max_tokens")}
    old = {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": False, **flags}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(old))
    model, given, _ = feeds(folder)
    found = model(**{name: torch.from_numpy(value) for name, value in given.items()})["sentence_embedding"]
    np.testing.assert_allclose(found.detach(), encoded(folder), atol=1e-5)


def retype(folder, place, name):
    listed = json.loads((folder / "modules.json").read_bytes())
    listed[place]["type"] = name
    (folder / "modules.json").write_text(json.dumps(listed))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda at: retype(at, 2, "sentence_transformers.models.LSTM"), "Module 2 .* is sentence_transformers.*LSTM"),
        (lambda at: retype(at, 2, "theirs.Dense"), r"is theirs\.Dense, which is not supported"),
        (lambda at: retype(at, 1, "sentence_transformers.models.Dense"), "Module 1 .*Dense, which is not supported"),
        (lambda at: edit(at / "2_Dense/config.json", {"module_input_name": "token_embeddings"}), "on token_embeddings"),
        (lambda at: edit(at / "2_Dense/config.json", {"activation_function": "theirs.Tanh"}), "theirs.Tanh, is not"),
        (lambda at: edit(at / "1_Pooling/config.json", {"pooling_mode": "median"}), "has the pooling 'median'"),
        (lambda at: shutil.rmtree(at / "2_Dense"), "lists 2_Dense, which has no config.json"),
        (lambda at: (at / "2_Dense/model.safetensors").write_text("cut"), "Cannot load the Dense module"),
        (lambda at: (at / "modules.json").write_text("[1]"), "is not a list of modules"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(whole, tmp_path, spoil, message):
    spoil(folder := shutil.copytree(whole, tmp_path / "model"))
    with pytest.raises(GateError, match=message):
        feeds(folder)


TARGETS = ["onnx", "onnx-int8", "openvino"]
TARGETS += ["onnx-fp16", "onnx-fused", "onnx-int4", "onnx-int8-dynamic", "openvino-int8", "safetensors"] * gate.ALL


@pytest.fixture(scope="module")
def whole(bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentences") / "whole"
    return save(bert, folder, MODES, layers(len(MODES) * WIDTH), include_prompt=False, **PROMPTS)


@pytest.fixture(scope="module")
def exported(whole, store):
    selection = "test_other_outputs or test_within_budget or (onnx] and (test_weights_match or test_tokenizer))"
    arguments = "--model=whole", f"--store={store}", *(f"--target={name}" for name in TARGETS)
    return gate.run(whole.parent, *arguments, *([] if gate.ALL else ["-k", selection]))


@pytest.mark.parametrize("target", TARGETS)
def test_each_export_has_the_embedding_and_is_held_to_it(exported, target):
    assert exported.cells[f"whole/{target}"]["status"] == "passed", exported.output
    status = exported.check(f"whole/{target}", "test_other_outputs")["status"]
    assert status == ("skipped" if target == "safetensors" else "passed")


def test_the_graph_and_the_folder_embed_as_the_library_does(exported, whole, store):
    folder, right = store / "whole" / "onnx", encoded(whole)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    assert [output.name for output in session.get_outputs()] == ["last_hidden_state", "sentence_embedding"]
    np.testing.assert_allclose(session.run(None, feeds(whole)[1])[1], right, atol=1e-5)
    inner = [file.relative_to(whole) for file in whole.glob("*/*")]
    assert [name for name in inner if (folder / name).read_bytes() != (whole / name).read_bytes()] == []


def test_a_wrong_dense_layer_fails_the_output_the_scores_and_the_weights(exported, whole, store, tmp_path):
    """Its states are right, which is all that pooling them would see."""
    with surgery.operate((store / "whole" / "onnx").resolve(), tmp_path / "rows") as patient:
        (weight,) = (each for name, each in patient.graph.initializers.items() if "2_Dense.linear.weight" in name)
        patient.edit_weight(weight, lambda values: np.where(np.arange(len(values))[:, None] % 8, values, -values))
    edit(tmp_path / "rows" / "2_Dense" / "config.json", {"activation_function": "torch.nn.ReLU"})
    checks = {"test_other_outputs", "test_within_budget", "test_weights_match", "test_tokenizer"}
    arguments = f"--model={whole}", "--artifact=rows", f"--store={store}", "--no-diagnosis"
    outcome = gate.run(tmp_path, *arguments, "-k", " or ".join([*checks, "test_prompt"]))
    assert outcome.failed("whole/external") == checks
    assert "2_Dense/linear.weight" in outcome.check("whole/external", "test_weights_match")["message"]


def test_a_baseline_gates_the_embedding_and_one_of_pooled_states_cannot(bert, tmp_path, store):
    def run(*arguments):
        text = '[models.m]\nsource = "model"\ntargets = ["safetensors"]\nbudgets.safetensors.max_drift = 1e-4\n'
        return gate.run(gate.write_matrix(tmp_path, text), f"--store={store}", *arguments)

    folder = save(bert, tmp_path / "model", MODES, layers(len(MODES) * WIDTH))
    assert run("-k", "test_signature", "--save-baseline=new.json").code == 0
    # The first release had no digest of the modules, and its vectors are of other states.
    old = json.loads((tmp_path / "new.json").read_bytes()) | {"format": 1}
    entry = old["cells"]["m/safetensors"]
    entry["scores"] = {"natural": entry["scores"]["builtin"]["values"]}
    for part in ("tensors", "settings", "modules"):
        del entry["provenance"][part]
    (tmp_path / "old.json").write_text(json.dumps(old))

    edit(folder / "2_Dense/config.json", {"activation_function": "torch.nn.ReLU"})
    outcome = run("-k", "test_drift", "--baseline=new.json")
    assert outcome.failed("m/safetensors") == {"test_drift"}
    assert outcome.cells["m/safetensors"]["changes"][0] == "modules"
    outcome = run("-k", "test_drift or test_same_signature", "--baseline=old.json")
    assert (outcome.code, outcome.check("m/safetensors", "test_drift")["inconclusive"]) == (5, True), outcome.output
