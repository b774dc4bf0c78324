"""Checks that run and cannot tell."""

import json
import shutil

import pytest
import torch

from tests import gate

MASKLESS = """
import torch

class Running(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(99, 32), torch.nn.Linear(32, 99, bias=False)

    @classmethod
    def from_pretrained(cls, folder):
        model = cls()
        model.load_state_dict(torch.load(f"{folder}/weights.pt", weights_only=True))
        return model

    def forward(self, ids, **ignored):
        return self.head((self.embed(ids).cumsum(1) / 4).sin())
"""
UNCLEAR = [
    ("maskless/onnx", "test_rows_match_themselves_alone", "forward takes no attention_mask"),
    ("endless/safetensors", "test_stops_at_same_place", "one whose reply ends"),
    ("hidden/opaque", "test_cached_matches_uncached", "no tensor of its cache"),
    ("hidden/opaque", "test_precision", "weights cannot be read"),
    ("hidden/opaque", "test_weights_stored_once", "weights cannot be read"),
]
ONLY_THOSE = " or ".join(f"{check}[{cell}]" for cell, check, _ in UNCLEAR)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, llama_checkpoint):
    folder = tmp_path_factory.mktemp("unclear")
    (folder / "running.py").write_text(MASKLESS)
    (folder / "running").mkdir()
    torch.manual_seed(0)
    torch.save({f"{name}.weight": torch.randn(99, 32) for name in ("embed", "head")}, folder / "running" / "weights.pt")
    endless = shutil.copytree(llama_checkpoint, folder / "endless")
    (endless / "generation_config.json").write_text('{"eos_token_id": 1}')
    text = '[models.maskless]\nsource = "running"\nclass = "running:Running"\n'
    text += '[models.endless]\nsource = "endless"\ntargets = ["safetensors"]\n'
    text += '[models.hidden]\nminiature = "llama"\ntargets = ["opaque"]\n'
    gate.use_backends(gate.write_matrix(folder, text), "tests.unclear_backends")
    return folder


@pytest.fixture(scope="module")
def outcome(folder, store):
    return gate.run(folder, f"--store={store}", "-k", f"{ONLY_THOSE} or test_prompt[maskless/onnx]")


@pytest.mark.parametrize(("cell", "name", "cause"), UNCLEAR)
def test_it_is_no_pass_and_says_what_would_settle_it(outcome, cell, name, cause):
    check = outcome.check(cell, name)
    assert (check["status"], check["inconclusive"]) == ("skipped", True), check["message"]
    assert any(
        cause in line for line in outcome.output.splitlines() if line.startswith("Inconclusive") and name in line
    )


def test_a_cell_with_no_other_evidence_is_not_proven_and_another_cannot_make_up_for_it(outcome, store):
    assert (outcome.code, list(outcome.statuses().values())) == (5, ["passed", "skipped", "skipped"])
    assert all(words in outcome.output for words in ("1/1 (1 inconclusive)", "0/0 (3 inconclusive)", "not proven"))
    assert "the model takes no attention_mask" in outcome.cells["maskless/onnx"]["notes"]
    manifest = json.loads((store / outcome.cells["hidden/opaque"]["artifact"]["path"] / "manifest.json").read_bytes())
    assert manifest["verdicts"]["hidden/opaque"]["passed"] is False
