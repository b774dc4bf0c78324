"""No run is green, or leaves a green report, on the strength of something that it did not check."""

import json
import shutil
from pathlib import Path

import pytest

from exportgate.cli import main
from exportgate.core.project import find_matrix
from tests import gate

SAMPLES = Path(__file__).with_name("formats") / "1"
MODEL = '[models.a]\nminiature = "llama"\n'
LIST, RUN = ("exportgate", "list"), ("exportgate", "run")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "latin-1"])
@pytest.mark.parametrize("broken", ["", "[é\n"])
@pytest.mark.parametrize(
    ("text", "ours"),
    [
        ("[exportgate]", True),
        ("[x]\n  [ exportgate.workload ] # why", True),
        ('exportgate.make = ["onnx"]', True),
        ('"exportgate" = { timeout = 5 }', True),
        ("[Exportgate]", True),
        ("['exportgate']", True),
        ("[[exportgate]]", True),
        ("[Tool.ExportGate.models.a]", True),
        ("tool.exportgate.timeout = 5", True),
        ("# [exportgate]", False),
        ('note = "[exportgate]"', False),
        ('note = """\n[exportgate]\nexportgate.x = 1\n"""', False),
        ('[dependencies]\nexportgate = { version = "1" }', False),
        ("[models.exportgate]", False),
        ("[exportgate-old]", False),
        ('exportgate = "0.1"', False),
    ],
)
def test_a_matrix_is_told_from_another_projects_file(tmp_path, text, ours, broken, encoding):
    (tmp_path / "models.toml").write_bytes(f"# é\n{text}\n{broken}".replace("\n", "\r\n").encode(encoding))
    assert bool(find_matrix([], tmp_path)) == ours


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (b"[exportgate.workload]\nbatch = 2\n" + MODEL.encode(), 0, "onnx"),
        (b"[Exportgate.workload]\n", 4, "Did you mean 'exportgate'"),
        (b"[tool.exportgate]\n", 4, "write [exportgate] in place of"),
        (b"exportgate.make = [onnx]\n", 4, "not valid TOML"),
        ("[exportgate]\n".encode("utf-16-le"), 4, "Save the file as UTF-8"),
    ],
)
def test_pytest_and_list_agree(tmp_path, data, code, words):
    (tmp_path / "models.toml").write_bytes(data)
    for outcome in (gate.run(tmp_path, "--collect-only"), gate.run(tmp_path, command=LIST)):
        assert (outcome.code, words in outcome.output, "will not run" in outcome.output) == (code, True, False)


def test_list_names_what_will_not_be_used(tmp_path):
    (tmp_path / "models.toml").write_text(MODEL + "budgets.onnx-int8.max_kl = 1\n")
    output = gate.run(tmp_path, command=LIST).output
    assert "Plain `pytest` will not run" in output
    assert "a has a budget for onnx-int8, and no such target" in output


@pytest.mark.parametrize(
    ("command", "arguments", "removed"),
    [
        (("pytest",), "--report=out --taget onnx", True),
        (("pytest",), "--report=elsewhere --report out --target onx suites/test_logits.py", True),
        (("pytest",), "--report=out --baseline=absent.json .", True),
        (("pytest",), "--report=out -k (", True),
        (("pytest",), "--report=out broken .", True),
        (RUN, "--report=out --maxfail=some", True),
        (("pytest",), "--report=out --target=onx --co", False),
        (("pytest",), "--report=out test_absent.py", False),
        (LIST, "--report=out --target=onx", False),
    ],
)
def test_exit_4_takes_the_last_runs_reports_with_it(tmp_path, command, arguments, removed):
    files = [tmp_path / "out" / name for name in ("report.json", "index.html", "summary.md")]
    for file in (*files, tmp_path / "broken" / "conftest.py"):
        file.parent.mkdir(exist_ok=True)
        file.write_text("Passed")
    outcome = gate.run(gate.write_matrix(tmp_path, MODEL), *arguments.split(), command=command)
    assert (outcome.code, [not file.exists() for file in files]) == (4, [removed] * 3), outcome.output


@pytest.fixture
def gated(tmp_path):
    """The baseline has the first model only."""
    shutil.copy(SAMPLES / "baseline.json", tmp_path)
    text = '[models.llama-mini]\nminiature = "llama"\n[models.b]\nminiature = "llama"\nbudgets.openvino.max_kl = 1\n'
    return gate.write_matrix(tmp_path, text)


@pytest.mark.parametrize("more", [[], ["-n", "2"], ["--shard=2/2"]])
def test_a_baseline_with_none_of_the_selected_cells_is_exit_4(gated, more):
    outcome = gate.run(gated, "--baseline=baseline.json", "-k", "b/onnx and test_valid", *more)
    assert (outcome.code, outcome.cells) == (4, {}), outcome.output
    assert "The baseline has none of this run's cells (it has llama-mini/onnx)" in outcome.output


def test_remarks_reach_the_merged_report_and_do_not_fail_it(gated, store):
    for index in (1, 2):
        arguments = [f"--store={store}", f"--shard={index}/2", f"--report=shards/{index}", "--baseline=baseline.json"]
        outcome = gate.run(gated, *arguments, "-k", "test_valid")
        assert (outcome.code, "Not used" in outcome.output) == (0, index == 2), outcome.output
    assert gate.run(gated, "shards", command=("exportgate", "merge")).code == 0
    summary = (gated / "reports" / "summary.md").read_text()
    assert "Not in the baseline, so not compared with it: b/onnx" in summary
    assert "b has a budget for openvino" in summary


def test_a_shard_records_its_run_its_matrix_and_its_options(tmp_path):
    def identity(text, *arguments, **variables):
        variables = {"EXPORTGATE_RUN_ID": "", "GITHUB_RUN_ID": "7", **variables}
        gate.run(gate.write_matrix(tmp_path, text), "--shard=2/2", *arguments, environment=variables)
        return json.loads((tmp_path / "reports" / "report.json").read_bytes())["shard"]

    first = identity(MODEL)
    assert identity(MODEL, "--store=other", GITHUB_RUN_ATTEMPT="2") == first
    other = identity(MODEL + "budgets.onnx.max_kl = 1", "-k", "prompt", EXPORTGATE_RUN_ID="mine")
    assert (first["run"], other["run"], other["options"]["-k"]) == ("7", "mine", "prompt")
    assert first["matrix"] != other["matrix"]


@pytest.fixture
def merged(tmp_path, monkeypatch, capsys):
    """Merges two passing shards, after a change to the second."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "")

    def merged(change, tied=True):
        for index, model in enumerate("ab", 1):
            report = json.loads((SAMPLES / "report.json").read_bytes())
            report["cells"] = [{**report["cells"][0], "model": model}]
            report["shard"] = {"index": index, "count": 2, "cells": ["a/onnx", "b/onnx"]}
            report["shard"] |= {"run": "7", "matrix": "m", "options": {"-k": ""}} if tied else {}
            if index == 2:
                change(report)
            Path(f"{index}.json").write_text(json.dumps(report))
        return main(["merge", "1.json", "2.json"]), "".join(capsys.readouterr())

    return merged


@pytest.mark.exports
@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        (lambda report: report["libraries"].update(openvino=None, torch="2.13.0+cu130"), 0, "Passed"),
        (lambda report: report.update(problems=["A remark."]), 0, "A remark."),
        (lambda report: report["cells"][0].update(status="failed"), 1, "1 artifact failed"),
        (lambda report: report["cells"][0]["checks"][0].update(status="failed"), 1, "1 artifact failed"),
        (lambda report: report["cells"][0]["checks"][0].update(status="error"), 1, "1 artifact could not be checked"),
        (lambda report: report["cells"][0].update(status="built"), 5, "Not proven"),
        (lambda report: report["cells"][0].update(model="c"), 1, "Not checked: b/onnx"),
        (lambda report: report["shard"].update(run="6"), 4, "the run id ('7' and '6')"),
        (lambda report: report["shard"].update(matrix="n"), 4, "differ in the matrix"),
        (lambda report: report["shard"]["options"].update({"-k": "x"}), 4, "differ in -k"),
        (lambda report: report["shard"].pop("options"), 4, "not of one run"),
        (lambda report: report["libraries"].update(onnxruntime="1.0"), 4, "differ in onnxruntime"),
    ],
)
def test_merge_judges_the_cells_and_takes_only_one_runs_shards(merged, change, code, words):
    assert merged(lambda report: report["libraries"].update(onnx="1.0"), tied=False)[0] == 0
    found, output = merged(change)
    assert (found, words in output, Path("reports/summary.md").exists()) == (code, True, code != 4), output
