"""The store, the ledger and the workers."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import hypothesis
import psutil
import pytest
from hypothesis import strategies

from exportgate.cli.gc import prune
from exportgate.core.digests import code_digest, value_digest
from exportgate.core.errors import GateError, WorkerLost
from exportgate.store.ledger import Ledger, RunSummary
from exportgate.store.objects import Store
from exportgate.workers.telemetry import OPT_OUTS
from exportgate.workers.worker import WorkerLauncher
from tests.outcomes import outcomes

VALUES = strategies.none() | strategies.integers(0, 2) | strategies.text("01,", max_size=2)
RECIPES = strategies.dictionaries(strategies.text("ab", max_size=2), VALUES | strategies.lists(VALUES, max_size=2))


def obtain(store, name, text="weights", told=None):
    return store.obtain({"name": name}, lambda folder: (folder / "model.onnx_data").write_text(text), told or print)


def test_an_object_is_built_once_per_recipe(tmp_path):
    assert [obtain(Store(tmp_path), name).reused for name in "aab"] == [False, True, False]


@pytest.mark.exports
def test_two_runs_that_share_a_store_build_an_object_once(tmp_path):
    script = (
        "import pathlib, time; from exportgate.store.objects import Store;"
        "print(Store(pathlib.Path()).obtain({}, lambda folder: time.sleep(1), print).reused)"
    )
    runs = [subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) for _ in range(2)]
    assert sorted(run.communicate()[0] for run in runs) == [b"False\n", b"True\n"]


def test_a_failed_build_leaves_nothing(tmp_path):
    def build(folder):
        (folder / "half").write_text("written")
        raise GateError("no")

    with pytest.raises(GateError):
        Store(tmp_path).obtain({"name": "a"}, build, print)
    assert not list(tmp_path.rglob("half"))
    assert not obtain(Store(tmp_path), "a").reused


def test_a_changed_object_is_made_again_and_not_shared(tmp_path):
    store, told = Store(tmp_path), []
    (obtain(store, "a").path / "model.onnx_data").write_text("wEights")
    assert (obtain(store, "b").path / "model.onnx_data").read_text() == "weights"
    assert (obtain(store, "a", told=told.append).path / "model.onnx_data").read_text() == "weights"
    assert told == ["model.onnx_data has changed in the store, so it is made again"]


def test_gc_removes_only_what_is_ours_and_not_needed(tmp_path):
    store = Store(tmp_path)
    stale, parent, linked, failed = (obtain(store, name, name) for name in ("stale", "parent", "linked", "failed"))
    ledger = Ledger(store, "m", "t")
    ledger.record(stale.key, RunSummary(outcomes(a="passed")))
    ledger.record(linked.key, RunSummary(outcomes(a="passed"), needs=[f"objects/{parent.key}"]))
    ledger.record(failed.key, RunSummary(outcomes(a="failed")))
    theirs, draft = [tmp_path / "notes.txt", store.area("objects") / "mine"], store.area("drafts") / "half"
    for file in (*theirs, draft):
        file.write_text("text")
    assert prune(store, [], dry_run=True)[-1].startswith("Would remove 2 of")
    assert stale.path.exists()
    prune(store, [], dry_run=False)
    assert [path.exists() for path in (stale.path, draft)] == [False, False]
    assert all(path.exists() for path in (parent.path, linked.path, failed.path, ledger.link, *theirs))


@hypothesis.seed(0)
@hypothesis.settings(max_examples=60, deadline=None, database=None)
@hypothesis.given(RECIPES, RECIPES)
def test_keys_differ_exactly_when_recipes_do(first, second):
    assert value_digest(first) == value_digest(dict(reversed(first.items())))
    assert (value_digest(first) == value_digest(second)) == (first == second)


def test_a_users_folder_is_never_replaced(tmp_path):
    (tmp_path / "m" / "t").mkdir(parents=True)
    with pytest.raises(GateError, match="did not make it"):
        Ledger(Store(tmp_path), "m", "t").require_free_link()


def test_a_code_digest_follows_code_and_imports_but_not_comments(tmp_path):
    texts = ["x = 1", "x = 1  # why", "x = 2", "from exportgate.make.rewrites.fp16 import to_fp16"]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.py").write_text(text)
    digests = [code_digest(tmp_path / f"{number}.py") for number in range(len(texts))]
    assert digests[0] == digests[1] != digests[2]
    assert digests[3] == code_digest(tmp_path / "3.py", Path(__file__).parent.parent / "exportgate/graphs/editing.py")


@pytest.fixture
def launcher(tmp_path):
    return WorkerLauncher(tmp_path / "log", 60, print)


@pytest.mark.exports
def test_a_crash_and_a_hang_cost_one_worker(launcher):
    with pytest.raises(WorkerLost, match=r"crashed \(SIGSEGV\) while falling"):
        launcher.run("falling", signal.raise_signal, signal.SIGSEGV)
    with pytest.raises(WorkerLost, match="Stopped after 1 s of sleeping"):
        WorkerLauncher(launcher.log, 1, print).run("sleeping", time.sleep, 60)
    assert launcher.run("adding", sum, [1, 2]) == 3


@pytest.mark.exports
@pytest.mark.parametrize("fresh", [False, True])
def test_noise_goes_to_the_log_and_telemetry_is_off(launcher, monkeypatch, fresh):
    launcher = replace(launcher, fresh=fresh)
    for name, value in OPT_OUTS.items():
        monkeypatch.setenv(name, "0")
        assert launcher.run("reading", os.getenv, name) == value
    launcher.run("writing", os.write, 2, b"noise")
    assert launcher.log.read_text() == "noise"


@pytest.mark.exports
def test_a_new_interpreter_ends_with_a_killed_parent(tmp_path):
    script = (
        "import os, pathlib, time; from exportgate.workers.worker import *;"
        "w = Worker(WorkerLauncher(pathlib.Path('log'), 60, print, fresh=True));"
        "print(w.call('', os.getpid), flush=True);"
        "w.call('', time.sleep, 60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    assert psutil.wait_procs([worker], timeout=20)[1] == []


def test_a_code_digest_follows_a_backends_own_modules(tmp_path):
    def digest(name, helper):
        (package := tmp_path / name / "backend").mkdir(parents=True)
        files = {"__init__": "", "export": "from . import a", "a": "import backend.b", "b": helper, "unused": name}
        for module, text in files.items():
            (package / f"{module}.py").write_text(text)
        return code_digest(package / "export.py")

    assert digest("first", "x = 1") == digest("second", "x = 1") != digest("third", "x = 2")


@pytest.mark.exports
@pytest.mark.parametrize(
    ("exporter", "used"),
    [
        ("tensorrt", "exportgate/runtimes/tensorrt.py"),
        ("tensorrt", "exporters/_qdq.py"),
        ("onnx_blockwise", "exportgate/core/precision.py"),
        ("onnx", "exportgate/pipelines/calling.py"),
    ],
)
def test_an_exporters_digest_has_all_the_code_that_decides_its_result(exporter, used):
    root = Path(__file__).parent.parent
    file = root / "exporters" / f"{exporter}.py"
    assert code_digest(file) == code_digest(file, root / used) != code_digest(file, root / "exportgate/cli/gc.py")
