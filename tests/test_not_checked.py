"""What is out of reach by design is listed as not checked, and is no proof."""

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
OUT_OF_REACH = [
    ("maskless/onnx", "test_rows_match_themselves_alone", "passed", "forward takes no attention_mask"),
    ("hidden/opaque", "test_cached_matches_uncached", "passed", "its cache's earlier entries"),
    ("hidden/opaque", "test_precision", "not checked", "the precision of its weights"),
    ("hidden/opaque", "test_weights_stored_once", "not checked", "repeats among its weights"),
    ("unseen/opaque", "test_weights_stored_once", "not checked", "repeats among its weights"),
]
ONLY_THOSE = " or ".join(f"{check}[{cell}]" for cell, check, _, _ in OUT_OF_REACH)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, store, llama_checkpoint):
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
    text += '[models.unseen]\nsource = "endless"\ntargets = ["opaque"]\n'
    gate.use_backends(gate.write_matrix(folder, text), "tests.unclear_backends")
    return gate.run(folder, f"--store={store}", "-k", f"{ONLY_THOSE} or test_stops_at_same_place[endless/safetensors]")


@pytest.mark.parametrize(("cell", "name", "ended", "part"), OUT_OF_REACH)
def test_it_is_listed_in_the_grid_the_manifest_and_the_card(outcome, store, cell, name, ended, part):
    assert outcome.check(cell, name)["outcome"] == ended, outcome.output
    listed = [line for line in outcome.output.splitlines() if line.startswith("Not checked in")]
    assert any(cell in line and part in line for line in listed), outcome.output
    manifest = json.loads((store / cell / "manifest.json").read_bytes())["verdicts"][cell]
    assert part in " ".join(manifest["not_checked"])
    assert part in (store / cell / "README.md").read_text().partition("## What was not")[2]


def test_a_cell_with_no_other_evidence_is_not_proven_and_another_cannot_make_up_for_it(outcome, store):
    verdicts = [cell["verdict"] for cell in outcome.cells.values()]
    assert (outcome.code, verdicts) == (5, ["passed", "passed", "passed", "not proven"])
    assert "3 out of reach" in outcome.output
    assert "the model takes no attention_mask" in outcome.cells["maskless/onnx"]["notes"]
    manifest = json.loads((store / "unseen/opaque/manifest.json").read_bytes())
    assert manifest["verdicts"]["unseen/opaque"]["passed"] is False
