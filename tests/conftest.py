import os
import shutil
import tempfile

import pytest

from exportgate.workers import telemetry  # noqa: F401
from tests import gate


@pytest.fixture(scope="session", autouse=True)
def own_turns():
    """Runs wait for each other's timing through a lock in the temporary folder, and these tests need not."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        yield


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """One store for all the tests that do not test the store, on every worker, so that each graph is traced once."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "store"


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
