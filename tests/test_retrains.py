"""Whole runs that score a model against labels, and gate its retrains on that."""

import json
import shutil

import pytest
import transformers

from tests import gate
from tests.tickets import ROWS, write_rows, write_versions

OWN, SCORE, DRIFT = "test_own_inputs_within_budget", "test_no_score_drop", "test_drift"
# By model: the retrain that replaces it, its inputs before and after that, its budgets, and what must fail.
RETRAINS = {
    "better": ("confident", "all.csv", "edited.csv", "", set()),
    "worse": ("forgetful", "all.csv", "all.csv", "", {SCORE}),
    "unlabelled-same": ("confident", "texts.csv", "texts.csv", "", set()),
    "unlabelled-worse": ("forgetful", "texts.csv", "texts.csv", "", {DRIFT}),
    "labelled-later": ("forgetful", "texts.csv", "all.csv", "min_accuracy = 0.97", {SCORE, OWN}),
    "half-labelled": ("forgetful", "half.csv", "half.csv", "", {DRIFT}),
    "drift-set": ("confident", "all.csv", "all.csv", "max_drift = 0.05", {DRIFT}),
    "trimmed": ("forgetful", "all.csv", "trimmed.csv", "", set()),
}


def write_matrix(folder, retrained):
    text = 'targets = ["safetensors"]\n'
    for name, (version, before, after, budgets, _) in RETRAINS.items():
        text += f'[models.{name}]\nsource = "{version if retrained else "first"}"\n'
        text += f'inputs = "{after if retrained else before}"\nbudgets.safetensors = {{ {budgets * retrained} }}\n'
    return gate.write_matrix(folder, text)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_versions(tmp_path_factory.mktemp("retrains"))
    write_rows(folder / "all.csv")
    write_rows(folder / "texts.csv", header=["text"])
    write_rows(folder / "edited.csv", [("hello fee fee", "money"), *ROWS[10:]])
    write_rows(folder / "half.csv", [*ROWS[:100], *((text, "") for text, _ in ROWS[100:])])
    # Without the class that broke.
    write_rows(folder / "trimmed.csv", ROWS[:120])
    # Saving it again after a call with padding writes other bytes.
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "confident")
    tokenizer(["hello", "hello again"], padding=True, truncation=True)
    tokenizer.save_pretrained(folder / "confident")
    return folder


@pytest.fixture(scope="module")
def gated(folder, store):
    saving = gate.run(write_matrix(folder, False), f"--store={store}", "--save-baseline=base.json", "-k", "test_valid")
    assert saving.code == 0, saving.output
    selection = f"{OWN} or {SCORE} or {DRIFT} or test_no_worse"
    return gate.run(write_matrix(folder, True), f"--store={store}", "--baseline=base.json", "-k", selection)


@pytest.mark.parametrize("name", RETRAINS)
def test_the_verdict(gated, name):
    cell = f"{name}/safetensors"
    assert gated.failed(cell) == RETRAINS[name][-1], gated.output
    unproven = [gate.name_of(check) for check in gated.cells[cell]["checks"] if check["outcome"] == "inconclusive"]
    assert unproven == ([SCORE] if name == "trimmed" else []), gated.output


def test_a_failure_names_the_class_and_its_rows(gated):
    check = gated.check("worse/safetensors", SCORE)
    assert "Recall of 'post' fell from 18 to 0 of 18" in check["message"]
    assert "all.csv, line 122, labelled post: post (" in check["message"]
    assert (check["metrics"]["right_to_wrong"], check["metrics"]["wrong_to_right"]) == (18, 0)
    assert "given the class 'post', 18 no longer are" in gated.check("unlabelled-worse/safetensors", DRIFT)["message"]
    assert "worse: ship nothing yet, since it does worse on your labels" in gated.output


def test_every_input_is_compared_and_the_output_says_how_many(gated):
    assert "Compared on all 138 of your inputs: 18 of 138 answers changed." in gated.output
    assert "Compared on 128 of your 129 inputs (10 of the baseline's have gone)" in gated.output


def test_accuracy_is_the_headline(gated, folder, store):
    found = gated.check("worse/safetensors", OWN)["metrics"]
    assert (found["accuracy"], found["reference_accuracy"]) == pytest.approx((120 / 138, 120 / 138))
    assert "better: ship safetensors (accuracy 1 (source 1), " in gated.output
    summary = (folder / "reports" / "summary.md").read_text()
    assert "| worse on 138 labelled inputs | baseline | source | as safetensors |" in summary
    assert "| recall of post | 18 of 18 | 0 of 18 |" in summary
    assert "0 of 18 (0.00 to 0.18)" in (folder / "reports" / "index.html").read_text()
    assert "| Against labels | accuracy 1 (source 1), on" in (store / "better/safetensors/README.md").read_text()


def test_only_the_page_quotes_a_row(gated, folder):
    published = [(folder / name).read_text() for name in ("base.json", "reports/summary.md", "reports/index.html")]
    assert ["hello parcel again" in text for text in published] == [False, False, True]
    assert json.loads(published[0])["cells"]["worse/safetensors"]["labels"]["recall"]["post"] == "18 of 18"


def test_a_tokenizer_that_was_saved_again_has_not_changed(gated, folder):
    assert (folder / "first/tokenizer.json").read_bytes() != (folder / "confident/tokenizer.json").read_bytes()
    assert gated.cells["better/safetensors"]["changes"] == ["weights", "inputs", "source first -> confident"]


TEXT = "The ferry left the harbour at noon, and the gulls went with it as far as the lighthouse. "
SEARCHES = [{"query": f"ferry {n}", "positive": f"ferry {n}", "negative": [f"gull {n}", "rain"]} for n in range(6)]
# By model: its miniature and task, its rows, and its headline.
TASKS = {
    "tagger": ("bert", "token-classification", [{"tokens": ["Ada", "left"], "ner_tags": [1, 0]}], "f1"),
    "questions": (
        "distilbert",
        "question-answering",
        [{"question": "When?", "context": TEXT, "answers": {"text": ["noon"]}}],
        "f1",
    ),
    "reranker": ("bert", "text-ranking", SEARCHES, "ndcg_at_10"),
    "embedder": ("bert", "feature-extraction", SEARCHES, "ndcg_at_10"),
    "prefixed": ("bert", "feature-extraction", SEARCHES, "ndcg_at_10"),
    "replies": ("llama", "text-generation", [{"question": "Two and two?", "answer": 4}], "exact_match"),
    "text": ("llama", "text-generation", [{"text": f"{n} {TEXT * 3}"} for n in range(8)], "perplexity"),
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory, store):
    folder, text = tmp_path_factory.mktemp("tasks"), 'targets = ["safetensors"]\n'
    for name, (miniature, task, rows, _) in TASKS.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        text += f'[models.{name}]\nminiature = "{miniature}"\ntask = "{task}"\ninputs = "{name}.jsonl"\n'
        if name == "prefixed":
            text += f'prompts = {{ query = "{TEXT}", document = "passage: " }}\n'
    arguments = gate.write_matrix(folder, text), f"--store={store}", "-k"
    saving = gate.run(*arguments, "test_valid", "--save-baseline=base.json")
    assert saving.code == 0, saving.output
    return gate.run(*arguments, f"{OWN} or {SCORE}", "--baseline=base.json")


@pytest.mark.parametrize("name", TASKS)
def test_each_task_is_scored_for_the_baseline_the_source_and_the_artifact(tasks, name):
    cell, headline = f"{name}/safetensors", TASKS[name][-1]
    assert tasks.cells[cell]["status"] == "passed", tasks.output
    found = tasks.check(cell, OWN)["metrics"] | tasks.check(cell, SCORE)["metrics"]
    assert found[headline] == found[f"reference_{headline}"] == found[f"baseline_{headline}"]
    assert not [note for note in tasks.cells[cell]["notes"] if "not used" in note]


def test_a_querys_own_text_is_nearest_unless_it_has_another_prefix(tasks):
    plain, prefixed = (tasks.check(f"{name}/safetensors", OWN)["metrics"] for name in ("embedder", "prefixed"))
    assert (plain["ndcg_at_10"], prefixed["ndcg_at_10"] < 1) == (1, True)


def test_perplexity_is_that_of_transformers(tasks, llama_checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama_checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama_checkpoint)
    ids = tokenizer([row["text"] for row in TASKS["text"][2]], return_tensors="pt")["input_ids"]
    right = model(ids, labels=ids).loss.exp().item()
    assert tasks.check("text/safetensors", OWN)["metrics"]["perplexity"] == pytest.approx(right, rel=1e-4)


def test_a_budget_with_nothing_to_measure_is_an_error(folder, store, tmp_path):
    shutil.copytree(folder / "first", tmp_path / "first")
    write_rows(tmp_path / "texts.csv", ROWS[:3], header=["text"])
    entry = '[models.m]\nsource = "first"\ntargets = ["safetensors"]\nbudgets.safetensors.min_accuracy = 0.5\n'
    outcome = gate.run(gate.write_matrix(tmp_path, entry + 'inputs = "texts.csv"'), f"--store={store}", "-k", OWN)
    assert (outcome.code, "min_accuracy needs labels" in outcome.output) == (1, True), outcome.output
    outcome = gate.run(gate.write_matrix(tmp_path, entry), f"--store={store}", "-k", "test_valid")
    assert (outcome.code, "min_accuracy is measured on your own inputs" in outcome.output) == (4, True), outcome.output
