"""Models with convolution and recurrent state."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests import gate
from tests.catalogue import surgery

HYBRID = "qwen3_5_text"
# One type for each kernel.
KERNELS = ["mamba2"] + ["mamba", "kimi_linear", "rwkv", "recurrent_gemma", "minimax", "zaya", "xlstm"] * gate.ALL
CELLS = [f"{HYBRID}/{target}" for target in ("onnx", "openvino", "onnx-fused", "onnx-int8")]
CELLS += [f"{name}/{target}" for name in KERNELS for target in ["onnx-fused"] + ["openvino"] * gate.ALL]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, store):
    text = ""
    for name in (HYBRID, *KERNELS):
        targets = [cell.partition("/")[2] for cell in CELLS if cell.startswith(f"{name}/")]
        text += f'[models.{name}]\nminiature = "{name}"\ntargets = {targets}\n'
    folder = gate.write_matrix(tmp_path_factory.mktemp("state"), text)
    return folder, gate.run(folder, f"--store={store}", "-k", "not drawn and not quality")


def export(outcome, cell):
    return outcome[0] / outcome[1].cells[cell]["artifact"]["path"]


@pytest.mark.parametrize("cell", CELLS)
def test_it_is_proven_through_its_state(outcome, cell):
    assert outcome[1].cells[cell]["status"] == "passed", outcome[1].output
    assert outcome[1].check(cell, "test_padded_decoding")["metrics"]["state_change"] == 0
    assert outcome[1].check(cell, "test_reordered_rows")["status"] == "passed"


def test_onnx_runtime_runs_the_scans_with_its_own_kernels(outcome):
    for name, kernel in ((HYBRID, "LinearAttention"), ("mamba2", "GatedDeltaNet")):
        graph = onnx.load(export(outcome, f"{name}/onnx-fused") / "model.onnx", load_external_data=False).graph
        assert {node.op_type for node in graph.node} & {kernel, "Scan", "Conv"} == {kernel}


def test_padding_on_either_side_of_a_later_step_leaves_the_state_of_the_tokens_alone(outcome):
    session = onnxruntime.InferenceSession(export(outcome, f"{HYBRID}/onnx") / "model.onnx")

    def run(*steps):
        pasts, mask = session.get_inputs()[3:], np.zeros((1, 0), np.int64)
        state = {
            port.name: np.zeros([1, *(n if isinstance(n, int) else 0 for n in port.shape[1:])], "f") for port in pasts
        }
        for ids in (np.array([step]) for step in steps):
            mask = np.concatenate([mask, ids > 0], 1)
            feeds = {"input_ids": ids, "attention_mask": mask, "position_ids": mask.cumsum(1)[:, -ids.shape[1] :]}
            state = dict(zip(state, session.run(None, feeds | state)[1:], strict=True))
        return [state[f"past_key_values.0.{kind}_state"] for kind in ("conv", "recurrent")]

    for padded, plain in zip(run([0, 30, 31, 32, 0, 0], [0, 0, 33, 0]), run([30, 31, 32, 33]), strict=True):
        assert np.abs(plain).max() > 0.01
        np.testing.assert_allclose(padded, plain, atol=1e-5)


def test_pytorch_is_timed_through_its_own_cache(outcome, store, tmp_path):
    text = '[models.m]\nminiature = "mamba2"\ntargets = ["onnx-fused"]\nbudgets.onnx-fused.min_speedup = 0.01\n'
    found = gate.run(gate.write_matrix(tmp_path, text), f"--store={store}", "-k", "speedup", timed=True)
    assert found.statuses() == {"m/onnx-fused": "passed"}, found.output


def test_a_foreign_export_may_spell_its_state_otherwise(outcome, store, tmp_path):
    with surgery.operate(export(outcome, f"{HYBRID}/onnx"), tmp_path / "other") as patient:
        for port in (*patient.graph.inputs, *patient.graph.outputs):
            if port.name.endswith("_state"):
                side, layer, kind = port.name.split(".")
                port.name = f"{side.partition('_')[0]}_{kind.partition('_')[0]}.{layer}"
    text = f'[models.m]\nminiature = "{HYBRID}"\ntargets = []\nartifacts.other.path = "other"\n'
    found = gate.run(gate.write_matrix(tmp_path, text), f"--store={store}", "-k", "test_padded_decoding")
    assert found.statuses() == {"m/other": "passed"}, found.output
