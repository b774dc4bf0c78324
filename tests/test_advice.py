"""What a run tells its user: which artifact to ship, what a change did, and each cause once."""

import json
import os
import pty
import random
import re
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import transformers

from exportgate.judge.upgrade.drift_examples import in_words
from exportgate.make.target import Job
from exportgate.metrics.fingerprint import OutputFingerprint
from exportgate.miniatures.tokenizer import make_tokenizer
from exportgate.reports.charts import Point, chart
from exportgate.reports.grid import row
from exportgate.reports.recommendation import ranked, recommendation
from exportgate.reports.series import RunValue, Series
from exportgate.run.building import _showing_progress
from exportgate.workers.worker import WorkerLauncher
from tests import gate
from tests.catalogue import surgery
from tests.outcomes import outcomes
from tests.outcomes import scored_cell as cell
from tests.test_sources import edit_weights

TEXTS = ["The ferry leaves at nine.", "Where is my parcel?", "It rained all week in the hills.", "Two coffees, please."]
SLOW = """
import time
from exportgate.plugin import progress
progress._SILENCE_SECONDS = 1

def test_slow(cell, request):
    from exportgate.plugin.state import STATE
    with request.config.stash[STATE].progress.counting("counting sheep" + " and more sheep" * 99, lambda: 3, 9):
        time.sleep(2.2)
"""


def test_the_fastest_that_passed_is_named_with_the_runner_ups_trade():
    cells = [cell("a", "fp32", 90, [20, 21, 20]), cell("b", "int8", 25, [10, 10.4, 10.1])]
    lines = recommendation([*cells, cell("c", "int8", 25, [1, 1, 1], "failed")])
    assert lines[0] == "m: ship b (cosine 0.9993, 25.0 MB, 10.2 ms a request, 2.00x PyTorch's speed)."
    assert all(words in lines[1] for words in ("Runner-up: a", "100% slower", "3.6 times the size"))


def test_noise_names_no_winner_among_equals_and_hides_no_clear_one():
    chance = random.Random(0)

    def first(ratio):
        loads = [chance.uniform(1, 2) for _ in range(6)]
        times = ([each * load * chance.gauss(1, 0.03) for load in loads] for each in (1, ratio))
        return ranked([cell("a", "fp32", 90, next(times)), cell("b", "int8", 25, next(times))])[0].target

    assert Counter(first(1) for _ in range(200))["a"] >= 196
    assert Counter(first(0.8) for _ in range(200))["b"] >= 196
    level = recommendation([cell("a", "int8", 25, [10, 11, 9]), cell("b", "fp32", 90, [11, 10, 9.4])])
    assert (level[0].startswith("m: ship b"), "level in speed" in level[1]) == (True, True)


def test_without_times_it_says_so_and_without_a_pass_it_names_nothing():
    assert "were not timed" in recommendation([cell("a", "fp32", 90), cell("b", "int8", 25)])[2]
    assert recommendation([cell("a", "fp32", 90, status="failed")]) == [
        "m: ship nothing yet, since no artifact passed."
    ]


def test_a_model_that_drifted_too_far_is_not_recommended_on_a_target_that_the_baseline_lacks():
    for status, words in (("failed", "have drifted"), ("inconclusive", "could not be compared")):
        gated = cell("a", "fp32", 90, others=outcomes(test_drift=status))
        assert f"ship nothing yet, since its answers {words}" in recommendation([gated, cell("b", "int8", 25)])[0]


def test_labels_of_points_that_coincide_do_not_cover_each_other():
    points = [Point(x, 1e-6, "", name) for x, name in ((90, "onnx"), (90, "openvino"), (25, "onnx-int8"))]
    heights = {text: y for text, _, y in chart("", "", points, log=True, joined=False).labels}
    assert heights["onnx-int8"] == heights["onnx"] > heights["openvino"] + 11


def test_the_grid_has_the_tasks_own_measure():
    assert row(cell("b", "int8", 25, status="failed")) == ("m", "b", "failed", "cosine 0.9993", "-", "25.0 MB")


def test_an_answer_is_shown_by_its_neighbours_or_its_rank():
    vectors = [OutputFingerprint(name, "", vector=each) for name, each in (("a", "1 0"), ("b", "0 1"), ("c", "1 1"))]
    assert in_words(vectors, 0) == "nearest to: c | b"
    pairs = [
        OutputFingerprint("", score, query=query, score=score) for query, score in (("q", "1"), ("q", "2"), ("r", "3"))
    ]
    assert [in_words(pairs, n) for n in range(3)] == ["rank 2 of 2 (1)", "rank 1 of 2 (2)", "3"]


@pytest.mark.parametrize(
    ("times", "yardsticks", "steps"),
    [
        ([46, 90], None, []),
        ([46, 90, 91], None, [1]),
        ([46, 90, 91, 88], [5, 5.1, 4.9, 5], []),
        ([46, 47, 45, 47], [5, 5.1, 7, 7.1], [2]),
    ],
)
def test_history_goes_by_the_yardstick_and_a_step_needs_a_run_after_it(times, yardsticks, steps):
    infos = [
        {"workload": {}, "weights": n} | ({"yardsticks": yardsticks[n]} if yardsticks else {})
        for n in range(len(times))
    ]
    assert Series("latency_ms", [RunValue("", *pair) for pair in zip(times, infos, strict=True)]).steps() == steps


def test_history_says_how_a_run_ended():
    run = RunValue("", 1, {"status": "failed", "failed": ["test_drift"], "drift": 0.88})
    assert run.ending == "failed (test_drift), drift 0.88"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """An embedder with a store of its own, as a new user has."""
    folder = tmp_path_factory.mktemp("advice")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, vocab_size=384, max_position_embeddings=128, initializer_range=0.2)
    transformers.BertModel(config).save_pretrained(folder / "vectors")
    (tokenizer := make_tokenizer(pairs=True)).model_max_length = 100
    tokenizer.save_pretrained(folder / "vectors")
    (folder / "vectors" / "README.md").write_text("---\nlicense: mit\n---\n# Ours\n")
    (folder / "texts.txt").write_text("\n".join(TEXTS))
    model = '[models.m]\nsource = "vectors"\ninputs = "texts.txt"\nbudgets.onnx.max_drift = 0.01\n'
    gate.write_matrix(folder, 'targets = ["onnx", "onnx-fused"]\n' + model)
    selection = "-k", "within_budget or test_latency[ or test_prompt", "--benchmark-max-time=0.05"
    return folder, gate.run(folder, "--save-baseline=base.json", *selection, timed=True)


def test_a_models_targets_are_timed_in_turns_at_the_users_length(project):
    folder, outcome = project
    length = sorted(len(make_tokenizer(pairs=True)(text)["input_ids"]) for text in TEXTS)[1]
    assert [len(each["in_turns"]["pytorch_ms"]) >= 3 for each in outcome.cells.values()] == [True, True], outcome.output
    for text in (outcome.output, (folder / "reports" / "summary.md").read_text()):
        wanted = (
            "m: ship onnx",
            "x PyTorch",
            f"1 text of {length} tokens (the median of your inputs)",
            "your 4 inputs",
        )
        assert [words for words in wanted if words not in text] == []


def test_the_card_says_what_was_proven_and_cuts_texts_as_the_source_does(project):
    artifact = project[0] / "artifacts" / "m" / "onnx"
    card = (artifact / "README.md").read_text()
    proven, unproven = card.partition("## What was proven")[2].split("## What was not")
    assert ("`test_prompt`" in proven, "`test_edges`" in proven, "`test_edges`" in unproven) == (True, False, True)
    assert all(words in card for words in ('license: "mit"', "| Source | vectors |", "max_length=100"))
    assert json.loads((artifact / "manifest.json").read_bytes())["files"]["README.md"]["bytes"] == len(card.encode())


def test_a_run_leaves_nothing_for_git_to_see_but_the_baseline(project):
    folder = project[0]
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    seen = subprocess.check_output(["git", "status", "--porcelain"], cwd=folder, text=True).split()[1::2]
    assert (set(seen), (folder / ".benchmarks").exists()) == (
        {"base.json", "models.toml", "texts.txt", "vectors/"},
        False,
    )


def test_drift_shows_neighbours_says_how_to_accept_it_and_gc_says_what_stays(project):
    folder = project[0]
    edit_weights(folder / "vectors", lambda weights: weights["embeddings.word_embeddings.weight"].sort(0))
    outcome = gate.run(folder, "--baseline=base.json", "--target=onnx", "-k", "test_drift or test_no_worse")
    message = outcome.check("m/onnx", "test_drift")["message"]
    assert all(words in message for words in ("before: 'nearest to: ", "--save-baseline=FILE")), outcome.output
    page = (folder / "reports" / "index.html").read_text()
    assert all(words in page for words in ("drift: the source", "cosine: the export against its own source"))
    assert page.index("The model answers differently") < page.index("has drifted since") < page.index('id="grid"')
    assert "Largest error by position" not in page
    shown = gate.run(folder, "--dry-run", command=("exportgate", "gc")).output
    assert all(words in shown for words in ("stays  the build behind m/onnx", "unproven build of m/onnx", "answers"))


def test_one_cause_is_reported_once(tmp_path, store, llama_onnx):
    with surgery.operate(llama_onnx, tmp_path / "bent") as patient:
        surgery.sharpen_attention(patient, 2.0)
    with surgery.operate(llama_onnx, tmp_path / "other") as patient:
        patient.wrap(patient.port("logits"), lambda logits: patient.op("Slice", logits, [0], [300], [2]))
        patient.port("logits").shape = type(shape := patient.port("logits").shape)([*shape[:2], 300])
    text = (
        '[models.once]\nminiature = "llama"\ntargets = []\nartifacts = { bent.path = "bent", other.path = "other" }\n'
    )
    outcome = gate.run(gate.write_matrix(tmp_path, text), f"--store={store}")
    assert (outcome.failed("once/other"), len(outcome.failed("once/bent")) > 9) == ({"test_signature"}, True)
    assert (outcome.output.count("\nFAILED "), outcome.output.count("diagnosing")) == (2, 1), outcome.output
    assert "Failing in the same way: test_whole_vocabulary" in outcome.output
    assert (tmp_path / "reports" / "summary.md").read_text().count("###") == 2


@pytest.mark.exports
def test_long_work_has_a_bar_on_a_terminal_and_heartbeats_elsewhere(tmp_path):
    (gate.write_matrix(tmp_path, '[models.m]\nminiature = "llama"\n') / "test_slow.py").write_text(SLOW)
    command, (ours, theirs) = [sys.executable, "-m", "pytest", "test_slow.py"], pty.openpty()
    with subprocess.Popen(command, cwd=tmp_path, stdout=theirs):
        output = subprocess.check_output(command, cwd=tmp_path, text=True)
        assert re.search(r"\ncounting sheep and [a-z ]+\.\.\.: 3 of 9 \(\d+ s\)\n", output)
    assert b"| 3/9 [" in os.read(ours, 100_000)
    for descriptor in (ours, theirs):
        os.close(descriptor)


def test_a_long_export_says_which_step_it_has_reached(tmp_path):
    shown = []
    launcher = WorkerLauncher(tmp_path / "log", timeout=9, tell=print, heartbeat=shown.append)
    job = SimpleNamespace(progress=tmp_path / "progress")
    with _showing_progress(launcher, job) as showing:
        Job.tell(job, "measuring sensitivity, input 7")
        showing.heartbeat("still exporting")
    assert shown == ["still exporting: measuring sensitivity, input 7"]


@pytest.mark.exports
@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["run", "--collect-only", "-qq"]])
def test_help_and_collection_import_no_model_library_and_the_help_is_ours_alone(tmp_path, arguments):
    gate.write_matrix(tmp_path, '[models.m]\nsource = "a/b"\n')
    command = [sys.executable, "-X", "importtime", "-m", "exportgate", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert ("pytest" in imported, imported & {"torch", "transformers", "onnxruntime"}) == (True, set())
    assert len(result.stdout.splitlines()) < 60
    assert ("--reuse-verdicts" in result.stdout) == (arguments == ["run", "--help"])


def test_the_listing_says_when_a_checkpoint_needs_timm(tmp_path):
    (tmp_path / "net").mkdir()
    (tmp_path / "net" / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
    gate.write_matrix(tmp_path, '[models.a]\nsource = "net"\n[models.b]\nsource = "timm/resnet18.a1_in1k"\n')
    assert gate.run(tmp_path, command=("exportgate", "list")).output.count("pip install 'timm") == 2
