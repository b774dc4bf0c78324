"""Weights are read back as the runtime reads them, wrong ones are located, and sound ones raise no alarm."""

import math
import os
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import save_file

from exportgate.audit.weights.exact_twin import load_exact_weights
from exportgate.audit.weights.reading import read_artifact
from exportgate.audit.weights.weight_audit import audit_weights
from exportgate.sources.checkpoint import Checkpoint

PRECISIONS = ["fp32", "fp16", "int8", "int4"]


def noise(*shape, seed=0):
    """Return random weights, which are the same for the same shape and seed."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) / 20


def random_bytes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def node(operator, inputs, output="y", **attributes):
    """Return an ONNX node. Names are separated by commas, and "ms:" marks one of ONNX Runtime's own operators."""
    domain = "com.microsoft" if operator.startswith("ms:") else ""
    operator = operator.removeprefix("ms:")
    return helper.make_node(operator, inputs.split(","), output.split(","), domain=domain, **attributes)


def save_graph(file, nodes, tensors, input_dtype=np.float32, **options):
    """Write a graph from `x` to `y`, whose initializers are these arrays or TensorProtos, and return its file."""
    initializers = []
    for name, tensor in tensors.items():
        if not isinstance(tensor, TensorProto):
            tensor = numpy_helper.from_array(np.asarray(tensor), name)
        initializers.append(tensor)
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(input_dtype)), None)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "g", [x], [y], initializers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), file, **options)
    return file


def rounded(matrix, bits, clip=1.0):
    """Return the nearest codes, and a scale for each 32 values of a row. A `clip` under 1 shrinks the range."""
    blocks = matrix.reshape(*matrix.shape[:-1], -1, 32)
    largest_code = 2 ** (bits - 1) - 1
    peaks = np.abs(blocks).max(-1, keepdims=True)
    scales = np.where(peaks == 0, 1, peaks * clip / largest_code).astype(np.float32)
    codes = np.rint(blocks / scales).clip(-largest_code, largest_code)
    return codes.reshape(matrix.shape), scales[..., 0]


def export(folder, arrays, precision="fp32"):
    """Write a graph that holds each array, or each pair of codes and scales, and return a list of its one file."""
    nodes = []
    tensors = {}
    for n, array in enumerate(arrays):
        if precision.startswith("fp"):
            tensors[f"w{n}"] = array.astype(precision.replace("fp", "float"))
            continue
        codes, scales = array if isinstance(array, tuple) else rounded(array, int(precision.removeprefix("int")))
        dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, precision.upper()))
        tensors[f"w{n}"] = codes.astype(np.int8).astype(dtype)
        tensors[f"s{n}"] = scales
        nodes.append(node("DequantizeLinear", f"w{n},s{n}", f"d{n}", axis=codes.ndim - 1, block_size=32))
    return [save_graph(folder / "model.onnx", nodes, tensors)]


@pytest.fixture
def audit(tmp_path):
    """A function that audits an artifact which holds `arrays` against a checkpoint which holds `sources`."""

    def run(sources, arrays, precision="fp32"):
        save_file({name: torch.tensor(array) for name, array in sources.items()}, tmp_path / "model.safetensors")
        return audit_weights(Checkpoint(tmp_path, ""), export(tmp_path, arrays, precision))

    return run


def fault_places(found):
    """Return the tensor, the expert, the rows and the columns of each of an audit's faults."""
    return sorted((fault.tensor, fault.expert, fault.rows, fault.columns) for fault in found.faults)


# Reading


def packed_product(bits, zeros):
    """Return the nodes and tensors of a MatMulNBits whose zero points are "packed", "float" or "none"."""
    tensors = {"w": random_bytes(24, 3, 4 * bits), "s": noise(72)}
    if zeros == "packed":
        tensors["z"] = random_bytes(24, math.ceil(3 * bits / 8))
    elif zeros == "float":
        tensors["z"] = noise(24, 3) + 2
    return [node("ms:MatMulNBits", ",".join(["x", *tensors]), K=80, N=24, bits=bits, block_size=32)], tensors


def integer_product(transposed):
    """Return the nodes and tensors that quantize_dynamic makes of a MatMul."""
    nodes = [
        node("DynamicQuantizeLinear", "x", "q,xs,xz"),
        node("MatMulInteger", "q,t,xz,z" if transposed else "q,w,xz,z", "p"),
        node("Cast", "p", "f", to=TensorProto.FLOAT),
        node("Mul", "xs,s", "both"),
        node("Mul", "f,both"),
    ]
    if transposed:
        nodes.insert(0, node("Transpose", "w", "t"))
    weight = random_bytes(24, 80) if transposed else random_bytes(80, 24)
    return nodes, {"w": weight, "s": noise(24), "z": random_bytes(24)}


def dequantised_product(tensors, **attributes):
    """Return the nodes and tensors of a DequantizeLinear that feeds a MatMul."""
    return [node("DequantizeLinear", ",".join(tensors), "d", **attributes), node("MatMul", "x,d")], tensors


NIBBLES = helper.make_tensor("w", TensorProto.INT4, (80, 24), (random_bytes(80, 24) % 16).astype(int) - 8)
PRODUCTS = {
    **{f"nbits{b}-{z}": packed_product(b, z) for b in (2, 4, 8) for z in ("none", "packed")},
    "nbits4-float": packed_product(4, "float"),
    "integer": integer_product(transposed=False),
    "integer-transposed": integer_product(transposed=True),
    "fused": (
        [node("ms:DynamicQuantizeMatMul", "x,w,s,z")],
        {"w": random_bytes(80, 24), "s": noise(24), "z": random_bytes(24)},
    ),
    "per-tensor": dequantised_product({"w": random_bytes(80, 24), "s": np.float32(0.1), "z": np.uint8(7)}),
    "per-axis": dequantised_product({"w": random_bytes(80, 24, dtype=np.int8), "s": noise(80)}, axis=0),
    "per-block": dequantised_product({"w": NIBBLES, "s": noise(3, 24)}, axis=0, block_size=32),
}
LOOKUPS = {
    "then-dequantised": (
        [node("Gather", "w,x", "g"), node("DequantizeLinear", "g,s,z")],
        {"w": random_bytes(80, 64), "s": np.float32(0.1), "z": np.uint8(7)},
    ),
    "blocks": (
        [node("Reshape", "w,to", "r"), node("ms:GatherBlockQuantized", "r,x,s,z", bits=4, block_size=32)],
        {"w": random_bytes(80, 2, 16), "to": np.array([80, -1]), "s": noise(80, 2), "z": random_bytes(80, 1)},
    ),
}


@pytest.mark.parametrize("form", [*PRODUCTS, *LOOKUPS])
def test_a_weight_is_read_as_onnx_runtime_reads_it(tmp_path, form):
    fed = np.arange(80) if form in LOOKUPS else np.eye(80, dtype=np.float32)
    file = save_graph(tmp_path / "model.onnx", *(PRODUCTS | LOOKUPS)[form], input_dtype=fed.dtype)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(file, options).run(None, {"x": fed})
    contents = read_artifact([file])
    (matrix,) = contents.matrices
    assert not contents.unread
    assert matrix.is_lookup_table == (form in LOOKUPS)
    np.testing.assert_allclose(matrix.lines(int("nbits" in form)), expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(matrix.lines(1, np.array([7, 3]), slice(5, 9)), matrix.read()[5:9, [7, 3]].T)


@pytest.mark.parametrize(
    ("form", "activations"), [("nbits4-none", "fp32"), ("per-block", "int8-block"), ("integer", "int8-tensor")]
)
def test_the_graph_tells_how_activations_are_rounded(tmp_path, form, activations):
    nodes, tensors = PRODUCTS[form]
    assert read_artifact([save_graph(tmp_path / "a.onnx", nodes, tensors)]).activations == activations
    calibrated = [node("QuantizeLinear", "x,s", "c"), *nodes]
    assert read_artifact([save_graph(tmp_path / "b.onnx", calibrated, tensors)]).activations is None


def test_a_table_is_read_though_its_rows_are_moved_before_they_are_dequantised(tmp_path):
    nodes = [node("Gather", "w,x", "g"), node("Transpose", "g", "t", perm=[2, 0, 1]), node("DequantizeLinear", "t,s")]
    file = save_graph(tmp_path / "model.onnx", nodes, {"w": random_bytes(32, 4), "s": np.float32(2)})
    (matrix,) = read_artifact([file]).matrices
    np.testing.assert_array_equal(matrix.read(), random_bytes(32, 4) * 2.0)


def test_inline_constants_in_branches_stay_on_disk(tmp_path):
    inner = helper.make_graph([node("Constant", "", value=numpy_helper.from_array(noise(64, 48)))], "inner", [], [])
    (matrix,) = read_artifact([save_graph(tmp_path / "model.onnx", [node("If", "x", then_branch=inner)], {})]).matrices
    np.testing.assert_array_equal(matrix.read(), noise(64, 48))
    with (tmp_path / "model.onnx").open("r+b") as file:
        file.seek(file.read().index(noise(64, 48).tobytes()))
        file.write(np.float32(7).tobytes())
    assert matrix.read()[0, 0] == 7


def test_graphs_that_share_a_file_share_its_matrices(tmp_path):
    (tmp_path / "other").mkdir()
    file = save_graph(tmp_path / "a.onnx", [], {"w": noise(64, 48)}, save_as_external_data=True, location="data")
    for name in ("a.onnx", "data"):
        os.link(tmp_path / name, tmp_path / "other" / name)
    assert len(read_artifact([file, tmp_path / "other/a.onnx"]).matrices) == 1


def test_what_cannot_be_read_is_unknown(tmp_path):
    short = save_graph(tmp_path / "short.onnx", [], {"w": noise(64, 48)}, save_as_external_data=True, location="data")
    os.truncate(tmp_path / "data", 100)
    other = save_graph(tmp_path / "other.onnx", [node("ms:MatMulBnb4", "x,b")], {"b": random_bytes(2048)})
    for name in ("bad.onnx", "bad.xml", "model.safetensors"):
        (tmp_path / name).write_text("version https://git-lfs")
    found = audit_weights(Checkpoint(tmp_path, ""), [short, other, tmp_path / "bad.onnx"])
    assert (found.share, found.faults, set(found.unread)) == (0, (), {"model.safetensors", "w", "b", "bad.onnx"})
    assert [len(read_artifact([tmp_path / name]).unread) for name in ("bad.xml", "model.engine")] == [1, 1]


@pytest.mark.exports
@pytest.mark.parametrize("mode", ["INT8_ASYM", "INT8_SYM", "INT4_ASYM", "INT4_SYM", "NF4"])
def test_a_weight_is_read_as_openvino_reads_it(tmp_path, mode):
    import nncf
    import openvino
    from openvino import opset13 as ops

    fed = ops.parameter([64, 64], np.float32)
    model = openvino.Model([ops.matmul(fed, ops.constant(noise(48, 64), name="w"), False, True)], [fed])
    settings = {} if "8" in mode else {"group_size": 32, "all_layers": True}
    openvino.save_model(
        nncf.compress_weights(model, mode=nncf.CompressWeightsMode[mode], **settings), tmp_path / "m.xml"
    )
    contents = read_artifact([tmp_path / "m.xml"])
    assert len(contents.unread) == (mode == "NF4")
    if mode != "NF4":
        exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
        expected = openvino.Core().compile_model(tmp_path / "m.xml", "CPU", exact)(np.eye(64, dtype=np.float32))[0]
        (matrix,) = contents.matrices
        assert matrix.precision == mode[:4].lower()
        np.testing.assert_allclose(matrix.read().T, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("form", ["shards", "pickle"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_checkpoints_of_each_form_are_read(tmp_path, form, dtype):
    state = {name: torch.tensor(noise(32, 64, seed=n)).to(dtype) for n, name in enumerate(["a", "b", "pooler"])}
    if form == "pickle":
        torch.save(state, tmp_path / "pytorch_model.bin")
    else:
        for name, tensor in state.items():
            save_file({name: tensor}, tmp_path / f"model-{name}.safetensors")
    found = audit_weights(Checkpoint(tmp_path, ""), export(tmp_path, [state[name].float().numpy() for name in "ab"]))
    assert (found.share, found.matrices, found.rows, found.faults, found.unmatched) == (2 / 3, 2, 64, (), ("pooler",))


# Matching


@pytest.mark.exports
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_few_wrong_rows_of_a_large_table_are_named(audit, precision):
    table = noise(50_000, 64) + noise(64)
    table[100:400] = table[100] + noise(300, 64) / 1000
    table[500] = 0
    table[501] /= 10_000
    assert not audit({"table": table}, [table], precision).faults
    broken = table.copy()
    broken[[7, 9]] = table[[9, 7]]
    broken[20_000] = 0
    broken[49_999] = noise(64, seed=1)
    broken[30_000] += noise(64, seed=2)
    found = audit({"table": table}, [broken], precision)
    assert fault_places(found) == [("table", None, (7, 9, 20_000, 30_000, 49_999), ())]
    # An audit comes back from its worker as a pickle.
    (fault,) = pickle.loads(pickle.dumps(found)).faults
    assert "table: 5 of 50,000 rows (7, 9, 20000, 30000, 49999) differ" in str(fault)


Q, K = noise(128, 64), noise(32, 64)
NORM = np.exp(noise(64) * 6)
LAYOUTS = {
    "transposed": lambda q, k: [q.T, k.T],
    "joined": lambda q, k: [np.vstack([k, q])],
    "joined and transposed": lambda q, k: [np.vstack([q, k]).T],
    "split": lambda q, k: [q[:32], q[32:], k],
    "split by columns": lambda q, k: [q[:, :32], q[:, 32:], k],
    "permuted for RoPE": lambda q, k: [np.vstack([k, q.reshape(4, 2, 16, 64).swapaxes(1, 2).reshape(128, 64)])],
    "padded": lambda q, k: [np.pad(q, ((0, 32), (0, 0))), k],
    "scaled": lambda q, k: [q / 8, k * 24],
    "scaled in part": lambda q, k: [np.vstack([q[:48] / 8, q[48:]]), k],
    "with a row added": lambda q, k: [q + K[0] / 2, k],
    "with a norm": lambda q, k: [np.vstack([q, k]) * NORM],
    "with both sides scaled": lambda q, k: [q * NORM * np.exp(noise(128, 1) * 4), k],
}


@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_no_fault_and_hides_none(audit, layout, precision):
    found = audit({"q": Q, "k": K}, LAYOUTS[layout](Q, K), precision)
    assert (found.share, found.faults) == (1, ())
    broken = Q.copy()
    broken[70] = noise(64, seed=3)
    assert fault_places(audit({"q": Q, "k": K}, LAYOUTS[layout](broken, K), precision)) == [("q", None, (70,), ())]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("place", [(0, 0), (359, 360), (360, 359), (500, 100), (729, 399)])
@pytest.mark.parametrize("joined", [False, True])
def test_one_wrong_value_in_an_exact_copy_is_named(audit, place, transposed, joined):
    matrix = noise(730, 400)
    other = noise(40, 400)
    broken = matrix.copy()
    broken[place] += 1e-4
    arrays = [np.vstack([other, broken])] if joined else [other, broken]
    found = audit({"w": matrix, "other": other}, [array.T if transposed else array for array in arrays])
    assert fault_places(found) == [("w", None, (place[0],), ())]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("joined", [False, True])
def test_whole_copies_are_matched_without_hashing_any_line(audit, precision, joined, monkeypatch):
    monkeypatch.delattr("exportgate.audit.weights.line_hashes._hash_lines")
    square = noise(64, 64)
    arrays = [np.vstack([K, Q]).T, square] if joined else [Q, K.T, square.T]
    found = audit({"q": Q, "k": K, "square": square}, arrays, precision)
    assert (found.share, found.rows, found.faults) == (1, 224, ())


def test_a_source_that_lies_within_a_copy_of_another_is_matched(audit):
    found = audit({"table": Q, "some_rows": Q[16:48]}, [Q])
    assert (found.share, found.faults) == (1, ())


def test_a_wrong_second_copy_is_named_beside_an_exact_one(audit):
    broken = Q.copy()
    broken[70] = 0
    assert fault_places(audit({"q": Q}, [Q, broken.T])) == [("q", None, (70,), ())]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("form", PRODUCTS)
def test_the_sums_of_steps_by_group_are_those_by_value(tmp_path, form, axis):
    (matrix,) = read_artifact([save_graph(tmp_path / "model.onnx", *PRODUCTS[form])]).matrices
    lines = np.array([23, 2, 11])
    squares = np.square(matrix.lines_with_steps(axis, lines)[1])
    by_line, by_position = matrix.squared_step_sums(axis, lines)
    np.testing.assert_allclose(by_line, squares.sum(1), rtol=1e-5)
    np.testing.assert_allclose(by_position, squares.sum(0), rtol=1e-5)


def test_a_short_table_a_tied_copy_and_a_rotation_are_no_faults(audit):
    rotation = np.linalg.qr(noise(64, 64))[0]
    found = audit({"table": Q, "head": Q, "k": K}, [Q[2:66], K @ rotation])
    assert (found.share, found.faults, found.unmatched) == (128 / 288, (), ("k",))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_wrong_columns_are_named(audit, precision):
    broken = Q.copy()
    broken[:, 5] = 0
    assert fault_places(audit({"q": Q}, [broken], precision)) == [("q", None, (), (5,))]


FIVE_BITS = rounded(Q, 5)
MOVED = {
    "scaled by 2%": ("fp32", Q * 1.02),
    "noise of 2%": ("fp16", Q + noise(128, 64, seed=1) / 50),
    "an adapter": ("int8", Q + noise(128, 4) @ noise(4, 64)),
    "five good bits": ("int8", (FIVE_BITS[0] * 8, FIVE_BITS[1] / 8)),
    "five bits of the range": ("int8", FIVE_BITS),
}


@pytest.mark.parametrize("change", MOVED)
def test_a_matrix_that_nearly_matches_is_a_fault(audit, change):
    precision, moved = MOVED[change]
    assert fault_places(audit({"q": Q, "k": K}, [moved, K], precision)) == [("q", None, (), ())]


def calibrated(matrix, bits):
    """Return codes and scales by GPTQ: each column's error is passed to the later ones, as correlated inputs allow."""
    inputs = noise(256, 8) @ noise(8, 64) * 10 + noise(256, 64) / 2
    hessian = inputs.T @ inputs
    damped = hessian + np.eye(64) * hessian.trace() / 6400
    shares = np.linalg.cholesky(np.linalg.inv(damped)).T
    codes, scales = rounded(matrix, bits)
    largest_code = 2 ** (bits - 1) - 1
    matrix = matrix.copy()
    for n in range(64):
        scale = scales[:, n // 32]
        codes[:, n] = np.rint(matrix[:, n] / scale).clip(-largest_code, largest_code)
        error = matrix[:, n] - codes[:, n] * scale
        matrix[:, n:] -= np.outer(error, shares[n, n:] / shares[n, n])
    # An input that calibration never saw.
    codes[:, 3] = 0
    return codes, scales


@pytest.mark.parametrize("method", [calibrated, lambda matrix, bits: rounded(matrix, bits, clip=0.8)])
def test_cleverer_rounding_is_no_fault_and_hides_none(audit, method):
    matrix = noise(512, 64)
    matrix[:, 9] *= 4
    found = audit({"w": matrix}, [method(matrix, 4)], "int4")
    assert (found.share, found.faults) == (1, ())
    broken = matrix.copy()
    broken[70] = 0
    assert fault_places(audit({"w": matrix}, [method(broken, 4)], "int4")) == [("w", None, (70,), ())]


@pytest.mark.parametrize("precision", ["fp32", "int4"])
@pytest.mark.parametrize("shared", [0, 3], ids=["distinct", "upcycled"])
@pytest.mark.parametrize(
    ("order", "wrong"), [("01234567", ""), ("01834567", "2"), ("01134567", "2"), ("05234167", "15")]
)
def test_a_wrong_expert_is_named(audit, order, wrong, shared, precision):
    gate, up = (noise(9, 32, 64, seed=n) + shared * noise(32, 64, seed=n) for n in (1, 2))
    sources = {f"experts.{n}.{name}": stack[n] for name, stack in (("gate", gate), ("up", up)) for n in range(8)}
    stack = np.concatenate([gate, up], 1)[list(map(int, order))].swapaxes(1, 2)
    found = audit(sources, [stack], precision)
    assert found.share == 1
    assert fault_places(found) == [(f"experts.{n}.{name}", int(n), (), ()) for n in wrong for name in ("gate", "up")]


def test_a_lost_expert_is_named_where_each_is_a_matrix_of_its_own(audit):
    stack = noise(4, 32, 64)
    assert fault_places(audit({"experts": stack}, [*stack[:3], K])) == [("experts", 3, (), ())]


@pytest.mark.parametrize("target", ["onnx", "openvino", "onnx-int8"])
def test_our_exports_hold_the_whole_checkpoint(llama_files, llama_checkpoint, target):
    graphs = [file for file in llama_files[target].iterdir() if file.suffix in (".onnx", ".xml")]
    found = audit_weights(Checkpoint(llama_checkpoint, ""), graphs)
    assert (found.share, found.faults, found.unread) == (1, (), ())


def test_the_exact_twin_is_nearer_to_the_artifact_than_the_original(llama_files, llama_checkpoint, tmp_path):
    graph = onnx.load(llama_files["onnx-int8"] / "model.onnx")
    # With activations left in fp32, nothing else parts the two.
    for each in graph.graph.node:
        for attribute in each.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 1
    onnx.save(graph, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    ids = np.arange(10, 30)[None]
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": ids - 10}
    for port in session.get_inputs():
        if port.name not in feeds:
            feeds[port.name] = np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
    (logits,) = session.run(["logits"], feeds)
    model = transformers.AutoModelForCausalLM.from_pretrained(llama_checkpoint).requires_grad_(False)
    before = np.abs(model(torch.tensor(ids)).logits.numpy() - logits).max()
    loaded = load_exact_weights(model, [tmp_path / "model.onnx"])
    assert (loaded.share, loaded.activations) == (1, "fp32")
    assert np.abs(model(torch.tensor(ids)).logits.numpy() - logits).max() < before / 100


def test_the_twin_unties_a_head_and_counts_what_has_no_place(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding.from_pretrained(torch.tensor(Q)), torch.nn.Linear(64, 128))
    model[1].weight = model[0].weight
    head, scales = rounded(Q, 8)
    other, _ = rounded(noise(128, 64, seed=1), 8)
    nodes = [node("Gather", "table,x", "g")]
    nodes += [node("DequantizeLinear", f"{name},s", f"{name}_d", axis=1, block_size=32) for name in ("head", "other")]
    tensors = {"table": Q, "head": head.astype(np.int8), "other": other.astype(np.int8), "s": scales}
    loaded = load_exact_weights(model, [save_graph(tmp_path / "model.onnx", nodes, tensors)])
    assert (loaded.share, loaded.unplaced) == (0.5, ("other",))
    np.testing.assert_array_equal(model[0].weight, Q)
    np.testing.assert_array_equal(model[1].weight, head * scales.repeat(32, 1))


@pytest.mark.parametrize("value", [0, 0.5, np.nan, np.inf, 1e30])
@pytest.mark.parametrize("count", [1, 60])
def test_rows_that_hold_nonsense_are_named(audit, value, count):
    mask = np.triu(np.full((64, 64), -np.inf))
    broken = Q.copy()
    broken[-count:] = value
    found = audit({"q": Q, "zeros": K * 0}, [broken, K * 0, mask])
    assert fault_places(found) == [("q", None, tuple(range(128 - count, 128)), ())]


def test_a_few_rows_that_were_folded_into_a_constant_beside_others_are_no_fault(audit):
    table, other = noise(4, 64), noise(4, 64, seed=1)
    assert not audit({"queries": table}, [np.concatenate([other[:1], table[:2], other[1:2]])]).faults
    assert audit({"queries": table}, [np.concatenate([table[:3], other[:1]])]).faults


@pytest.mark.parametrize(("row", "factor", "faults"), [(3, 0, 0), (4, 0, 1), (3, -1, 1)])
def test_only_the_padding_row_may_be_zeroed(audit, tmp_path, row, factor, faults):
    (tmp_path / "config.json").write_text('{"pad_token_id": 3}')
    stored = noise(200, 64)
    stored[row] *= factor
    assert len(audit({"embed_tokens.weight": noise(200, 64)}, [stored]).faults) == faults
