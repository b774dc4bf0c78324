"""Every CPU target and option, through all the suites."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from exportgate.exporters.onnx_dynamic import serving_cpu
from transformers import AutoModelForCausalLM

from exportgate import builtin_target
from tests import gate

OWN = ["pth", "onnx-nocache", "onnx-logprobs", "onnx-fused", "onnx-fp16", "onnx-int8", "onnx-int4", "onnx-int8-dynamic"]
OWN += ["openvino-fp16", "openvino-int8", "openvino-int4", "optimum", "optimum-int8", "ort", "genai"]
DERIVED = {
    "fixed": 'base = "openvino"\nstatic_shape = [2, 32]\nopset = 20',
    "optimum-plain": 'base = "optimum"\ncache = false\nopset = 19\nno_post_process = true',
    "last": 'base = "genai-int4"\nlast_logits = true',
    "from-optimum": 'base = "openvino"\nfrom = "optimum"',
}
CELLS = [f"llama/{target}" for target in [*OWN, "fixed", "last", "from-optimum"]]
CELLS += ["gemma4/safetensors", "gemma4/onnx-split", "gemma2/genai", "gpt2/onnx-int8", "gpt2/onnx-fp16"]
CELLS += ["own/onnx", *["mixtral/openvino", "llama/optimum-plain"] * gate.ALL]
# For CI, another cell has each of these targets, or is made from it.
AGAIN = {f"llama/{target}" for target in ("onnx-int4", "openvino-int8", "optimum", "genai")}
AGAIN |= {"gpt2/onnx-fp16", "gpt2/onnx-int8", "gemma2/genai"}
# CI has no time for these, which differ from others only in one step.
AGAIN |= {"llama/from-optimum", "llama/openvino-fp16"}
CELLS = [cell for cell in CELLS if gate.ALL or cell not in AGAIN]
CACHE = {"test_one_token_per_step", "test_several_tokens_per_step", "test_from_empty_cache", "test_across_windows"}
CACHE |= {"test_padded_decoding", "test_reordered_rows", "test_cached_matches_uncached"}
# A cell passes with checks skipped, so an export that lost its cache would pass too. Only these may be.
SKIPPED = {f"llama/{target}": CACHE for target in ("onnx-nocache", "onnx-logprobs", "fixed", "optimum-plain")}
SKIPPED |= {"gemma4/onnx-split": CACHE, "own/onnx": CACHE | {"test_tokenizer", "test_generation_settings"}}
SKIPPED["own/onnx"] |= {"test_stops_at_same_place"}
SKIPPED |= {"llama/ort": {"test_weights_stored_once", "test_precision", "test_weights_match", "test_no_randomness"}}
SKIPPED |= {cell: {"test_no_randomness"} for cell in ("llama/pth", "gemma4/safetensors")}
SKIPPED |= {cell: SKIPPED[cell] | {"test_far_positions"} for cell in ("llama/fixed", "own/onnx")}
OVER_BUDGET = {"test_within_budget", "test_own_inputs_within_budget", "test_size"}
OWN_CLASS = """
import torch

class Bigram(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(99, 32), torch.nn.Linear(32, 99)

    @classmethod
    def from_pretrained(cls, folder):
        model = cls()
        model.load_state_dict(torch.load(f"{folder}/weights.pt", weights_only=True))
        return model

    def forward(self, ids):
        return self.head(self.embed(ids).tanh())
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, store):
    folder = tmp_path_factory.mktemp("targets")
    manual = (Path(__file__).parent.parent / "docs" / "backends.md").read_text()
    (folder / "conftest.py").write_text(re.search(r"# conftest.py\n(.*?)```", manual, re.DOTALL)[1])
    (folder / "bigram.py").write_text(OWN_CLASS)
    (folder / "own").mkdir()
    torch.manual_seed(0)
    shapes = {"embed.weight": (99, 32), "head.weight": (99, 32), "head.bias": (99,)}
    torch.save({name: torch.randn(shape) for name, shape in shapes.items()}, folder / "own" / "weights.pt")
    (folder / "prompts.txt").write_text("My own prompt\n" + "far too long " * 999)
    text = "".join(f"[targets.{name}]\n{body}\n" for name, body in DERIVED.items())
    for model in dict.fromkeys(cell.partition("/")[0] for cell in CELLS):
        source = 'source = "own"\nclass = "bigram:Bigram"' if model == "own" else f'miniature = "{model}"'
        targets = [cell.partition("/")[2] for cell in CELLS if cell.startswith(f"{model}/")]
        text += f"[models.{model}]\n{source}\ntargets = {json.dumps(targets)}\n"
    text += '[models.unsupported]\nminiature = "gemma4"\ntargets = ["optimum"]\n'
    text += '[models.strict]\nminiature = "llama"\ntargets = ["onnx-int4"]\ninputs = "prompts.txt"\n'
    text += "budgets.onnx-int4 = { max_kl = 0.001, size_mb = 0.01 }\n"
    return gate.run(gate.write_matrix(folder, text), f"--store={store}")


@pytest.mark.parametrize("cell", CELLS)
def test_the_target_passes_every_suite(outcome, cell):
    found = outcome.cells[cell]
    others = {gate.name_of(check): check["message"] for check in found["checks"] if check["status"] != "passed"}
    # On a CPU with bf16 that is only measured, since a miniature has no default budgets.
    assert others.pop("test_runtime_defaults", "measured").startswith("measured")
    # A causal model's ONNX folder has one graph, and its task is not known until the miniature is made.
    assert others.pop("test_extra_graphs", "does not apply").startswith("does not apply")
    assert (found["status"], set(others)) == ("passed", SKIPPED.get(cell, set())), others
    assert len(found["checks"]) >= 27


def test_budgets_fail_a_sound_export_as_lossy(outcome):
    assert outcome.failed("strict/onnx-int4") == OVER_BUDGET
    assert outcome.check("strict/onnx-int4", "test_within_budget")["message"].startswith("Lossy, not broken")
    assert "1 of your inputs cut to fit" in outcome.cells["strict/onnx-int4"]["notes"]


def test_optimum_says_what_it_does_not_support(outcome):
    assert "does not support gemma4" in outcome.cells["unsupported/optimum"]["checks"][0]["message"]


def test_limits_by_design_are_stated(outcome):
    assert {"no cache", "no tokenizer for our text, so random ids stand in for it"} <= set(
        outcome.cells["own/onnx"]["notes"]
    )
    assert {"fixed shape", "batch up to 2", "length up to 32"} <= set(outcome.cells["llama/fixed"]["notes"])


@pytest.mark.skipif(not gate.ALL, reason="only in make test-all")
def test_optimums_options_reach_its_files(outcome, store):
    plain = onnx.load(store / "llama" / "optimum-plain" / "model.onnx", load_external_data=False)
    assert plain.opset_import[0].version == 19
    assert not any("past" in port.name for port in plain.graph.input)


def test_dynamic_int8_has_unsigned_weights_unless_it_is_for_vnni(store, tmp_path):
    kinds = {"onnx-int8-dynamic": onnx.TensorProto.UINT8, "only-vnni": onnx.TensorProto.INT8}
    text = '[targets.only-vnni]\nbase = "onnx-int8-dynamic"\ncpu = "vnni"\n'
    text += f'[models.cpus]\nminiature = "llama"\ntargets = {json.dumps(list(kinds))}\n'
    built = gate.run(gate.write_matrix(tmp_path, text), f"--store={store}", "-k", "test_signature")
    for target, dtype in kinds.items():
        folder = tmp_path / built.cells[f"cpus/{target}"]["artifact"]["path"]
        graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
        weights = {node.input[1] for node in graph.node if node.op_type == "MatMulInteger"}
        assert {tensor.data_type for tensor in graph.initializer if tensor.name in weights} == {dtype}


@pytest.mark.parametrize("name", ["onnx-int8-dynamic", "optimum-int8"])
def test_the_building_cpu_has_no_say_in_dynamic_int8(name):
    target = builtin_target(name)
    assert (serving_cpu(SimpleNamespace(options=target.settings)), target.environment) == ("avx2", None)


def test_variants_share_their_weights_on_disk(outcome, store, llama_onnx):
    folders = [llama_onnx, store / "llama" / "onnx-nocache", store / "llama" / "onnx-logprobs"]
    assert len({(folder / "model.onnx_data").stat().st_ino for folder in folders}) == 1


def test_attention_norms_and_rope_are_fused(outcome, store):
    graph = onnx.load(store / "llama" / "onnx-fused" / "model.onnx", load_external_data=False).graph
    counts = Counter(node.op_type for node in graph.node)
    assert [counts[name] for name in ("Attention", "RotaryEmbedding", "RMSNormalization", "Softmax")] == [2, 4, 5, 0]


def test_copied_variants_match_plain_pytorch(outcome, store, tmp_path, llama_checkpoint):
    """With none of our own code between the files and transformers."""
    model = AutoModelForCausalLM.from_pretrained(store / "gemma4" / "safetensors", attn_implementation="eager")
    ids = torch.randint(20, 300, (2, 40), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model(ids, output_hidden_states=True)
        plain = AutoModelForCausalLM.from_pretrained(llama_checkpoint)(ids).logits

    def run(target, file, outputs, **feeds):
        folder = shutil.copytree(store / target, tmp_path / file)
        return onnxruntime.InferenceSession(folder / file).run(outputs, feeds)

    hidden, full = run("gemma4/onnx-split", "backbone.onnx", ["hidden", "full_hidden"], input_ids=ids.numpy())
    (logits,) = run("gemma4/onnx-split", "lm_head.onnx", ["logits"], full_hidden=full)
    others = {"attention_mask": np.ones((2, 40), np.int64), "position_ids": np.tile(np.arange(40), (2, 1))}
    (logprobs,) = run("llama/onnx-logprobs", "model.onnx", ["token_logprobs"], input_ids=ids.numpy(), **others)
    np.testing.assert_allclose(hidden, expected.hidden_states[3], atol=1e-3)
    np.testing.assert_allclose(logits, expected.logits, atol=1e-4)
    losses = torch.nn.functional.cross_entropy(plain[:, :-1].transpose(1, 2), ids[:, 1:], reduction="none")
    np.testing.assert_allclose(logprobs, -losses, atol=1e-4)


def test_only_the_text_decoder_of_a_multimodal_model_is_exported(outcome, store):
    config = json.loads((store / "gemma4" / "onnx-split" / "config.json").read_bytes())
    assert config["architectures"] == ["Gemma4ForConditionalGeneration"]
    assert (
        outcome.cells["gemma4/onnx-split"]["artifact"]["bytes"]
        < outcome.cells["gemma4/safetensors"]["artifact"]["bytes"] / 2
    )
