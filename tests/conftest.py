import shutil

import pytest

from exportgate.workers import telemetry  # noqa: F401
from tests import gate


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """One store for the tests that do not test the store, so that each miniature is traced once."""
    folder = tmp_path_factory.mktemp("store")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def llama(tmp_path_factory, store):
    """A whole run on the Llama miniature."""
    folder = gate.write_matrix(
        tmp_path_factory.mktemp("llama"),
        '[models.llama]\nminiature = "llama"\ntargets = ["onnx", "openvino", "safetensors"]\n',
    )
    outcome = gate.run(folder, f"--store={store}")
    assert outcome.code == 0, outcome.output
    return outcome


@pytest.fixture(scope="session")
def llama_onnx(llama, store):
    return (store / "llama" / "onnx").resolve()


@pytest.fixture(scope="session")
def llama_checkpoint(llama, store, tmp_path_factory):
    """The miniature as a folder, such as a user would have."""
    folder = tmp_path_factory.mktemp("checkpoint") / "tiny"
    return shutil.copytree(store / "llama" / "safetensors", folder, ignore=shutil.ignore_patterns("manifest.json"))
