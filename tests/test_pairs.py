"""Pairs of texts: read as people save them, cut as a tokenizer would, and watched where a change can be seen."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from exportgate.core.digests import value_digest
from exportgate.core.errors import GateError
from exportgate.inputs.files import read_texts
from exportgate.metrics.fingerprint import OutputFingerprint, drift, misordered
from exportgate.miniatures.tokenizer import BOS, EOS, VOCABULARY, make_tokenizer
from exportgate.models.graph.recording import class_logits
from exportgate.sources import pretrained
from exportgate.tasks import TASKS
from tests import gate

PAIRS = [("how tall is a giraffe", "About five metres."), ("how tall is a giraffe", "The ferry leaves at noon.")]
LINES = "".join(json.dumps({"id": 1, "text": text, "text_pair": pair}) + "\n" for text, pair in PAIRS)


def saved(folder, name, text):
    (folder / name).write_text(text, "utf-8")
    return folder / name


@pytest.mark.parametrize(
    ("name", "text", "pairs", "inputs", "unused"),
    [
        ("a.jsonl", '{"text": "q", "text_pair": "p"}\n["r", "s"]\n"t"', "possible", ["qp", "rs", "t"], None),
        ("a.jsonl", '{"Query": "q", "passages": ["p", "r"], "label": 0}', "possible", ["qp", "qr"], "label"),
        (
            "a.jsonl",
            '{"question": "q", "context": "p"}\n{"premise": "r", "hypothesis": "s"}',
            "possible",
            ["qp", "rs"],
            None,
        ),
        ("a.tsv", "\tsentence1\tsentence2\n0\tq\tp\n1\tr\t\n", "possible", ["qp", "r"], "column 1"),
        ("a.csv", "query,text\nq,p\n", "expected", ["qp"], None),
        ("a.csv", "query,text\nq,p\n", "possible", ["p"], "query"),
        ("a.jsonl", '{"query": 7, "text": "p", "a\\u001b": 1}', "expected", ["p"], "query; 'a\\x1b'"),
        ("a.jsonl", '["q", "p"]\n{"text": "r", "text_pair": 3}', "possible", ["qp", "r"], "text_pair in some rows"),
        ("a.csv", "text,text_pair\nq,p\n", "never", ["q"], "text_pair (this model takes no pairs)"),
    ],
)
def test_each_field_is_read_or_named(tmp_path, name, text, pairs, inputs, unused):
    found = read_texts(saved(tmp_path, name, text), pairs)
    assert found.inputs == list(map(tuple, inputs))
    assert found.notes == ((f"not used from {name}: {unused}",) if unused else ())


def test_a_model_that_takes_no_pairs_refuses_a_file_that_has_nothing_else(tmp_path):
    with pytest.raises(GateError, match=r"line 1: there is no text.*takes no pairs"):
        read_texts(saved(tmp_path, "a.jsonl", '{"query": "q", "passage": "p"}'))


def small(kind="bert", labels=("LABEL_0",)):
    """A classifier and its tokenizer. RoBERTa has two separators between the texts, and no token types."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, initializer_range=0.3, **sizes)
    config.id2label, tokenizer = dict(enumerate(labels)), make_tokenizer(pairs=True)
    if kind == "roberta":
        config.type_vocab_size = 1
        frame = tokenizers.processors.RobertaProcessing(("<eos>", EOS), ("<bos>", BOS), add_prefix_space=False)
        tokenizer.backend_tokenizer.post_processor = frame
    return transformers.AutoModelForSequenceClassification.from_config(config), tokenizer


@pytest.fixture
def samples(tmp_path, monkeypatch):
    def read(model, tokenizer, text=None, task="text-classification"):
        monkeypatch.setattr(pretrained, "load_tokenizer", lambda *_: tokenizer)
        own, checkpoint = (
            text and saved(tmp_path, "a.jsonl", text),
            SimpleNamespace(folder=tmp_path, trust_remote_code=False, prompts=()),
        )
        return TASKS[task].modality.read(checkpoint, model, TASKS[task].pipeline, own)

    return read


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_a_long_pair_is_cut_as_its_tokenizer_cuts_it(samples, kind):
    model, tokenizer = small(kind)
    pairs = [("0123456789abcdefg"[:n], "ZYXWVUTSRQPONMLKJ"[:m]) for n in (1, 4, 9, 10, 17) for m in (1, 4, 9, 17)]
    for pair, item in zip(pairs, samples(model, tokenizer, "\n".join(map(json.dumps, pairs))).own, strict=True):
        for length in range(6, 40):
            right = tokenizer(*pair, truncation=True, max_length=length, return_token_type_ids=True)
            assert list(item.cut(length).ids) == right["input_ids"], (pair, length)
            assert item.cut(length).second == (right["token_type_ids"].index(1) if kind == "bert" else 0)


@pytest.mark.parametrize(
    ("labels", "text", "ranked"),
    [
        (["score"], '"single"', 36),
        (["contradiction", "neutral", "entailment"], '"single"', 36),
        (["LABEL_0", "LABEL_1"], None, 36),
        (["LABEL_0", "LABEL_1"], '"single"', 0),
        (["sad", "glad"], None, 0),
        (["sad", "glad"], LINES, 36),
    ],
)
def test_a_classifier_that_may_take_pairs_gets_built_in_ones(samples, labels, text, ranked):
    assert len(samples(*small(labels=labels), text).ranked) == ranked


def test_an_embedder_gets_both_texts_apart(samples):
    found = samples(*small(), LINES, "feature-extraction")
    assert [item.label for item in found.own] == [*PAIRS[0], PAIRS[1][1]]
    assert found.notes == ("not used from a.jsonl: id", "the two texts of each pair are embedded apart")


@pytest.mark.parametrize(
    ("problem", "before", "after", "shift"),
    [
        (None, [12], [12], 0),
        (None, [12], [9], 3),
        (None, [-9, 9], [-8, 7], 3),
        (None, [-9, 9], [-7, 11], 0),
        ("multi_label_classification", [-9, 9], [-7, 11], 2),
    ],
)
def test_drift_sees_a_change_in_a_confident_answer(tmp_path, problem, before, after, shift):
    task, checkpoint = TASKS["text-classification"], SimpleNamespace(folder=tmp_path)
    saved(tmp_path, "config.json", json.dumps({"problem_type": problem}))
    answers = (class_logits("logits", np.array([logits]), 1) for logits in (before, after))
    old, new = (task.head.fingerprint(SimpleNamespace(labels=()), checkpoint, "", each) for each in answers)
    assert drift(old, new) == pytest.approx(math.tanh(shift / 4))
    assert drift(OutputFingerprint("", "", old.odds), new) == 0


@pytest.mark.parametrize(
    ("found", "lost"),
    [([3, 2, 1, 0], 0), ([3, 2, 0, 1], 0), ([2, 3, 1, 0], 5 / 59.9), ([0, 1, 2, 3], 1), ([math.nan] * 4, 1)],
)
def test_passages_out_of_order_count_by_their_gap_and_near_ties_do_not(found, lost):
    assert misordered("qqqqr", [8, 3, -8.2, -8.25, 0], [*found, 9]) == pytest.approx(lost, abs=1e-3)
    assert misordered(["q", "r", "", ""], [1, 2, 3, 4], found) is None
    assert misordered("qqqq", [2, 2, 2, 2], found) is None


def test_a_reranker_that_lost_its_second_segment_fails_the_upgrade(tmp_path, store):
    model, tokenizer = small()
    entry = '[models.{}]\nsource = "model"\ntask = "text-classification"\nbudgets.onnx.max_drift = 0.01\n'
    gate.write_matrix(tmp_path, f'targets = ["onnx"]\n{entry.format("none")}{entry.format("own")}inputs = "a.jsonl"\n')
    saved(tmp_path, "a.jsonl", LINES)
    tokenizer.save_pretrained(tmp_path / "model")
    model.save_pretrained(tmp_path / "model")

    def run(option, checks="test_drift or test_no_worse"):
        return gate.run(tmp_path, f"--store={store}", option, "-k", checks)

    first = run("--save-baseline=new.json", "within_budget")
    assert first.code == 0, first.output
    assert first.check("none/onnx", "test_within_budget")["metrics"]["rank_agreement"] == 1
    assert first.check("own/onnx", "test_own_inputs_within_budget")["metrics"]["rank_agreement"] == 1
    assert "not used from a.jsonl: id" in first.cells["own/onnx"]["notes"]

    # The first release kept only the odds of single texts, and for the user's pairs, those of the first text.
    stored, text = json.loads((tmp_path / "new.json").read_bytes()), PAIRS[0][0]
    none, own = stored["cells"]["none/onnx"], stored["cells"]["own/onnx"]
    yes = model.eval()(torch.tensor([tokenizer(text)["input_ids"]])).logits.sigmoid().item()
    odds = " ".join(f"{id}:{p:.3f}" for p, id in sorted([(yes, 1), (1 - yes, 0)], reverse=True))
    singles = [
        {k: each[k] for k in ("id", "input", "says", "odds")} for each in stored["answers"][none["answers"]][:12]
    ]
    first_texts = [{"id": value_digest(text)[:8], "input": text, "says": "", "odds": odds}] * 2
    stored |= {"format": 1, "answers": {none["answers"]: singles, own["answers"]: first_texts}}
    none["scores"] = {"natural": none["scores"]["builtin"]["values"]}
    own["scores"] = {**none["scores"], "own": none["scores"]["natural"]}
    for entry in (none, own):
        del entry["provenance"]["tensors"], entry["provenance"]["settings"]
    saved(tmp_path, "old.json", json.dumps(stored))
    old = run("--baseline=old.json")
    assert old.code == 0, old.output
    assert [old.check(cell, "test_drift")["metrics"]["drift"] for cell in old.cells] == [0, 0]

    segments = model.bert.embeddings.token_type_embeddings.weight.data
    segments[1] = segments[0]
    model.save_pretrained(tmp_path / "model")
    ruined = run("--baseline=new.json")
    assert [ruined.failed(cell) for cell in ("none/onnx", "own/onnx")] == [{"test_drift"}] * 2, ruined.output
    assert "the order of passages drifted" in ruined.output
    unknown = run("--baseline=old.json")
    assert (unknown.code, "Save the baseline again from the model as it was" in unknown.output) == (5, True)
    assert [unknown.check(cell, "test_drift")["inconclusive"] for cell in unknown.cells] == [True, True]
