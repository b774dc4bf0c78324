"""Only the chosen experts run, they are quantised and read back, and a router's near-tie is no fault."""

import copy
import gc
import json
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import openvino
import pytest
import torch
from safetensors.torch import load_file, save_file

from exportgate.audit.weights.exact_twin import load_exact_weights
from exportgate.audit.weights.reading import read_artifact
from exportgate.audit.weights.weight_audit import audit_weights
from exportgate.core.precision import Precision
from exportgate.graphs.onnx_reader import read_graph
from exportgate.judge.tolerances import Tolerances, all_hold
from exportgate.make.patches import experts
from exportgate.make.rewrites import openvino_experts
from exportgate.make.rewrites.blockwise import quantise_blockwise, quantise_stacks
from exportgate.make.rewrites.fp16 import to_fp16
from exportgate.make.rewrites.fused_experts import fuse_experts
from exportgate.make.rewrites.grouped_products import grouped_products
from exportgate.make.rewrites.saving import load, save
from exportgate.make.tracing.to_onnx import trace
from exportgate.make.tracing.traceable import Traceable
from exportgate.miniatures.config import miniature_config
from exportgate.miniatures.miniature import write_miniature
from exportgate.miniatures.random_weights import random_model
from exportgate.models.pytorch.study import study
from exportgate.models.source import SourceModel
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD, TokenPlan
from exportgate.plan.pairing import Pairing
from exportgate.plan.sides import ARTIFACT
from exportgate.runtimes.base import Loading
from exportgate.runtimes.onnxruntime import OnnxRuntime
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS, TEXT_GENERATION
from tests import gate
from tests.catalogue import surgery
from tests.judging import Rounds, make_setup

# Each kind of experts, and whether QMoE computes it.
KINDS = {"gpt_oss": True, "mixtral": True, "longcat_flash": True, "llama4_text": True, "jetmoe": True}
KINDS |= {"ergo": False, "dbrx": False}
TRACED = list(KINDS)[: None if gate.ALL else 1]
WIDTH = 64
_TOKENS = torch.randn(2, 150, WIDTH, generator=torch.Generator().manual_seed(0))
# In the last, every token chooses alike, which takes more than one round.
INPUTS = [_TOKENS[:1, :1], _TOKENS[:, :5], _TOKENS, _TOKENS[:1, :1].repeat(1, 300, 1)]


class Layer(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.model = block

    def forward(self, tensors):
        result = self.model(tensors[0])
        return ((result[0] if isinstance(result, tuple) else result).view_as(tensors[0]),)


@cache
def _layer(kind):
    config = miniature_config(kind, None)
    # With 4 experts, one round would take all the rows.
    config.update({"num_local_experts": 16} if kind == "gpt_oss" else {})
    parts = random_model(config, "AutoModelForCausalLM", 0.15).modules()
    return Layer(next(part for part in parts if hasattr(part, "experts") or type(part).__name__ == "JetMoeMoE"))


def layer(kind):
    return copy.deepcopy(_layer(kind)).eval()


@torch.no_grad()
def error(run, original):
    pairs = [(run(each.contiguous().numpy()), original([each.contiguous()])[0].numpy()) for each in INPUTS]
    return max(np.abs(ours - theirs).max() / theirs.std() for ours, theirs in pairs)


def running(file, **loading):
    session = OnnxRuntime().load(file, Loading(TEXT_GENERATION, **loading))
    return lambda x: session.run({"x": x})["y"]


def stored(graph):
    return sum(weight.count for weight in graph.weights if weight.experts)


def edited(file, folder, edit):
    edit(model := load(file))
    save({file.name: model}, folder)
    return folder / file.name


@pytest.fixture(scope="module", params=TRACED)
def traced(request, tmp_path_factory):
    experts.patch(module := layer(request.param))
    module([example := torch.randn(2, 3, WIDTH)])
    traceable = Traceable(module, {"x": example}, ["y"], {name: {0: "b", 1: "t"} for name in "xy"})
    model = trace(traceable, opset=18).model
    gc.enable()
    save({"model.onnx": model}, folder := tmp_path_factory.mktemp(request.param))
    return request.param, folder / "model.onnx"


@pytest.mark.exports
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_form_for_tracing_is_the_same_function(kind, dense):
    module = layer(kind)
    if dense:
        experts.keep_dense(module)
    experts.patch(module)
    assert error(lambda x: module([torch.from_numpy(x)])[0].numpy(), layer(kind)) < 1e-5


@pytest.mark.exports
def test_both_runtimes_answer_as_the_layer_does(traced, tmp_path):
    kind, file = traced
    onnx.checker.check_model(file, full_check=True)
    assert [entry.domain for entry in onnx.load(file).opset_import] == [""]
    assert error(running(file), layer(kind)) < 1e-5
    converted = openvino_experts.convert(file, tmp_path)
    assert "GroupedMatMul" in {op.get_type_name() for op in converted.get_ops()}
    compiled = openvino.Core().compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert error(lambda x: compiled(x)[0], layer(kind)) < 1e-5


@pytest.mark.exports
def test_only_the_chosen_experts_run(traced, tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(traced[1], options)
    session.run(None, {"x": INPUTS[0].contiguous().numpy()})
    ran = [event["args"].get("op_name") for event in json.loads(Path(session.end_profiling()).read_bytes())]
    products = len(list(grouped_products(load(traced[1]))))
    assert 0 < ran.count("Pad") <= 2 * products < ran.count("If")


@pytest.mark.exports
@pytest.mark.parametrize(
    ("precision", "edit", "fuses"),
    [
        ("int8", partial(quantise_blockwise, bits=8), True),
        ("int4", partial(quantise_blockwise, bits=4), True),
        ("int8", partial(quantise_stacks, bits=8), False),
        ("int4", partial(quantise_stacks, bits=4), False),
    ],
)
def test_quantised_experts_make_an_exact_twin(traced, tmp_path, precision, edit, fuses):
    kind, twin = traced[0], layer(traced[0])
    graph = read_graph(file := edited(traced[1], tmp_path, edit))
    assert not graph.problems
    assert ("QMoE" in graph.operators) == (fuses and KINDS[kind])
    assert {weight.precision for weight in graph.weights if weight.experts} == {precision}
    assert stored(graph) == stored(read_graph(traced[1]))
    assert load_exact_weights(twin, [file]).share == 1
    assert error(running(file, round_activations=False), twin) < 1e-5
    assert error(running(file), twin) < 0.2


def test_the_fused_kernel_answers_as_the_layer_does(traced, tmp_path):
    file = edited(traced[1], tmp_path, fuse_experts)
    assert ("MoE" in read_graph(file).operators) == KINDS[traced[0]]
    assert error(running(file), layer(traced[0])) < 1e-5
    save_file(layer(traced[0]).state_dict(), tmp_path / "model.safetensors")
    found = audit_weights(Checkpoint(tmp_path, ""), [file])
    assert (found.share > 0.99, found.faults) == (True, ())


def test_experts_are_stored_in_fp16(traced, tmp_path):
    file = edited(traced[1], tmp_path, partial(to_fp16, large=()))
    assert {weight.precision for weight in read_graph(file).weights if weight.experts} == {"fp16"}
    assert error(running(file), layer(traced[0])) < 0.02


def test_a_gate_that_is_not_quite_qmoes_is_left_alone(traced, tmp_path):
    def bend(model):
        patient = surgery.Patient(model)
        patient.wrap(list(grouped_products(model))[-1].rows, lambda rows: patient.op("Mul", rows, 1.05))
        quantise_blockwise(model, 8)

    assert "QMoE" not in read_graph(edited(traced[1], tmp_path, bend)).operators


@pytest.mark.exports
@pytest.mark.parametrize("bits", [32, 8, 4])
@pytest.mark.parametrize("drift", [0, 0.02])
def test_a_stale_expert_is_named_at_any_precision(traced, tmp_path, bits, drift):
    def move(stack):
        stack[2] += drift * stack.std() * np.random.default_rng(0).standard_normal(stack[2].shape)
        return stack

    def spoil(model):
        surgery.Patient(model).edit_weight(list(grouped_products(model))[-1].stack, move)
        if bits < 32:
            quantise_blockwise(model, bits)

    save_file(layer(traced[0]).state_dict(), tmp_path / "model.safetensors")
    found = audit_weights(Checkpoint(tmp_path, ""), [edited(traced[1], tmp_path, spoil)])
    assert found.share > 0.99
    # DBRX's checkpoint has all its experts in one matrix, so there is no sibling to hold a 4-bit one against.
    if (traced[0], bits) != ("dbrx", 4):
        assert [fault.expert for fault in found.faults] == [None if traced[0] == "dbrx" else 2] * bool(drift)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("block", [0, 32])
@pytest.mark.parametrize("zeros", [False, True])
def test_qmoe_is_read_as_onnx_runtime_reads_it(tmp_path, bits, block, zeros):
    chance, tensors, count = np.random.default_rng(0), {}, 3
    for name, (rows, columns) in {"a": (64, 64), "b": (64, 32)}.items():
        groups = (count, rows, columns // block) if block else (count, rows)
        tensors[name] = chance.integers(0, 256, (count, rows, columns * bits // 8), np.uint8)
        tensors[f"{name}s"] = chance.random(groups, np.float32) / 2**bits
        tensors[f"{name}z"] = chance.integers(0, 256, (*groups[:-1], -(-groups[-1] * bits // 8)), np.uint8)
    tensors = {name: array for name, array in tensors.items() if zeros or "z" not in name}
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (float[3,64] x, float[3,3] p) => (float[3,64] y) {{
            y = com.microsoft.QMoE<
                k = 1, normalize_routing_weights = 1, {"block_size = 32, " * bool(block)} expert_weight_bits = {bits},
                activation_type = "swiglu", swiglu_fusion = 1, activation_alpha = 1.0, activation_beta = 0.0
            >(x, p, a, as, "", b, bs{', "", "", "", "", az, bz' * zeros})
        }}""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in tensors.items())
    onnx.save(model, file := tmp_path / "model.onnx")
    feeds = {"x": chance.standard_normal((count, 64), np.float32), "p": np.eye(count, dtype=np.float32)}
    answer = OnnxRuntime().load(file, Loading(TEXT_GENERATION, round_activations=False)).run(feeds)["y"]
    contents = read_artifact([file])
    assert (len(contents.matrices), contents.unread) == (2 * count, ())
    for number, (row, expected) in enumerate(zip(feeds["x"], answer, strict=True)):
        inner = contents.matrices[number].read() @ row
        gated = inner[::2] / (1 + np.exp(-inner[::2])) * inner[1::2]
        np.testing.assert_allclose(contents.matrices[count + number].read() @ gated, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("config", "is_moe"),
    [
        ({"num_local_experts": 8}, True),
        ({"text_config": {"n_routed_experts": 8}}, True),
        ({"index_topk": 2048}, True),
        ({"text_config": {"num_experts": None, "top_k_experts": 0}}, False),
        ({"_name_or_path": "acme/tax-expert", "id2label": {"0": "expert"}}, False),
    ],
)
def test_only_a_setting_that_is_on_makes_a_router(tmp_path, config, is_moe):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert replace(make_setup().source, checkpoint=Checkpoint(tmp_path, "")).is_moe == is_moe


def rewritten(source, folder, change):
    surgery.copy(source, folder)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        change(name, weight)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def tie(gap, seed):
    """In each router, the scores of experts 0 and 1 differ by about `gap`, either way."""

    def change(name, weight):
        if name.endswith(".gate.weight"):
            weight[1] = weight[0] * (1 + gap * torch.randn(WIDTH, generator=torch.Generator().manual_seed(seed)))

    return change


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return with_ties("mixtral", tmp_path_factory.mktemp("tied"))


def with_ties(model_type, folder):
    write_miniature(model_type, TEXT_GENERATION, folder / "plain")
    checkpoint = Checkpoint(rewritten(folder / "plain", folder / "tied", tie(1e-6, 0)), "")
    return SourceModel(TASKS[TEXT_GENERATION], checkpoint, study(TASKS[TEXT_GENERATION], checkpoint, None))


def scaled(ending, factor):
    return lambda name, weight: weight.mul_(factor if name.endswith(ending) else 1)


def verdicts(source, folder, changes, precision=None):
    """Whether a changed copy of the source passes: with no ties tried, and with them."""
    copied = rewritten(source.checkpoint.folder, folder, lambda *pair: [change(*pair) for change in changes])
    precision, reference = precision or Precision(), cache(source.reference)
    artifact = replace(source, checkpoint=Checkpoint(copied, "")).reference(precision.twin)
    rows = np.random.default_rng(0).integers(20, 300, (2, 40)).tolist()
    probe = Probe("padded steps", plan=TokenPlan.of(rows[0], [PAD] * 9 + rows[1][9:], last_steps=(4, 1)))

    def respond(request):
        return request.ask(artifact if request.side == ARTIFACT else reference(request.side.rounding))

    def passes(is_moe):
        pairing = Pairing(source.facts, precision, (probe,), is_moe)
        judged = Rounds(respond).settle(
            lambda answers: Tolerances(pairing, answers).judge(probe, pairing.actual(probe))
        )
        return all_hold(judged.measures)

    return passes(is_moe=False), passes(is_moe=True)


@pytest.mark.exports
def test_a_near_tie_may_go_either_way(tied, tmp_path):
    assert verdicts(tied, tmp_path / "copy", [tie(1e-6, 1)]) == (False, True)


@pytest.mark.exports
@pytest.mark.parametrize(
    "fault", [scaled("layers.1.self_attn.q_proj.weight", 1.01), scaled("experts.1.w2.weight", 1.01)]
)
def test_a_near_tie_excuses_no_fault(tied, tmp_path, fault):
    assert verdicts(tied, tmp_path / "copy", [tie(1e-6, 1), fault]) == (False, False)


@pytest.mark.exports
def test_a_hybrids_ties_are_found_in_each_row_alone(tmp_path):
    hybrid = with_ties("qwen3_next", tmp_path)
    assert verdicts(hybrid, tmp_path / "copy", [tie(1e-6, 1)]) == (False, True)


def test_another_choice_is_a_fault_where_there_is_no_tie(tied, tmp_path):
    apart = Checkpoint(rewritten(tied.checkpoint.folder, tmp_path / "apart", tie(0.02, 0)), "")

    def swap(name, weight):
        if name.endswith(".gate.weight"):
            weight[[0, 1]] = weight[[1, 0]]

    assert verdicts(replace(tied, checkpoint=apart), tmp_path / "copy", [swap]) == (False, False)


@pytest.mark.exports
def test_a_twins_changed_choices_hide_no_fault(tied, tmp_path):
    near = replace(tied, checkpoint=Checkpoint(rewritten(tied.checkpoint.folder, tmp_path / "near", tie(3e-4, 0)), ""))
    fp16, fault = Precision.claimed("fp16"), scaled("layers.1.self_attn.q_proj.weight", 1.05)
    assert verdicts(near, tmp_path / "sound", [tie(3e-4, 1)], fp16)[1]
    assert verdicts(near, tmp_path / "faulty", [fault], fp16) == (True, False)


@pytest.mark.skipif(not gate.ALL, reason="only in make test-all")
def test_the_gate_on_a_router_that_ties(tied, tmp_path, store):
    entry = f'[models.tied]\nsource = "{tied.checkpoint.folder}"\n'
    gate.write_matrix(tmp_path, entry + 'targets = ["onnx", "openvino"]\n')
    sound = gate.run(tmp_path, f"--store={store}", "-m", "not latency")
    assert sound.code == 0, sound.output
    assert not [check["id"] for cell in sound.cells.values() for check in cell["checks"] if check["inconclusive"]]
    with surgery.operate(tmp_path / sound.cells["tied/onnx"]["artifact"]["path"], tmp_path / "planted") as patient:
        surgery.sharpen_attention(patient)
    gate.write_matrix(tmp_path, entry + 'artifacts.planted.path = "planted"\n')
    faulty = gate.run(tmp_path, f"--store={store}", "-k", "test_not_broken")
    assert "test_not_broken" in faulty.failed("tied/planted"), faulty.output
