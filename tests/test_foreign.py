"""Exports made elsewhere."""

import re
import shutil

import onnx
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import gate
from tests.catalogue import surgery
from tests.catalogue.faults import cache_drifts_int8, int8_keeps_five_bits, stale_weights


class Bare(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask=None):
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits


def rename(source, folder):
    with surgery.operate(source, folder) as patient:
        for port in (*patient.graph.inputs, *patient.graph.outputs):
            name = re.sub(r"(pa|pr)\w+\.(\d+)\.(.).*", r"\1_\3\2", port.name)
            port.name = {"input_ids": "tokens", "logits": "scores"}.get(name, name)


def as_pair(source, folder, merged):
    """optimum's older layouts: a graph for the prompt and one for each later token, apart or under an If."""
    surgery.copy_companions(source, folder)
    later = onnx.load(shutil.copytree(source, folder.with_suffix(".copy")) / "model.onnx")
    first = onnx.ModelProto.FromString(later.SerializeToString())
    ports, pasts = list(later.graph.input), list(later.graph.input[3:])
    del first.graph.input[3:]
    tensor = onnx.helper.make_tensor
    first.graph.initializer.extend([tensor("tail", 7, [3], [2, 0, 16]), tensor("nought", 1, [], [0])])
    nodes = [onnx.helper.make_node("Shape", ["input_ids"], ["rows"], end=1)]
    nodes += [onnx.helper.make_node("Concat", ["rows", "tail"], ["empty"], axis=0)]
    nodes += [onnx.helper.make_node("Expand", ["nought", "empty"], [f"no {past.name}"]) for past in pasts]
    for node in first.graph.node:
        node.input[:] = [f"no {name}" if name.startswith("past_key_values.") else name for name in node.input]
    for node in reversed(nodes):
        first.graph.node.insert(0, node)
    if not merged:
        onnx.save(first, folder / "decoder_model.onnx")
        onnx.save(later, folder / "decoder_with_past_model.onnx")
        return
    outputs = [onnx.ValueInfoProto.FromString(port.SerializeToString()) for port in later.graph.output]
    weights = list(first.graph.initializer)
    for branch in (first.graph, later.graph):
        del branch.input[:], branch.initializer[:]
        for port in branch.output:
            for node in branch.node:
                for names in (node.input, node.output):
                    names[:] = [f"inner {name}" if name == port.name else name for name in names]
            port.name = f"inner {port.name}"
    names = [port.name for port in outputs]
    choice = onnx.helper.make_node("If", ["use_cache_branch"], names, then_branch=later.graph, else_branch=first.graph)
    ports.append(onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    graph = onnx.helper.make_graph([choice], "merged", ports, outputs, weights)
    model = onnx.helper.make_model(graph, opset_imports=later.opset_import, ir_version=later.ir_version)
    onnx.save(model, folder / "decoder_model_merged.onnx")


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, store, llama_checkpoint, llama_onnx, llama_files):
    import openvino

    folder = tmp_path_factory.mktemp("foreign")
    bare = Bare(AutoModelForCausalLM.from_pretrained(llama_checkpoint, attn_implementation="eager")).eval()
    ids, free = torch.ones(2, 8, dtype=torch.long), {0: "batch", 1: "length"}
    torch.onnx.export(bare, (ids,), folder / "fixed.onnx")
    torch.onnx.export(bare, (ids, ids.clone()), folder / "masked.onnx", dynamic_shapes=(free, free))
    openvino.save_model(openvino.Core().read_model(llama_onnx / "model.onnx"), folder / "ir" / "a.xml", False)
    rename(llama_onnx, folder / "renamed")
    as_pair(llama_onnx, folder / "pair", merged=False)
    as_pair(llama_onnx, folder / "merged", merged=True)
    stale_weights(llama_onnx, folder / "stale")
    (folder / "stale" / "module_outputs.json").unlink()
    int8_keeps_five_bits(llama_files["onnx-int8"], folder / "collapsed")
    cache_drifts_int8(llama_files["onnx-int8"], folder / "drifting")
    (folder / "empty").mkdir()
    gate.write_matrix(
        folder,
        f"""
        [models.m]
        source = "{llama_checkpoint}"
        [models.m.artifacts]
        fixed.path = "fixed.onnx"
        masked.path = "masked.onnx"
        stateless.path = "ir"
        stateful.path = "{llama_files["openvino"]}"
        pair.path = "pair"
        merged.path = "merged"
        unmapped.path = "renamed"
        empty.path = "empty"
        drifting.path = "drifting"
        stale.path = "stale"
        collapsed.path = "collapsed"
        quantised.path = "{llama_files["onnx-int8"]}"
        overclaimed = {{ path = "{llama_files["onnx-int8"]}", precision = "fp32" }}
        mapped.path = "renamed"
        mapped.names = {{ {MAPPING} }}
        """,
    )
    selection = "not (stale or overclaimed or drifting or collapsed or stateful or mapped) or test_prompt or "
    selection += "test_precision or uncached or (collapsed and budget) or ((stateful or mapped) and kvcache)"
    return gate.run(folder, f"--store={store}", "-k", selection)


MAPPING = (
    'input_ids = "tokens", "past_key_values.{n}.key" = "pa_k{n}", "past_key_values.{n}.value" = "pa_v{n}", '
    '"present.{n}.key" = "pr_k{n}", "present.{n}.value" = "pr_v{n}"'
)


@pytest.mark.parametrize(
    ("name", "notes"),
    [
        ("fixed", ["no cache", "fixed shape", "right padding only", "batch up to 2", "length up to 8"]),
        ("masked", ["no cache"]),
        ("stateless", []),
        ("stateful", []),
        ("pair", []),
        ("merged", []),
        ("mapped", []),
        ("quantised", ["judged as int8, against PyTorch running its own weights"]),
    ],
)
def test_a_sound_export_passes_with_its_limits_stated(outcome, name, notes):
    cell = outcome.cells[f"m/{name}"]
    assert (cell["status"], cell["notes"]) == ("passed", notes), [check["message"] for check in cell["checks"]]
    decoding = outcome.check(f"m/{name}", "test_one_token_per_step")
    assert decoding["status"] == ("skipped" if "no cache" in notes else "passed")


def test_an_unknown_signature_shows_the_mapping_that_works(outcome):
    message = outcome.cells["m/unmapped"]["checks"][0]["message"]
    assert outcome.cells["m/unmapped"]["status"] == "error"
    assert "tokens int64[?, ?]" in message
    assert f"names = {{ {MAPPING} }}" in message


def test_a_folder_with_no_graph_is_an_error(outcome):
    assert "holds no ONNX graph" in outcome.cells["m/empty"]["checks"][0]["message"]


def test_the_cache_locates_the_layer_in_a_foreign_graph(outcome):
    assert "in layer 1 or after it" in outcome.check("m/stale", "test_prompt")["message"]


def test_an_export_is_held_to_the_precision_that_it_claims(outcome):
    assert outcome.failed("m/overclaimed") == {"test_prompt", "test_precision"}


def test_with_no_recipe_the_budgets_still_catch_a_collapse(outcome):
    assert "the default budget" in outcome.check("m/collapsed", "test_within_budget")["message"]


def test_with_no_recipe_an_export_must_still_agree_with_itself(outcome):
    assert "test_cached_matches_uncached" in outcome.failed("m/drifting")
    assert "cause:" not in outcome.check("m/drifting", "test_cached_matches_uncached")["message"]
