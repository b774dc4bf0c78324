"""The sizes that a graph treats specially, as read from ONNX files and from their OpenVINO conversions."""

import numpy as np
import onnx
import onnx.parser
import pytest

from exportgate.graphs.onnx_reader import read_graph
from exportgate.graphs.openvino_dataflow import openvino_dataflow
from exportgate.graphs.size_thresholds import find_thresholds

# Each case adds the nodes that make `out`.
GRAPH = """
<ir_version: 9, opset_import: ["" : 18]>
case (int64[rows, columns] attention_mask, float[rows, columns, 64] states) => (float[] result) {{
    zero = Constant <value = int64 {{0}}> ()
    one = Constant <value = int64 {{1}}> ()
    first = Constant <value = int64[1] {{0}}> ()
    second = Constant <value = int64[1] {{1}}> ()
    third = Constant <value = int64[1] {{2}}> ()
    end = Constant <value = int64[1] {{9223372036854775807}}> ()
    c = Constant <value = int64 {{40}}> ()
    cs = Constant <value = int64[1] {{40}}> ()
    shape = Shape(states)
    batch = Gather(shape, zero)
    length = Gather(shape, one)
    places = Range(zero, length, one)
    {nodes}
    result = Cast <to = 1> (out)
}}
"""
BRANCHES = """
    many = Greater(batch, one)
    out = If(many) <
        then_branch = a () => (bool big) { k = Constant <value = int64 {70}> () big = Greater(length, k) },
        else_branch = b () => (bool small) { k = Constant <value = int64 {90}> () small = Less(length, k) }
    >
"""
CASES = {
    "length compared": ("out = Greater(length, c)", ["length 40"]),
    "batch compared": ("out = Less(c, batch)", ["batch size 40"]),
    "positions compared": ("out = Less(places, c)", ["length 40"]),
    "positions clamped": ("out = Min(places, c)", ["length 40"]),
    "positions wrapped": ("out = Mod(places, c)", ["length 40"]),
    "shifted first": ("less = Sub(length, c) out = Max(less, zero)", ["length 40"]),
    "bucket": ("bucket = Div(length, c) out = Equal(bucket, third)", ["length 80", "length 120"]),
    "real length": ("real = ReduceSum(attention_mask, second) out = Greater(real, c)", ["length 40"]),
    "counted positions": ("counted = CumSum(attention_mask, one) out = Less(counted, c)", ["length 40"]),
    "window": ("q = Unsqueeze(places, second) far = Sub(q, c) out = Greater(places, far)", ["length 40"]),
    "mask sliced": ("out = Slice(attention_mask, first, cs, second)", ["length 40"]),
    "tail sliced": ("out = Slice(states, cs, end, second)", ["length 40"]),
    "rows sliced": ("out = Slice(states, first, cs, first)", ["batch size 40"]),
    "bent table": ("stop = Unsqueeze(length, first) out = Slice(table, first, stop)", ["length 199", "length 512"]),
    "inside branches": (BRANCHES, ["length 70", "length 90"]),
    "features sliced": ("out = Slice(states, first, cs, third)", []),
    "features compared": ("limit = Cast <to = 1> (c) out = Greater(states, limit)", []),
    "width compared": ("width = Gather(shape, third) out = Less(width, c)", []),
    "features listed": (
        "width = Gather(shape, third) most = Max(width, c) all = Range(zero, most, one) out = Slice(all, first, cs)",
        [],
    ),
    "causal mask": ("q = Unsqueeze(places, second) out = Greater(places, q)", []),
}


def saved(folder, nodes):
    model = onnx.parser.parse_model(GRAPH.format(nodes=nodes))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.minimum(np.arange(512), 199), "table"))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    return folder / "model.onnx"


def in_words(thresholds):
    return [f"{threshold.axis} {threshold.size}" for threshold in thresholds]


@pytest.mark.parametrize("case", CASES)
def test_an_onnx_graph_shows_the_constants_that_its_sizes_meet(case, tmp_path):
    nodes, expected = CASES[case]
    assert in_words(read_graph(saved(tmp_path, nodes)).size_thresholds) == expected


@pytest.mark.parametrize("case", CASES)
def test_an_openvino_ir_shows_the_same(case, tmp_path):
    import openvino

    nodes, expected = CASES[case]
    model = openvino.Core().read_model(saved(tmp_path, nodes))
    openvino.save_model(model, tmp_path / "model.xml", compress_to_fp16=False)
    assert in_words(find_thresholds(openvino_dataflow(tmp_path / "model.xml"))) == expected


def test_a_missing_weight_file_is_left_for_the_checks_to_report(tmp_path):
    file = saved(tmp_path, CASES["bent table"][0])
    (tmp_path / "weights").unlink()
    graph = read_graph(file)
    assert graph.problems == ("its weight file weights is missing",)
    assert in_words(graph.size_thresholds) == ["length 512"]
