"""The fixtures that all the tests share, and the hooks that set apart the tests that export."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from exportgate.workers import telemetry  # noqa: F401 (before a test can import a runtime)
from tests import gate
from tests.marking import EXPORTS, starts_runs


def pytest_configure(config):
    config.addinivalue_line("markers", f"{EXPORTS}: it starts a run, traces or loads a model, or is as slow as that")


def pytest_itemcollected(item):
    """Mark a test that starts runs, before -m selects by the mark."""
    if starts_runs(item):
        item.add_marker(EXPORTS)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Let only a marked test, and the fixtures that are set up for it, call `gate.run`."""
    gate.in_fast_test = item.get_closest_marker(EXPORTS) is None


@pytest.fixture(scope="session", autouse=True)
def own_timing_lock():
    """Give the tests a temporary folder of their own. Runs wait for each other's timing through a lock in there."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        # The runs that the tests start are not xdist's workers.
        for name in [name for name in os.environ if name.startswith("PYTEST_XDIST")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session", autouse=True)
def warm_server(request, own_timing_lock):
    """Keep `warm.py` running for `gate.run`, if any of the selected tests starts a run."""
    if not any(starts_runs(item) for item in request.session.items if item.get_closest_marker(EXPORTS)):
        yield
        return
    command = [sys.executable, Path(__file__).with_name("warm.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        gate.WARM.append(process)
        yield
        gate.WARM.clear()


@pytest.fixture(scope="session")
def store(tmp_path_factory, request):
    """One store for all the tests that do not test the store, on every worker, so that each graph is traced once."""
    folder = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        # Each of xdist's workers has a folder of its own inside the run's.
        folder = folder.parent
    return folder / "store"


@pytest.fixture(scope="session")
def llama_files(tmp_path_factory, store):
    """The Llama miniature's exports, by target."""
    targets = ["onnx", "openvino", "onnx-int8", "safetensors", "gguf"]
    text = f'[models.files]\nminiature = "llama"\ntargets = {json.dumps(targets)}\n'
    folder = gate.write_matrix(tmp_path_factory.mktemp("llama"), text)
    outcome = gate.run(folder, f"--store={store}", "-k", "test_signature")
    assert outcome.code == 0, outcome.output
    return {cell["target"]: (folder / cell["artifact"]["path"]).resolve() for cell in outcome.cells.values()}


@pytest.fixture(scope="session")
def llama_onnx(llama_files):
    """The folder of the Llama miniature's ONNX export."""
    return llama_files["onnx"]


@pytest.fixture(scope="session")
def llama_checkpoint(llama_files, tmp_path_factory):
    """The miniature as a folder, such as a user would have."""
    folder = tmp_path_factory.mktemp("checkpoint") / "tiny"
    return shutil.copytree(llama_files["safetensors"], folder, ignore=shutil.ignore_patterns("manifest.json"))
