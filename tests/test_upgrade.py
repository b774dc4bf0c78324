"""Budgets on time, baselines, history and the report, on one team's matrix as it changes."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from xml.etree import ElementTree

import pytest

from tests import gate
from tests.test_sources import edit_weights

PROMPT = "<img src=x onerror=alert(1)> | `ticks` & </pre>"
SELECTED = "test_signature or test_within_budget or test_latency[ or test_size or upgrade"
WORKLOAD = "workload = { prompt_tokens = 8, new_tokens = 3 }\n"


REGRESSIONS = [
    ("slowed/slow", "test_no_slowdown", "rounds, interleaved"),
    ("tuned/onnx", "test_drift", "These moved most"),
    ("unwatched/onnx", "test_drift", "the default max_drift"),
    ("reshaped/t", "test_same_signature", "have gained past_key_values.N.key float16"),
    ("coarser/q", "test_no_worse", "max_loss_growth is 1"),
    ("unbudgeted/onnx", "test_nothing_gone", "test_size passed in the baseline"),
    ("dropped/onnx", "test_nothing_gone", "has gone from the matrix"),
    ("bumped/onnx", "test_no_slowdown", "against stored times, which is weaker"),
]
TOO_SLOW = {
    "over/slow": {"test_latency", "test_memory", "test_speedup"},
    "uncached/wasteful": {"test_cache_saves_time"},
    "narrow/one-row": {"test_other_sizes"},
}


def matrix(**changes):
    parts = {
        "slowed": 'source = "tiny"\ntargets = ["slow"]\n[targets.slow]\nbase = "paused"\nms = 2',
        "tuned": 'source = "tuned"\ninputs = "prompts.txt"\nbudgets.onnx = { max_drift = 0.02, max_slowdown = 9 }',
        "reshaped": 'miniature = "llama"\ntargets = ["t"]\n[targets.t]\nbase = "onnx"',
        "coarser": 'miniature = "llama"\ntargets = ["q"]\n[targets.q]\nbase = "onnx-int8"',
        "unbudgeted": 'miniature = "llama"\nbudgets.onnx.size_mb = 9',
        "dropped": 'miniature = "llama"',
        "steady": 'source = "tiny"',
        "bumped": 'source = "tiny"',
        "moved": 'source = "tiny"',
        "unwatched": 'source = "tuned"\nbudgets.onnx.max_slowdown = 9',
    }
    return WORKLOAD + "".join(f"[models.{name}]\n{text}\n" for name, text in (parts | changes).items() if text)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, llama_checkpoint):
    folder = tmp_path_factory.mktemp("upgrade")
    for name in ("tiny", "tuned"):
        shutil.copytree(llama_checkpoint, folder / name)
    (folder / "prompts.txt").write_text(f"{PROMPT}\nA plain prompt\n")
    gate.use_backends(folder, "tests.slow_backends")
    return folder


def run(folder, store, *arguments, **options):
    return gate.run(folder, f"--store={store}", "--benchmark-max-time=0.05", *arguments, timed=True, **options)


@pytest.fixture(scope="module")
def saved(folder, store):
    gate.write_matrix(folder, matrix())
    outcome = run(folder, store, "--save-baseline=base.json", "--benchmark-autosave", "-k", SELECTED)
    assert outcome.code == 0, outcome.output
    stored = json.loads((folder / "base.json").read_bytes())
    for name in ("bumped", "moved"):
        stored["cells"][f"{name}/onnx"]["provenance"]["libraries"]["onnxruntime"] = "1.0.0"
    stored["cells"]["bumped/onnx"]["times"]["ms"] = {"first_token_ms": 1e-4, "decode_ms": 1e-4}
    stored["cells"]["moved/onnx"]["times"]["hardware"] = "another CPU"
    stored["cells"]["moved/onnx"]["times"]["yardsticks"] = {"first_token_ms": 1e-4, "decode_ms": 1e-4}
    # Its old artifact is then nowhere to be found, as on a fresh runner.
    stored["cells"]["unwatched/onnx"]["provenance"]["files"] = "elsewhere"
    (folder / "base.json").write_text(json.dumps(stored))
    return stored


@pytest.fixture(scope="module")
def gated(folder, store, saved):
    edit_weights(folder / "tuned", lambda weights: weights["model.norm.weight"].fill(2))
    # So that it has to be rebuilt from its recorded options.
    shutil.rmtree(store / ".store" / "objects" / saved["cells"]["slowed/slow"]["artifact"]["key"])
    changes = {
        "slowed": 'source = "tiny"\ntargets = ["slow"]\n[targets.slow]\nbase = "paused"\nms = 40',
        "reshaped": 'miniature = "llama"\ntargets = ["t"]\n[targets.t]\nbase = "onnx-fp16"',
        "coarser": 'miniature = "llama"\ntargets = ["q"]\n[targets.q]\nbase = "onnx-int4"',
        "unbudgeted": 'miniature = "llama"',
        "dropped": None,
        "new": 'miniature = "llama"',
    }
    gate.write_matrix(folder, matrix(**changes))
    arguments = ["--baseline=base.json", "--save-baseline=base.json", "--junitxml=junit.xml", "--benchmark-autosave"]
    selection = "upgrade or (test_latency[ and (slowed or new))"
    outcome = run(folder, store, *arguments, "--benchmark-compare", "-k", selection)
    shutil.copytree(folder / "reports", folder / "gated")
    return outcome


@pytest.mark.parametrize(("cell", "check", "message"), REGRESSIONS)
def test_each_kind_of_regression_fails_its_own_check(gated, cell, check, message):
    assert check in gated.failed(cell), gated.output
    assert message in gated.check(cell, check)["message"]
    assert gated.failed(cell) <= {check, *(["test_no_worse"] if cell == "reshaped/t" else [])}


def test_what_has_not_changed_passes_and_what_has_is_named(gated):
    assert (gated.cells["steady/onnx"]["status"], gated.cells["steady/onnx"]["changes"]) == ("passed", [])
    assert gated.cells["tuned/onnx"]["changes"] == ["weights"]
    assert not gated.cells["tuned/onnx"]["artifact"]["reused"], "new weights under the same name were not exported"
    assert gated.cells["bumped/onnx"]["changes"][0].startswith("onnxruntime 1.0.0 -> ")
    assert "Not in the baseline, so not compared with it: new/onnx" in gated.output


def test_times_from_other_hardware_are_compared_by_the_yardstick_which_proves_no_slowdown(gated):
    check = gated.check("moved/onnx", "test_no_slowdown")
    assert (check["outcome"], "by the yardstick against other hardware" in check["message"]) == ("inconclusive", True)


def test_a_retrain_needs_no_old_artifact_to_be_as_fast(gated):
    check = gated.check("unwatched/onnx", "test_no_slowdown")
    assert (check["status"], "only the weights' values differ" in check["speed"]["how"]) == ("passed", True)


def test_a_failed_run_leaves_the_baseline(gated, folder, saved):
    assert (gated.code, json.loads((folder / "base.json").read_bytes())) == (1, saved)


def test_text_stays_text_in_every_report(gated, folder):
    page = (folder / "gated" / "index.html").read_text()
    assert ("&lt;img src=x" in page, "<img src=x" in page) == (True, False)
    assert "img src" not in (folder / "gated" / "summary.md").read_text()
    cases = ElementTree.parse(folder / "junit.xml")
    assert any("prompts.txt, line 1" in failure.text for failure in cases.iter("failure"))
    assert "decode_ms" in {entry.get("name") for entry in cases.iter("property")}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_renders_in_chromium(gated, folder, tmp_path):
    command = ["chromium", "--headless", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
    command += ["--disable-component-update", f"--user-data-dir={tmp_path}", *["--no-sandbox"] * (os.geteuid() == 0)]
    page = subprocess.run(
        [*command, "--dump-dom", (folder / "gated/index.html").as_uri()], capture_output=True, text=True
    )
    assert page.stdout.index('<table id="grid">') < page.stdout.index('<div id="tuned/onnx">')
    assert "<img" not in page.stdout.replace("&lt;img", "")


def test_history_marks_the_step_with_its_cause_once_a_run_confirms_it(gated, folder, store):
    shown = gate.run(folder, "-k", "slowed", command=("exportgate", "history"))
    assert (shown.code, "step at" in shown.output) == (0, False), shown.output
    assert "failed (test_no_slowdown), drift" in shown.output
    run(folder, store, "--benchmark-autosave", "-k", "slowed and test_latency[")
    shown = gate.run(folder, "-k", "slowed", command=("exportgate", "history"))
    assert "step at run 2" in shown.output
    assert "Changed: ms 2 -> 40" in shown.output
    assert "<svg" in (folder / "reports" / "history.html").read_text()
    assert "decode[slowed/slow] (0001_" in gated.output
    table = subprocess.check_output([sys.executable, "-m", "pytest_benchmark", "compare"], cwd=folder, text=True)
    assert "decode[slowed/slow] (0002_" in table


def test_a_partial_run_replaces_only_what_it_measured_and_can_time_another_interpreter(gated, folder, store, saved):
    arguments = ["--baseline=base.json", "--save-baseline=base.json"]
    text = (folder / "models.toml").read_text()
    (folder / "models.toml").write_text(text + "[models.moved.budgets]\nonnx.max_slowdown = 9\n")
    # An environment that has our libraries, and says that its ONNX Runtime is the baseline's.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "old"], check=True)
    (packages,) = (folder / "old").glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
    (packages / "onnxruntime-1.0.0.dist-info").mkdir()
    (packages / "onnxruntime-1.0.0.dist-info" / "METADATA").write_text("Name: onnxruntime\nVersion: 1.0.0\n")
    selection = "(steady and test_valid) or (moved and slowdown)"
    outcome = run(folder, store, *arguments, "--baseline-python=old", "-k", selection)
    assert outcome.code == 0, outcome.output
    assert "interleaved" in outcome.check("moved/onnx", "test_no_slowdown")["speed"]["how"]
    cells = json.loads((folder / "base.json").read_bytes())["cells"]
    steady, before = cells.pop("steady/onnx"), saved["cells"]["steady/onnx"]
    assert (steady["times"], set(steady["checks"])) == (before["times"], {*before["checks"], "test_valid"})
    assert "times" not in cells.pop("moved/onnx"), "times of another runtime were kept"
    assert cells == {id: cell for id, cell in saved["cells"].items() if id not in ("steady/onnx", "moved/onnx")}


def test_budgets_on_time_and_memory(tmp_path, store, llama_checkpoint):
    entry = f'[models.{{}}]\nsource = "{llama_checkpoint}"\ntargets = ["{{}}"]\n'
    text = (
        WORKLOAD + '[targets.slow]\nbase = "paused"\nms = 40\n[targets.wasteful]\nbase = "paused"\nms_per_token = 0.2\n'
    )
    text += entry.format("over", "slow") + "budgets.slow = { decode_ms = 20, memory_mb = 5, min_speedup = 2 }\n"
    text += entry.format("under", "onnx") + "budgets.onnx = { first_token_ms = 9000, memory_mb = 150 }\n"
    text += entry.format("uncached", "wasteful")
    text += entry.format("narrow", "one-row") + '[targets.one-row]\nbase = "paused"\nrows = 1\n'
    text += entry.format("unmeasured", "onnx") + "workload.prompt_tokens = 9999\nbudgets.onnx.decode_ms = 9000\n"
    gate.use_backends(gate.write_matrix(tmp_path, text), "tests.slow_backends")
    selection = "(uncached and cache_saves) or (narrow and other_sizes) or "
    selection += "(not (uncached or narrow) and (test_latency[ or memory or speedup))"
    outcome = run(tmp_path, store, "-k", selection)
    assert {cell: outcome.failed(cell) for cell in TOO_SLOW} == TOO_SLOW, outcome.output
    assert (outcome.statuses()["under/onnx"], outcome.statuses()["unmeasured/onnx"]) == ("passed", "error")
    assert {"load_ms", "decode_p95_ms", "tokens_per_second"} <= set(
        outcome.check("under/onnx", "test_latency")["metrics"]
    )


def test_decoding_needs_room_for_a_second_token(tmp_path, store, llama_onnx):
    entry = f'miniature = "llama"\nartifacts.a = {{ path = "{llama_onnx}", limits.max_length = 3 }}\n'
    text = f"[models.free]\n{entry}[models.m]\n{entry}budgets.a.decode_ms = 9000\n"
    outcome = run(gate.write_matrix(tmp_path, text), store, "-k", "test_latency[")
    check = outcome.check("m/a", "test_latency")
    assert (check["status"], "decode_ms was not measured" in check["message"]) == ("error", True)
    (row,) = (line for line in outcome.output.splitlines() if line.startswith("free "))
    assert "measured (partial)" in row
    assert "free/a: decode_ms was not measured" in outcome.output
