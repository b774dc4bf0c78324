"""Files that earlier releases stored still open, whole. A sample is never edited: a new format gets a new folder."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from exportgate.cli.gc import prune
from exportgate.core.errors import GateError, MatrixError
from exportgate.core.limits import Limits
from exportgate.matrix.selection import single_recording
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.plan.probe_requests import Feed
from exportgate.plan.sides import REFERENCE
from exportgate.probes.groups import make_probes
from exportgate.reports.baseline import read_baseline, save_baseline
from exportgate.reports.history import read_history
from exportgate.reports.report_json import read_report
from exportgate.reports.writing import write_reports
from exportgate.run.recorded_answers import RecordedAnswers
from exportgate.run.recorded_model import prepare_recorded
from exportgate.store.ledger import Ledger, RunSummary
from exportgate.store.objects import Store

CELL = "llama-mini/onnx"


@pytest.fixture(params=sorted(Path(__file__).with_name("formats").iterdir()), ids=lambda folder: folder.name)
def samples(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "samples")


def test_a_baseline_opens_and_loses_nothing_when_it_is_saved(samples, tmp_path):
    file = samples / "baseline.json"
    stored = json.loads(file.read_bytes()) | {"later": 1}
    old = stored["cells"][CELL]
    old["later"] = 2
    file.write_text(json.dumps(stored))
    before = read_baseline(file)
    entry = before[CELL]
    assert [each["odds"] for each in entry["answers"]] == [each["odds"] for each in stored["answers"][old["answers"]]]
    assert [score["values"] for score in entry["scores"].values()] == [
        score.get("values", score) for score in old["scores"].values()
    ]
    assert all(entry[key] == old[key] for key in old if key not in ("answers", "scores"))
    save_baseline(file, {}, Store(tmp_path), None)
    saved = json.loads(file.read_bytes())
    assert (read_baseline(file), saved["later"], saved["format"]) == (before, 1, 2)
    assert "parcel" not in file.read_text(), "the text of an input was kept"


def test_a_baseline_with_labels_and_packed_answers_opens():
    entry = read_baseline(Path(__file__).with_name("formats") / "2" / "packed-baseline.json")["tickets/onnx"]
    assert (len(entry["answers"]), len(entry["scores"]["own"]["inputs"].split())) == (160, 160)
    assert list(json.loads(entry["answers"][-1]["prediction"])) == ["shipping"]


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
    ledger.record(manifest["key"], RunSummary([]))
    now = json.loads((ledger.link / "manifest.json").read_bytes())
    assert now["files"] == manifest["files"]
    assert now["verdicts"][CELL].items() >= manifest["verdicts"][CELL].items()
    assert "test_drawn_shapes" in [outcome.check for outcome in ledger.outcomes()[manifest["key"]]]
    assert len(ledger.needs()[manifest["key"]]) > 3


@pytest.mark.parametrize(
    ("name", "old", "new", "place"),
    [
        ("baseline.json", '"listed": true', '"listed": "yes"', "listed"),
        ("baseline.json", r'"bytes": \d+', '"bytes": "many"', "bytes"),
        ("baseline.json", '"answers": "', '"answers": "x', CELL),
        ("baseline.json", r'"format": \d', '"format": "1"', "format"),
        ("report.json", '"status": "passed"', '"status": "fine"', r"cells\[0\].status"),
        ("report.json", '"left_out": {}', '"left_out": {}, "shard": {"index": 1}', "count"),
        ("report.json", '"left_out": {}', "", "line"),
    ],
)
def test_a_damaged_record_names_its_file_the_place_and_the_cure(samples, name, old, new, place):
    (samples / name).write_text(re.sub(old, new, (samples / name).read_text()))
    with pytest.raises(MatrixError, match=rf"{name} is not a whole .*{place}.*\)\. (Make one|Run that)"):
        (read_baseline if name == "baseline.json" else read_report)(samples / name)


@pytest.mark.parametrize("text", ["", "[]", '{"builds": [], "keys": 1}', '{"format": 99}'])
@pytest.mark.parametrize("place", ["verdicts/m", "baselines"])
def test_gc_stops_at_a_record_that_it_cannot_read(tmp_path, place, text):
    (Store(tmp_path).area(place) / "x.json").write_text(text)
    with pytest.raises(GateError, match=r"x\.json.*(Delete it|Upgrade exportgate)"):
        prune(Store(tmp_path), [], dry_run=False)


@pytest.mark.parametrize("key", ["hardware", "median", "datetime"])
def test_a_damaged_saved_run_is_named_and_left_out(samples, key):
    (file,) = (samples / "history").iterdir()
    file.with_name("bad.json").write_text(file.read_text().replace(f'"{key}"', '"lost"'))
    machines, (problem,) = read_history(samples / "history")
    assert (len(machines), "bad.json is not a whole saved run" in problem) == (1, True)


def test_a_newer_format_is_refused_with_the_cure(samples):
    for name, read in (("baseline.json", read_baseline), ("report.json", read_report)):
        (samples / name).write_text('{"format": 999}')
        with pytest.raises(MatrixError, match="Upgrade exportgate"):
            read(samples / name)


@pytest.mark.parametrize("file", sorted(Path(__file__).with_name("recordings").iterdir()), ids=lambda file: file.name)
def test_a_recording_opens_and_still_answers_todays_probes(file, tmp_path):
    """If this fails, the probes have changed. Older recordings must then be checked with the probes that they have."""
    entry = single_recording(str(file), tmp_path)
    model = prepare_recorded(entry, Store(tmp_path), Mock())
    facts = model.source.facts
    assert (entry.name, model.source.task.name) == ("bert", "text-classification")

    recorded = RecordedAnswers(file, model.recording.folder / "answers", facts)
    probes = make_probes(facts, Limits(), ExportTraits(), entry.probe_length, seed=0)
    for probe in probes.among(["natural", "text", "scored", "edges", "padded", "long"]):
        assert recorded.read(Feed(REFERENCE, probe)).is_finite
