"""What transformers.exporters writes, as a target and as a folder made elsewhere."""

import json
import shutil

import pytest

from tests import gate
from tests.catalogue import surgery

TARGETS = ["transformers-onnx", "transformers-openvino"] if gate.ALL else ["transformers-onnx"]
CHECKS = "test_signature or test_prompt or test_one_token_per_step or test_padded_decoding"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exporters")


@pytest.fixture(scope="module")
def own(folder, store, llama_checkpoint):
    arguments = [f"--target={target}" for target in TARGETS] + ([] if gate.ALL else ["-k", CHECKS])
    return gate.run(folder, f"--model={llama_checkpoint}", f"--store={store}", *arguments)


@pytest.mark.parametrize("target", TARGETS)
def test_the_target_passes_with_its_prefill_and_decode_graphs(own, target):
    cell = own.cells[f"tiny/{target}"]
    assert cell["status"] == "passed", own.output
    assert own.check(f"tiny/{target}", "test_padded_decoding")["status"] == "passed"
    assert "export.json" in cell["artifact"]["files"]


def test_faults_in_such_a_folder_fail(own, folder, store, llama_checkpoint):
    source = folder / own.cells["tiny/transformers-onnx"]["artifact"]["path"]
    with surgery.operate(source, folder / "drifting", "decode.onnx") as patient:
        patient.wrap(patient.port("logits"), lambda logits: patient.op("Mul", logits, 1.01))

    shutil.copytree(source, folder / "static")
    manifest = json.loads((source / "export.json").read_bytes())
    manifest["components"]["decode"]["metadata"]["export_config"].update(dynamic=False, dynamic_shapes=None)
    (folder / "static" / "export.json").write_text(json.dumps(manifest))

    text = f'[models.m]\nsource = "{llama_checkpoint}"\nartifacts.drifting.path = "drifting"\n'
    gate.write_matrix(folder, text + 'artifacts.static.path = "static"\n')
    outcome = gate.run(
        folder, f"--store={store}", "--no-diagnosis", "-k", CHECKS.removesuffix(" or test_padded_decoding")
    )
    assert outcome.failed("m/drifting") == {"test_one_token_per_step"}, outcome.output
    assert "it can decode only one token" in outcome.check("m/static", "test_signature")["message"]
