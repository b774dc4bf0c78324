"""Fine-tunes through the real command: their own exports pass, and those that lack the adapter fail by that name."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft.tuners.lora import Linear
from safetensors.numpy import save_file

from exportgate.audit.weights.adapter_share import adapter_shares
from exportgate.sources.checkpoint import Checkpoint
from tests import gate
from tests.test_adapter_merging import lora, resolved, train
from tests.test_foreign import Bare

MATRIX = """
[models.strong]
source = "strong"
targets = ["onnx"]
artifacts.bare.path = "{onnx}"

[models.faint]
source = "{base}"
adapter = "faint"
targets = ["onnx", "onnx-int8"]
artifacts.bare8.path = "{int8}"

[models.norms]
source = "norms"
artifacts.bare.path = "{onnx}"
"""
MISSING = "he adapter is missing"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, llama_checkpoint, llama_files):
    folder = tmp_path_factory.mktemp("adapters")
    train(llama_checkpoint, folder / "strong", lora(use_dora=True), size=0.5)
    train(llama_checkpoint, folder / "faint", lora(target_modules="all-linear"), size=2e-4)
    # It changes no matrix, so only the answers can show it.
    trained = train(llama_checkpoint, folder / "norms", lora(modules_to_save=["norm"]), size=0)
    trained.base_model.model.model.norm.modules_to_save["default"].weight.data *= 1.2
    trained.save_pretrained(folder / "norms")
    paths = {"onnx": llama_files["onnx"], "int8": llama_files["onnx-int8"], "base": llama_checkpoint}
    return gate.write_matrix(folder, MATRIX.format(**paths))


@pytest.fixture(scope="module")
def outcome(folder, store):
    return gate.run(folder, f"--store={store}", "-k", "test_prompt or test_weights_match")


@pytest.mark.parametrize("cell", ["strong/onnx", "faint/onnx", "faint/onnx-int8"])
def test_a_fine_tunes_own_exports_pass(outcome, cell):
    found, name = outcome.cells[cell], cell.partition("/")[0]
    assert [check["status"] for check in found["checks"]] == ["passed"] * 2, outcome.output
    assert found["adapter"]["source"] == name
    assert f"adapter {name} on " in outcome.output
    assert found["exact_twin"] == cell.endswith("int8")


def test_weights_say_nothing_of_an_adapter_that_changes_no_matrix(outcome):
    check = outcome.check("norms/bare", "test_weights_match")
    assert "no matrix that it changes was found" in " ".join(check["not_checked"])


def test_a_second_adapter_reuses_the_traced_graph(outcome, folder, store):
    def graphs(model):
        needs = json.loads((store / model / "onnx" / "manifest.json").read_bytes())["needs"]
        return [need for need in needs if (store / ".store" / need / "model.onnx").is_file()]

    paths = {name: folder / outcome.cells[f"{name}/onnx"]["artifact"]["path"] for name in ("strong", "faint")}
    assert paths["strong"].resolve() != paths["faint"].resolve()
    assert graphs(paths["strong"].parent) == graphs(paths["faint"].parent) != []


@pytest.mark.parametrize(
    ("cell", "checks"),
    [
        ("strong/bare", ["test_prompt", "test_weights_match"]),
        ("faint/bare8", ["test_weights_match"]),
        ("norms/bare", ["test_prompt"]),
    ],
)
def test_the_bare_base_fails_and_the_diagnosis_says_why(outcome, cell, checks):
    assert outcome.failed(cell) == set(checks)
    assert all(MISSING in outcome.check(cell, check)["message"] for check in checks), outcome.output


def test_a_wrong_merge_fails_against_the_unmerged_reference(tmp_path, folder, monkeypatch):
    """The merged copy and every export of it agree with each other, and PEFT's own forward pass does not."""
    right = Linear.get_delta_weight
    monkeypatch.setattr(Linear, "get_delta_weight", lambda *given: right(*given) / 2)
    shutil.copytree(folder / "faint", tmp_path / "faint")
    settings = json.loads((file := tmp_path / "faint" / "adapter_config.json").read_bytes())
    file.write_text(json.dumps(settings | {"lora_alpha": 800}))
    # This leaves the wrong merge in the store, where the run finds it.
    resolved(tmp_path / "faint")
    arguments = "--model=faint", "--target=safetensors", "--store=store", "--no-diagnosis"
    outcome = gate.run(tmp_path, *arguments, "-k", "test_prompt or test_weights_match")
    assert outcome.failed("faint/safetensors") == {"test_prompt"}, outcome.output


def test_a_baseline_sees_a_changed_adapter(tmp_path, folder, store, llama_checkpoint):
    arguments = f"--model={llama_checkpoint}", "--adapter", "tuned", "--target=safetensors", f"--store={store}"
    shutil.copytree(folder / "faint", tmp_path / "tuned")
    assert gate.run(tmp_path, *arguments, "-k", "test_signature", "--save-baseline=old.json").code == 0
    shutil.copytree(folder / "strong", tmp_path / "tuned", dirs_exist_ok=True)
    outcome = gate.run(tmp_path, *arguments, "-k", "test_drift", "--baseline=old.json")
    assert outcome.cells["tiny/safetensors"]["changes"] == ["weights", "adapter"]
    assert outcome.check("tiny/safetensors", "test_drift")["metrics"]["drift"] > 0.01


def rounded(matrix, bits):
    """With a range that is clipped, as a calibrated quantiser's is."""
    step = 0.9 * np.abs(matrix).max(1, keepdims=True) / (2 ** (bits - 1) - 1)
    return (np.clip((matrix / step).round(), 1 - 2 ** (bits - 1), 2 ** (bits - 1) - 1) * step).astype(np.float32)


@pytest.mark.parametrize(
    ("size", "merged_in", "fault"),
    [(2e-3, "abc", None), (2e-3, "", "missing: in 3 of the 3"), (2e-3, "ac", "from 1 of the 3"), (1e-7, "", None)],
)
def test_a_change_far_under_one_step_shows_matrix_by_matrix(tmp_path, size, merged_in, fault):
    chance = np.random.default_rng(0)
    base = {name: chance.standard_normal((256, 256), np.float32) for name in "abc"}
    merged = {name: each + size * chance.standard_normal(each.shape, np.float32) for name, each in base.items()}
    stored = {name: rounded((merged if name in merged_in else base)[name], 8) for name in base}
    for name, weights in {"base": base, "merged": merged, "stored": stored}.items():
        (tmp_path / name).mkdir()
        save_file(weights, tmp_path / name / "model.safetensors")
    sides = (Checkpoint(tmp_path / name, "") for name in ("merged", "base"))
    shares = adapter_shares(*sides, [tmp_path / "stored" / "model.safetensors"])
    assert (fault in shares.fault) if fault else shares.fault is None
    assert shares.settled == (size > 1e-7)


@pytest.mark.parametrize(("scale", "words"), [(0.25, "merged at 25% of its scale"), (2, "merged at 200% of its scale")])
def test_an_adapter_at_the_wrong_scale_is_not_called_missing(tmp_path, scale, words):
    base, change = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    for name, share in {"base": 0, "merged": 1, "stored": scale}.items():
        (tmp_path / name).mkdir()
        save_file({"a": base + np.float32(0.01 * share) * change}, tmp_path / name / "model.safetensors")
    sides = (Checkpoint(tmp_path / name, "") for name in ("merged", "base"))
    assert words in adapter_shares(*sides, [tmp_path / "stored" / "model.safetensors"]).fault


if gate.ALL:

    def test_a_lora_that_is_kept_as_branches_passes(tmp_path, llama_checkpoint, store):
        unmerged = train(llama_checkpoint, tmp_path / "tuned", lora(), size=0.2).eval()
        unmerged.set_attn_implementation("eager")
        ids = torch.ones(2, 8, dtype=torch.long)
        torch.onnx.export(Bare(unmerged).eval(), (ids,), tmp_path / "branches.onnx", optimize=False)
        arguments = "--model=tuned", "--artifact=branches.onnx", f"--store={store}"
        outcome = gate.run(tmp_path, *arguments, "-k", "test_prompt or test_weights_match")
        assert outcome.code == 0, outcome.output
