"""Files that earlier releases stored still open, whole. A sample is never edited: a new format gets a new folder."""

import json
import shutil
from pathlib import Path

import pytest

from exportgate.core.errors import MatrixError
from exportgate.reports.baseline import read_baseline, save_baseline
from exportgate.reports.history import read_history
from exportgate.reports.merging import read_report
from exportgate.reports.writing import write_reports
from exportgate.store.ledger import Ledger, RunSummary
from exportgate.store.objects import Store

CELL = "llama-mini/onnx"


@pytest.fixture(params=sorted(Path(__file__).with_name("formats").iterdir()), ids=lambda folder: folder.name)
def samples(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "samples")


def test_a_baseline_opens_and_saves_as_it_was(samples, tmp_path):
    file = samples / "baseline.json"
    before = read_baseline(file)
    assert before[CELL]["answers"][0]["odds"]
    save_baseline(file, {}, Store(tmp_path), None)
    assert read_baseline(file) == before


def test_a_report_opens_and_renders(samples, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(samples / "step.md"))
    write_reports(samples / "again", report := read_report(samples / "report.json"))
    assert read_report(samples / "again" / "report.json") == report
    assert f'id="{CELL}"' in (samples / "again" / "index.html").read_text()
    assert "| llama-mini | onnx | passed |" in (samples / "step.md").read_text()


def test_a_saved_run_opens(samples):
    machines, problems = read_history(samples / "history")
    ((series,),) = (cells.values() for cells in machines.values())
    assert ({each.name for each in series}, problems) == ({"first_token_ms", "decode_ms", "size_mb", "mean_error"}, [])


def test_a_manifest_and_its_verdicts_open_and_keep_their_checks(samples, tmp_path):
    store, manifest = Store(tmp_path), json.loads((samples / "manifest.json").read_bytes())
    for name, place in (("manifest", f"objects/{manifest['key']}"), ("verdicts", "verdicts/llama-mini")):
        shutil.copy(
            samples / f"{name}.json", store.area(place) / ("onnx.json" if name == "verdicts" else "manifest.json")
        )
    ledger = Ledger(store, *CELL.split("/"))
    ledger.record(manifest["key"], {}, RunSummary(["test_signature"]))
    now = json.loads((ledger.link / "manifest.json").read_bytes())
    assert (now["files"], now["verdicts"][CELL]["complete"]) == (manifest["files"], True)


def test_a_newer_format_is_refused_with_the_cure(samples):
    for name, read in (("baseline.json", read_baseline), ("report.json", read_report)):
        (samples / name).write_text('{"format": 999}')
        with pytest.raises(MatrixError, match="Upgrade exportgate"):
            read(samples / name)
