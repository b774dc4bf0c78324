"""Stored files that are damaged, folders that cannot be written, and users' text that a terminal would obey."""

import copy
import errno
import json
import os
import re
import shutil
import sqlite3
from pathlib import Path

import pytest

from exportgate.cli.commands import main
from exportgate.cli.gc import prune
from exportgate.core.errors import GateError, disk_cure, summarise
from exportgate.core.escaping import escaped
from exportgate.reports.baseline import changes, read_baseline
from exportgate.reports.history import history
from exportgate.reports.report_json import read_report
from exportgate.reports.writing import write_reports
from exportgate.store.objects import Store
from exportgate.timing.lock import TimingLock
from tests import gate

SAMPLES = Path(__file__).with_name("formats") / "1"
GONE = object()
LOUD = "\x1b[2J\r::error::a\n ::stop-commands::b ##[error]c ##vso[task.complete]\x9b\u202e"
OBEYED = re.compile(r"[\x1b\r\x9b\u202e]|::error::|::stop-commands::|##(?:vso)?\[")


def places(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value[:1])) if isinstance(value, list) else ()
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def misshapen(sample, wanted=lambda path: True):
    """The sample with each of its values in turn of another kind, or gone."""
    for number, path in enumerate(filter(wanted, places(sample))):
        others = [None, [], "x", -1, {"a": []}, GONE]
        for other in others if gate.ALL else [others[number % len(others)], [1]]:
            parent = damaged = copy.deepcopy(sample)
            for key in path[:-1]:
                parent = parent[key]
            parent.pop(path[-1]) if other is GONE else parent.__setitem__(path[-1], other)
            yield json.dumps(damaged)
    yield from ("[]", "null", "{}", json.dumps(sample)[:99], "[" * 100_000)
    yield json.dumps(sample | {"more": json.loads("[" * 200 + "]" * 200)})


@pytest.mark.exports
def test_history_names_a_run_of_any_wrong_shape_and_shows_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr("exportgate.reports.history.render", lambda *arguments, **values: "")
    sample = json.loads(shutil.copy(SAMPLES / "history/0001_sample.json", tmp_path / "1.json").read_bytes())
    left_out = []
    for text in misshapen(sample):
        (tmp_path / "2.json").write_text(text)
        left_out += [line for line in history(tmp_path, "", tmp_path) if line.startswith("Left out")]
    assert all("2.json" in line for line in left_out)
    assert "nested more than 100 levels" in left_out[-1]


def test_a_baseline_of_any_wrong_shape_is_named(tmp_path):
    sample, refusals = json.loads((SAMPLES / "baseline.json").read_bytes()), []
    for text in misshapen(sample):
        (tmp_path / "b.json").write_text(text)
        try:
            for entry in read_baseline(tmp_path / "b.json").values():
                changes(entry["provenance"], {})
        except GateError as error:
            refusals.append(str(error))
    assert all("b.json is not a whole baseline" in refusal for refusal in refusals)
    assert "nested more than 100 levels" in refusals[-1]


@pytest.fixture
def shard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    report = json.loads((SAMPLES / "report.json").read_bytes())
    cell = report["cells"][0]
    return report | {"shard": {"index": 1, "count": 1, "cells": [f"{cell['model']}/{cell['target']}"]}}


def test_merge_names_a_report_of_any_wrong_shape(shard, capsys):
    some = [
        ("artifact", "path"),
        ("artifact", "bytes"),
        ("notes",),
        ("commit",),
        ("checks", 0, "metrics"),
        ("provenance",),
    ]
    codes = set()
    for text in misshapen(shard, lambda path: gate.ALL or path[2:] in some):
        Path("shard.json").write_text(text)
        codes.add(code := main(["merge", "shard.json"]))
        assert code != 4 or "shard.json" in capsys.readouterr().err
    assert {0, 4} <= codes


def test_a_garbled_lock_is_mended(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    store, timing = Store(tmp_path / "store"), TimingLock(print)
    for lock in (store.in_use(), timing._lock):
        Path(lock.lock_file).write_bytes(b"garbage" * 99)
    assert prune(store, [], False)[0].startswith("Removed 0")
    (timing := TimingLock(print)).alone()
    timing.release()


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        *((OSError(code, os.strerror(code)), "Make it writable") for code in (errno.EROFS, errno.EACCES, errno.EPERM)),
        *((OSError(code, os.strerror(code)), "Free some space") for code in (errno.ENOSPC, errno.EDQUOT)),
        (sqlite3.OperationalError("attempt to write a readonly database"), "Make it writable"),
    ],
)
def test_a_folder_that_cannot_be_written_gets_its_own_cure(shard, monkeypatch, error, cure):
    def refuse(*arguments, **options):
        raise error

    store = Store(Path("store"))
    store.area("")
    monkeypatch.setattr(Path, "mkdir", refuse)
    assert disk_cure(error, "--store") == f"{cure}, or choose another --store."
    with pytest.raises(GateError, match=f"{cure}, or choose another --store"):
        prune(store, [], False)
    if isinstance(error, OSError):
        with pytest.raises(GateError, match=f"{cure}, or choose another --report"):
            write_reports(Path("reports"), read_report(SAMPLES / "report.json"))


def test_memory_that_runs_out_has_a_cure():
    assert "memory ran out (MemoryError). Lower `workload`" in summarise(MemoryError())


def test_escaping_leaves_ordinary_text_as_it_is():
    plain = ["suites/test_a.py::test_b[m/onnx]", "com.microsoft::Op\n\tnext", "## Title", "très\u200c 👩\u200d🔬"]
    assert escaped(plain) == plain
    assert not OBEYED.search(escaped(LOUD) + str(GateError(LOUD)))
    assert escaped(escaped(LOUD + ":::")) == escaped(LOUD + ":::")


def test_no_output_of_a_run_obeys_a_users_text(tmp_path, store, llama_checkpoint):
    loud = json.dumps(LOUD)
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "Hello", LOUD: 1, "::error::": 1}))
    text = 'targets = ["safetensors"]\n[models.absent]\nsource = "./::error::\\u009b\\u202e"\n'
    text += f'[models.m]\nsource = "{llama_checkpoint}"\ninputs = "a.jsonl"\nbudgets.safetensors.size_mb = 0\n'
    for check in ("test_size", "test_signature"):
        text += f'[[models.m.known_failures]]\ntarget = "safetensors"\ncheck = "{check}"\nreason = {loud}\n'
    folder, chosen = gate.write_matrix(tmp_path, text), "test_size or test_signature"
    outcome = gate.run(folder, f"--store={store}", "-k", chosen, "-vvrA", "--color=no", "--shard=1/1")
    assert outcome.check("m/safetensors", "test_size")["known_failure"].endswith(LOUD)
    assert "known failure is gone" in outcome.output
    shown = [outcome.output, *((folder / "reports" / name).read_text() for name in ("summary.md", "index.html"))]
    shown.append(gate.run(folder, command=("exportgate", "list")).output)
    assert [OBEYED.findall(each) for each in shown] == [[]] * 4
    assert all(": :error::" in each for each in shown)
