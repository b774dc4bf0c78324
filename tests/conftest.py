import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from exportgate.workers import telemetry  # noqa: F401
from tests import gate


@pytest.fixture(scope="session", autouse=True)
def own_timing_lock():
    """Runs wait for each other's timing through a lock in the temporary folder, and these tests need not."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        # The runs that the tests start are not xdist's workers.
        for name in [name for name in os.environ if name.startswith("PYTEST_XDIST")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session", autouse=True)
def warm(own_timing_lock):
    command = [sys.executable, Path(__file__).with_name("warm.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        gate.WARM.append(process)
        yield
        gate.WARM.clear()


@pytest.fixture(scope="session")
def store(tmp_path_factory, request):
    """One store for all the tests that do not test the store, on every worker, so that each graph is traced once."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if hasattr(request.config, "workerinput") else base) / "store"


@pytest.fixture(scope="session")
def llama_files(tmp_path_factory, store):
    """The Llama miniature's exports, by target."""
    text = '[models.files]\nminiature = "llama"\ntargets = ["onnx", "openvino", "onnx-int8", "safetensors"]\n'
    folder = gate.write_matrix(tmp_path_factory.mktemp("llama"), text)
    outcome = gate.run(folder, f"--store={store}", "-k", "test_signature")
    assert outcome.code == 0, outcome.output
    return {cell["target"]: (folder / cell["artifact"]["path"]).resolve() for cell in outcome.cells.values()}


@pytest.fixture(scope="session")
def llama_onnx(llama_files):
    return llama_files["onnx"]


@pytest.fixture(scope="session")
def llama_checkpoint(llama_files, tmp_path_factory):
    """The miniature as a folder, such as a user would have."""
    folder = tmp_path_factory.mktemp("checkpoint") / "tiny"
    return shutil.copytree(llama_files["safetensors"], folder, ignore=shutil.ignore_patterns("manifest.json"))
