"""`exportgate record`, and checking against its file with the checkpoint gone."""

import json
import shutil
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

from exportgate.core.errors import GateError
from exportgate.run.recorded_requests import _usual_artifacts
from exportgate.sources.recording_file import read_header, unpack
from exportgate.tasks import TASKS
from tests import gate
from tests.catalogue import faults
from tests.catalogue.handler import listening
from tests.catalogue.server import Api, Deployment

RECORD = ("exportgate", "record")
INPUT = "Where is parcel 4711?"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, llama_checkpoint):
    """A folder with the recording of the Llama miniature, and with neither its checkpoint nor its inputs."""
    folder = tmp_path_factory.mktemp("recorded")
    shutil.copytree(llama_checkpoint, folder / "tiny")
    (folder / "tiny" / "customers.txt").write_text("Not for anyone else.")
    (folder / "prompts.txt").write_text(f"{INPUT}\n")
    outcome = gate.run(folder, "--model=tiny", "--output=tiny.zip", "--inputs=prompts.txt", command=RECORD)
    assert outcome.code == 0, outcome.output
    assert "holds your inputs" in outcome.output
    shutil.rmtree(folder / "tiny")
    (folder / "prompts.txt").unlink()
    assert [file.name for file in folder.iterdir()] == ["tiny.zip"]
    return folder


def test_the_file_names_its_source_and_holds_no_weights_and_no_pickle(recorded, tmp_path):
    header = read_header(recorded / "tiny.zip")
    assert (header.format, header.source, header.task, header.inputs) == (1, "tiny", "text-generation", "prompts.txt")
    unpack(recorded / "tiny.zip", tmp_path)
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert {file.suffix for file in files} == {".json", ".jinja", ".txt", ".npz"}
    assert "customers.txt" not in {file.name for file in files}
    for file in tmp_path.rglob("*.npz"):
        with np.load(file, allow_pickle=False) as arrays:
            assert all(array.dtype != object for array in arrays.values())


def test_a_sound_export_passes_with_only_its_weights_not_checked(recorded, llama_onnx, store):
    outcome = gate.run(recorded, "--reference=tiny.zip", f"--artifact={llama_onnx}", f"--store={store}")
    cell = outcome.cells["tiny/external"]
    assert (outcome.code, cell["status"]) == (0, "passed"), outcome.output
    assert cell["not_checked"] == ["its weights, since a recording has none to hold them against"]
    for check in ("test_own_inputs_within_budget", "test_padded_batch", "test_greedy_generation", "test_tokenizer"):
        assert outcome.check("tiny/external", check)["status"] == "passed"


def test_faulty_exports_fail_and_a_server_is_judged(recorded, llama_onnx, llama_checkpoint, store, tmp_path):
    faults.stale_weights(llama_onnx, tmp_path / "stale")
    faults.mask_ignored(llama_onnx, tmp_path / "unmasked")
    with (
        listening(Api(llama_checkpoint, Deployment())) as sound,
        listening(Api(llama_checkpoint, Deployment(noise=1))) as other,
    ):
        text = f"""
            [models.tiny]
            reference = "{recorded / "tiny.zip"}"
            artifacts = {{ stale.path = "stale", unmasked.path = "unmasked" }}
            endpoints = {{ sound.url = "{sound.url}", other.url = "{other.url}" }}
        """
        selection = "(stale and within_budget) or (unmasked and test_padded_batch) or test_same_model["
        outcome = gate.run(gate.write_matrix(tmp_path, text), f"--store={store}", "-k", selection)
    statuses = {"tiny/stale": "failed", "tiny/unmasked": "failed", "tiny/sound": "passed", "tiny/other": "failed"}
    assert outcome.statuses() == statuses, outcome.output
    assert "smallest:" in outcome.check("tiny/unmasked", "test_padded_batch")["message"]


def with_header(whole, **changes):
    def change(file):
        with zipfile.ZipFile(whole) as old, zipfile.ZipFile(file, "w") as new:
            for name in old.namelist():
                content = old.read(name)
                new.writestr(name, json.dumps(json.loads(content) | changes) if name == "recording.json" else content)

    return change


def test_a_damaged_file_is_refused(recorded, tmp_path):
    whole = recorded / "tiny.zip"
    content, file = whole.read_bytes(), tmp_path / "damaged.zip"
    middle = len(content) // 2
    flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
    for damaged in (b"", b"not a zip", content[:middle], flipped):
        file.write_bytes(damaged)
        with pytest.raises(GateError, match="is not a whole recording"):
            unpack(file, tmp_path / "unpacked")
    for changes, words in (
        ({"format": 2}, "Upgrade exportgate"),
        ({"files": 9999}, "files of 9999"),
        ({"task": 1}, "whole"),
    ):
        with_header(whole, **changes)(file)
        with pytest.raises(GateError, match=words):
            read_header(file)


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        (["--reference=tiny.zip"], 4, "a recording has no weights to export"),
        (["--reference=tiny.zip", "--model=tiny", "--artifact=."], 4, "Remove it or --model"),
        (["--reference=gone.zip", "--endpoint=http://127.0.0.1:1/v1"], 1, "There is no recording at"),
    ],
)
def test_what_a_recording_cannot_do_is_refused(recorded, store, options, code, words):
    outcome = gate.run(recorded, *options, f"--store={store}")
    assert (outcome.code, words in outcome.output, "Traceback" in outcome.output) == (code, True, False), outcome.output


def test_another_file_is_never_written_over(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    outcome = gate.run(tmp_path, "--model=tiny", "--output=notes.txt", command=RECORD)
    assert (outcome.code, (tmp_path / "notes.txt").read_text()) == (4, "mine")


def test_a_task_whose_main_output_has_a_name_of_its_own_is_recorded_under_it():
    facts = SimpleNamespace(encoder=SimpleNamespace(other_outputs=(), reads_tokens=False), decoder=None)
    source = SimpleNamespace(facts=facts, task=TASKS["question-answering"])
    assert [traits.main for _, traits in _usual_artifacts(source)] == ["start_logits"]
